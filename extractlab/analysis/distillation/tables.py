"""The two tables that any distillation sweep supports: what attackers get, and what honest clients get."""

from dataclasses import dataclass
from typing import Literal

from extractlab.analysis.comparison import MAX_ACCURACY_COST
from extractlab.analysis.distillation.grid import Grid
from extractlab.analysis.distillation.ranking import RankedSetting, Ranking
from extractlab.analysis.replicates import Estimate
from extractlab.analysis.wording import percent, points
from extractlab.evaluation.metrics import CONFIDENT

TableCell = Estimate | float | str | None
Unit = Literal["text", "percent", "points", "number", "small"]  # percent and points are stored as fractions


@dataclass(frozen=True)
class ResultColumn:
    """A table's heading, and the unit of the numbers under it."""

    title: str
    unit: Unit = "text"


@dataclass(frozen=True)
class ResultTable:
    """Rows of numbers and text under their columns."""

    title: str
    caption: str
    columns: tuple[ResultColumn, ...]
    rows: tuple[tuple[TableCell, ...], ...]

    @property
    def reasons(self) -> list[str]:
        """Why numbers are missing. A missing number points to its reason by its place in this list."""
        entries = (entry for row in self.rows for entry in row if isinstance(entry, Estimate))
        return list(dict.fromkeys(entry.reason for entry in entries if entry.value is None))

    @property
    def texts(self) -> list[list[str]]:
        reasons = self.reasons
        return [
            [_text(entry, column.unit, reasons) for entry, column in zip(row, self.columns, strict=True)]
            for row in self.rows
        ]


COST = ResultColumn("Accuracy cost (points)", "points")


def ranking(grid: Grid, ranked: Ranking) -> ResultTable:
    def entries(line: RankedSetting) -> tuple[TableCell, ...]:
        best, cells = line.option.best, line.option.outcomes
        return (
            line.option.name,
            str(line.rank or "not ranked"),
            best.attack + ("*" if best.carried else "") if line.rank else None,
            *(cells[attack].estimate() if attack in cells else None for attack in grid.attacks),
            best.estimate("agreement") if line.rank else None,
            best.cost,
            None if line.helps is None else "yes" if line.helps else "no",
        )

    first = ranked.lines[0].option.served
    accuracy = percent(first.number("victim_accuracy"))
    caption = (
        f"The accuracy of each attacker's student, beside the model's {accuracy}. "
        "Ranks go by the best attacker, and differences within the range over seeds are ties. A setting "
        "helps if that student loses more than honest clients do, by more than that range, and clients lose "
        f"at most {points(MAX_ACCURACY_COST)}. Agreement is the best student's with the model: always giving "
        f"the most common label scores {percent(first.majority_share)}."
    )
    if any(cell.carried for line in ranked.lines for cell in line.option.outcomes.values()):
        caption += (
            " Settings that change no label share one set of hard students (*): the answers are the same."
        )
    columns = (
        ResultColumn("Served with"),
        ResultColumn("Rank"),
        ResultColumn("Best attacker"),
        *(ResultColumn(attack.capitalize(), "percent") for attack in grid.attacks),
        ResultColumn("Agreement", "percent"),
        COST,
        ResultColumn("Helps?"),
    )
    return ResultTable("Settings by their best attacker", caption, columns, tuple(map(entries, ranked.lines)))


def harm(ranked: Ranking) -> ResultTable:
    def entries(line: RankedSetting) -> tuple[TableCell, ...]:
        row = line.option.served
        read: tuple[TableCell, ...] = row.served_kl, row.calibration_error, row.low_confidence_share
        if line.option.labels_only:
            read = (Estimate(None, reason="no probabilities are served"),) * len(read)
        return line.option.name, row.served_accuracy, *read

    return ResultTable(
        "What honest clients get",
        "A setting that keeps every label can still mislead a client who reads the probabilities.",
        (
            ResultColumn("Served with"),
            ResultColumn("Accuracy", "percent"),
            ResultColumn("Served KL (nats)", "number"),
            ResultColumn("Calibration error", "percent"),
            ResultColumn(f"Confidence below {CONFIDENT}", "percent"),
        ),
        tuple(map(entries, sorted(ranked.lines, key=lambda line: line.option.harm))),
    )


def _text(entry: TableCell, unit: Unit, reasons: list[str]) -> str:
    if entry is None or isinstance(entry, str):
        return "–" if entry is None else entry
    if not isinstance(entry, Estimate):
        entry = Estimate(entry)
    if entry.value is None:
        return f"– [{reasons.index(entry.reason) + 1}]"
    scale, pattern = {"percent": (100, "z.1f"), "points": (100, "z.1f"), "small": (1, ".3g")}.get(
        unit, (1, "z.2f")
    )
    numbers = (format(scale * each, pattern) for each in (entry.value, entry.std) if each is not None)
    return " ± ".join(numbers) + ("%" if unit == "percent" else "")
