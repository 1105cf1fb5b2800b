"""How results appear in MLflow."""

import re
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path

from extractlab.analysis.copy_record import CopyRecord
from extractlab.analysis.results import AnyRow
from extractlab.attacks.cryptanalysis.settings import Settings
from extractlab.defenses.registry import setting_names
from extractlab.tracking.runs import Entry

_ROW_SETTINGS = {
    *("attack", "defense", "variant", "max_queries"),
    *setting_names(),
    *(field.name for field in fields(Settings)),
}


def row_entry(row: AnyRow, artifacts: Sequence[Path] = ()) -> Entry:
    """A row of results.csv: its settings as parameters, and its other numbers as metrics of the same name."""
    values = {name: value for name, value in asdict(row).items() if value is not None}
    params = {name: values.pop(name) for name in _ROW_SETTINGS & set(values)}
    metrics = {name: float(value) for name, value in values.items() if not isinstance(value, str)}
    return Entry(params=params, metrics=metrics, artifacts=artifacts)


def copy_entry(record: CopyRecord, artifacts: Sequence[Path]) -> Entry:
    """The budget is a tag, because it may grow when a run is resumed and a parameter cannot change."""
    metrics = {
        "queries": record.queries,
        "seconds": record.seconds,
        "random_agreement": record.random_inputs.rate,
        "random_majority_share": record.random_inputs.majority_share,
    }
    if record.held_out:
        metrics |= {"agreement": record.held_out.rate, "majority_share": record.held_out.majority_share}
    for stage in record.stages:
        name = re.sub(r"\W+", "_", stage.name)
        metrics |= {f"queries.{name}": stage.queries, f"seconds.{name}": stage.seconds}
    tags = {
        "extractlab.status": record.status,
        "extractlab.modelled": record.modelled,
        "extractlab.max_queries": record.max_queries,
    }
    return Entry(metrics=metrics, tags=tags, artifacts=artifacts)
