"""An earlier audit's prices, beside which a new audit shows its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from extractlab.errors import InputError
from extractlab.evaluation.goals import Goal
from extractlab.evaluation.task import Metric
from extractlab.storage import read_record

SUMMARY_FILE, SUMMARY_FORMAT = "summary.json", 1


@dataclass(frozen=True)
class EarlierAudit:
    folder: str
    metric: Metric
    threshold: float | None
    prices: Mapping[str, Mapping[Goal, int | None]]  # by serving. None: the goal was not reached
    settings: Mapping[str, str] = field(default_factory=dict)  # the description of each serving's defense


def read_earlier(path: Path) -> EarlierAudit:
    """From an audit's folder, or from its summary.json."""
    file = path / SUMMARY_FILE if path.is_dir() else path
    if not file.is_file():
        raise InputError(
            f"--baseline must be a finished audit's folder or its {SUMMARY_FILE}, and there is no {file}."
        )

    def parse(summary: dict[str, Any]) -> EarlierAudit | None:
        prices: dict[str, dict[Goal, int | None]] = {}
        for price in summary["prices"]:
            queries = price["queries"] and int(price["queries"])
            prices.setdefault(price["serving"], {})[Goal(price["goal"])] = queries
        threshold = summary["threshold"] and float(summary["threshold"])
        settings = dict(summary.get("defenses") or {})
        found = EarlierAudit(str(file.parent), Metric(summary["metric"]), threshold, prices, settings)
        return None if summary.get("failed") else found

    try:
        earlier = read_record(file, SUMMARY_FORMAT, parse)
    except InputError as error:
        raise InputError(
            f"--baseline cannot use {file}: it is damaged, or not an audit's {SUMMARY_FILE}."
        ) from error
    if earlier is None:
        raise InputError(f"--baseline cannot use {file}: that audit failed, so it has no prices.")
    return earlier
