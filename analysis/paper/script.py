"""What the scripts in analysis/ run: from the sweeps in MLflow to the ADS-C paper's tables and figures."""

import argparse
import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from extractlab.analysis.distillation.ranking import Ranking, rank_settings
from extractlab.errors import InputError, RunError
from paper.charts import TableOrChart
from paper.grid import PaperGrid, Unanswerable, paper_grids
from paper.publishing import SUFFIXES, publish
from paper.tracked import TrackedSweep, read_sweeps

SMOKE_LABEL = "SMOKE TEST, NOT A RESULT."


@dataclass(frozen=True)
class Study:
    """Sweeps of one teacher, penalty and student, at one query budget: their trials may be compared."""

    sweeps: tuple[TrackedSweep, ...]
    grid: PaperGrid

    @property
    def diagnosis(self) -> Mapping[str, Any]:
        return self.sweeps[0].diagnosis

    @property
    def ranking(self) -> Ranking:
        return rank_settings(
            self.grid, self.diagnosis["diagnosis"]["rows"], all(x.finished for x in self.sweeps)
        )

    @property
    def data(self) -> str:
        return self.sweeps[0].setup["data"]

    @property
    def folder(self) -> str:
        digest = hashlib.sha256(_identity(self.sweeps[0]).encode()).hexdigest()[:8]
        budget = [] if self.grid.max_queries is None else [f"{self.grid.max_queries}-queries"]
        return "-".join([re.sub(r"[^A-Za-z0-9]+", "-", self.data).strip("-")[:40] or "data", digest, *budget])

    @property
    def origin(self) -> str:
        names = dict.fromkeys(each.name + ("" if each.finished else " (unfinished)") for each in self.sweeps)
        seeds = {len(cell.results) for cells in self.grid.settings.values() for cell in cells.values()}
        counted = " to ".join(map(str, sorted({min(seeds), max(seeds)})))
        return (
            f"Data: {self.data}, {self.grid.budget}. Seeds per point: {counted}. Sweeps: {', '.join(names)}."
        )


@dataclass(frozen=True)
class Item:
    """A table or figure of the paper, and how it is made from a study."""

    name: str  # of its files
    build: Callable[[Study], TableOrChart]
    parts: tuple[str, ...] = ("main",)  # the experiments in tune/ that provide its trials


def studies(sweeps: Sequence[TrackedSweep]) -> list[Study]:
    grouped = defaultdict(list)
    for sweep in sweeps:
        grouped[_identity(sweep)].append(sweep)
    return [
        Study(tuple(group), grid)
        for group in grouped.values()
        for grid in paper_grids([result for sweep in group for result in sweep.results])
    ]


def run_script(description: str | None, items: Sequence[Item]) -> None:
    """Draw `items` for each study in MLflow, each study in a folder of its own."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--sweep", action="append", default=[], metavar="NAME", help="read only these sweeps")
    parser.add_argument("--smoke", action="store_true", help="read the smoke runs, in place of the real ones")
    parser.add_argument("--out", type=Path, default=Path("runs/paper"), metavar="DIR")
    options = parser.parse_args()
    try:
        for study in studies(read_sweeps(options.sweep, options.smoke)):
            origin = f"{SMOKE_LABEL} {study.origin}" if options.smoke else study.origin
            print(origin)
            folder = options.out / (f"smoke-{study.folder}" if options.smoke else study.folder)
            for item in items:
                print(f"  {item.name}: {_draw(item, study, folder, origin)}")
    except InputError as error:
        parser.exit(2, f"{error}\n")
    except RunError as error:
        parser.exit(1, f"{error}\n")
    except OSError as error:
        parser.exit(2, f"Cannot write to {options.out}: {error.strerror}. Use another --out.\n")


def _draw(item: Item, study: Study, folder: Path, origin: str) -> str:
    for suffix in SUFFIXES:  # what other trials once gave must not pass for the present result
        (folder / item.name).with_suffix(suffix).unlink(missing_ok=True)
    try:
        content = item.build(study)
    except Unanswerable as reason:
        return f"skipped, as {reason}. {_remedy(item, study)}"
    source = {
        "sweeps": [{"name": s.name, "run_id": s.run_id, "finished": s.finished} for s in study.sweeps],
        "setup": dict(study.sweeps[0].setup),
        "max_queries": study.grid.max_queries,
        "seeds": sorted({result.seed for sweep in study.sweeps for result in sweep.results}),
    }
    return str(publish(content, folder / item.name, origin, source))


def _remedy(item: Item, study: Study) -> str:
    files = [Path("tune", study.data, f"{part}.yaml") for part in item.parts]
    if all(file.is_file() for file in files):
        return f"Run {' and '.join(map(str, files))}."
    return f"Run a sweep that extends {' and '.join(f'tune/parts/{part}.yaml' for part in item.parts)}."


def _identity(sweep: TrackedSweep) -> str:
    """The setup, and a few measurements: the same recipe, trained again on a GPU, gives another teacher.

    They are cut to four digits, which the same networks give on any device.
    """
    found = sweep.diagnosis["diagnosis"]
    measured = found["accuracy"], found["confidence"]["margin"], found["contrast"]["percentiles"]["50"]
    return f"{sorted(sweep.setup.items())} {[each and f'{each:.4g}' for each in measured]}"
