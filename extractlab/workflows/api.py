"""`extractlab.audit` and `extractlab.check`: the commands, also for models and data in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from extractlab.analysis.report import Report
from extractlab.errors import InputError
from extractlab.evaluation.task import TaskOptions
from extractlab.models.options import ModelOptions
from extractlab.models.photos import Resize
from extractlab.progress import Progress
from extractlab.workflows.arguments import AttackOptions, checked_count
from extractlab.workflows.audit.endpoint import audit_endpoint
from extractlab.workflows.audit.local import audit_sources
from extractlab.workflows.audit.plan import choose_effort
from extractlab.workflows.audit.pricing import PriceOptions
from extractlab.workflows.check.command import Check, check_sources
from extractlab.workflows.endpoint import Remote
from extractlab.workflows.opening import Sources


def audit(
    model: object = None,
    data: object = None,
    *,
    url: str | None = None,
    rate_limit: float | None = None,
    target: str | None = None,
    quick: bool = False,
    thorough: bool = False,
    seed: int = 0,
    max_queries: int | None = None,
    workers: int = 2,
    student: str | None = None,
    proxy: str | None = None,
    out: str | Path | None = None,
    metric: str | None = None,
    threshold: float | None = None,
    backbone: str | Path | None = None,
    price_per_1000: float | None = None,
    client_queries: int | None = None,
    require: Mapping[str, int] | Sequence[str] | str | None = None,
    **reading: Any,
) -> Report:
    """Price a copy of `model` with and without defenses, and write report.html and its tables to `out`.

    `model` is a path, an MLflow URI, an nn.Module, a scikit-learn classifier or a callable. `data` is a path,
    a data set's name, a pair (x, y), a DataFrame with a `target` column, or a torch Dataset. `reading` takes
    the flags that say how to read a model, such as `arch`, `mean`, `size` and `trust_pickle`.
    With `url` in place of `model`, it attacks that endpoint as it is, and sends at most `max_queries` rows.
    """
    budget = None if max_queries is None else checked_count("max_queries", max_queries, 1)
    options = AttackOptions(checked_count("seed", seed, 0), budget, checked_count("workers", workers, 0))
    effort, sources = choose_effort(quick, thorough, student, proxy), _sources(model, data, target, reading)
    sources = replace(sources, task=TaskOptions.parse(metric, threshold))
    pricing = PriceOptions.parse(backbone, price_per_1000, client_queries, require)
    if rate_limit is not None and (url is None or not isinstance(rate_limit, int | float)):
        raise InputError("`rate_limit` is a number of rows a second, and goes with `url`.")
    folder = None if out is None else Path(out)
    with Progress() as progress:
        if url is not None:
            return audit_endpoint(
                Remote(str(url), rate_limit), sources, folder, effort, options, pricing, progress
            )
        return audit_sources(sources, folder, effort, options, pricing, progress)


def check(
    model: object,
    data: object,
    *,
    target: str | None = None,
    metric: str | None = None,
    threshold: float | None = None,
    **reading: Any,
) -> Check:
    """How `model` and `data` are read, the model's accuracy, and any doubts.

    `metric` and `threshold` are as the flags. The other arguments are `audit`'s.
    """
    task = TaskOptions.parse(metric, threshold)
    return check_sources(replace(_sources(model, data, target, reading), task=task))[2]


def _sources(model: object, data: object, target: str | None, reading: dict[str, Any]) -> Sources:
    numbers: dict[str, Any] = {
        name: _numbers(name, reading[name]) for name in ("mean", "std") if reading.get(name) is not None
    }
    readers: dict[str, Any] = {"size": Resize.parse, "scores": str, "weights": str}
    numbers |= {name: read(reading[name]) for name, read in readers.items() if reading.get(name) is not None}
    return Sources(model, data, target, ModelOptions(**reading | numbers))


def _numbers(name: str, values: Sequence[float] | float) -> tuple[float, ...]:
    try:
        return tuple(np.asarray(values, dtype=np.float64).ravel().tolist())
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be a number, or one for each channel or feature.") from error
