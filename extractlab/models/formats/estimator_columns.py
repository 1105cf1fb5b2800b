"""What a fitted scikit-learn estimator shows of its columns: which are categories, and which it drops."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from extractlab.models.formats.interface import TableInput
from extractlab.models.formats.lightgbm_file import table_input_of
from extractlab.models.formats.xgboost_file import categories_of
from extractlab.models.schema import Category

# Each of their members gets all the columns.
_ENSEMBLES = ("VotingClassifier", "StackingClassifier", "OneVsRestClassifier")


def steps_of(estimator: Any) -> list[Any]:
    """What a row goes through, with searches, frozen estimators and nested pipelines opened."""
    if hasattr(estimator, "best_estimator_"):
        return steps_of(estimator.best_estimator_)
    if type(estimator).__name__ == "FrozenEstimator":
        return steps_of(estimator.estimator)
    if type(estimator).__name__ == "Pipeline":
        parts = [step for _, step in estimator.steps if step not in (None, "passthrough")]
        return [step for part in parts for step in steps_of(part)]
    return [estimator]


def table_input(estimator: Any, features: int | None) -> TableInput:
    """Where this finds no categories, the data's are given to the estimator as they are spelt there."""
    first, unused = steps_of(estimator)[0], frozenset[int]()
    if hasattr(first, "transformers_") and hasattr(first, "feature_names_in_"):
        used = Counter(k for _, places in _branches(first) for k in places)
        unused = frozenset(range(first.n_features_in_)) - set(used)
    categories: dict[int, tuple[Category, ...]] = {}
    for place, listed in _categories(estimator, range(features or 0)):  # several encoders may read one column
        categories[place] = tuple(dict.fromkeys((*categories.get(place, ()), *listed)))
    return TableInput(categories, unused=unused)


def _categories(estimator: Any, places: Sequence[int]) -> Iterator[tuple[int, tuple[Category, ...]]]:
    """The categories that the estimator lists for its inputs, which are the table's columns at `places`."""
    for step in steps_of(estimator):
        if getattr(step, "n_features_in_", None) != len(places):
            return
        if type(step).__name__ == "SimpleImputer":  # it leaves each column in its place
            continue
        library, own = type(step).__module__.partition(".")[0], dict[int, tuple[Category, ...]]()
        if hasattr(step, "categories_"):
            own = {k: _plain(values) for k, values in enumerate(step.categories_)}
        elif library == "xgboost":
            own = categories_of(step.get_booster())
        elif library == "lightgbm":
            own = dict(table_input_of(step.booster_).categories)
        elif hasattr(step, "transformers_"):
            for branch, taken in _branches(step):
                yield from _categories(branch, [places[k] for k in taken])
        else:
            for part in _parts(step):
                yield from _categories(part, places)
        yield from ((places[k], values) for k, values in own.items() if values)
        return


def text_columns(estimator: Any, places: Sequence[int]) -> Iterator[int]:
    """Those of the estimator's inputs, the table's columns at `places`, that it reads word by word."""
    steps = steps_of(estimator)
    first = next(iter(steps), None)
    if any(type(step).__name__.endswith("Vectorizer") and hasattr(step, "analyzer") for step in steps):
        yield from places
    elif hasattr(first, "transformers_") and getattr(first, "n_features_in_", None) == len(places):
        for branch, taken in _branches(first):
            yield from text_columns(branch, [places[k] for k in taken])
    else:
        for part in _parts(first):
            yield from text_columns(part, places)


def _parts(step: Any) -> list[Any]:
    """What gets a step's columns as they are: the estimators that it wraps or joins, or its own encoder."""
    kind = type(step).__name__
    if calibrated := getattr(step, "calibrated_classifiers_", None):
        return [each.estimator for each in calibrated]
    if kind in _ENSEMBLES:
        return list(step.estimators_)
    if kind == "FeatureUnion":
        return [part for _, part in step.transformer_list]
    # HistGradientBoosting has a _preprocessor.
    inner = getattr(step, "estimator_" if "Threshold" in kind else "_preprocessor", None)
    return [] if inner is None else [inner]


def _branches(columns: Any) -> Iterator[tuple[Any, list[int]]]:
    """Each transformer of a ColumnTransformer that is not dropped, and the places of its columns."""
    names = {name: k for k, name in enumerate(getattr(columns, "feature_names_in_", ()))}
    every = np.arange(columns.n_features_in_)
    for _, transformer, chosen in columns.transformers_:
        if isinstance(transformer, str) and transformer == "drop":
            continue
        if isinstance(chosen, slice):
            start, stop = (names.get(end, end) for end in (chosen.start, chosen.stop))
            stop = (
                names[chosen.stop] + 1 if isinstance(chosen.stop, str) else stop
            )  # as pandas slices by name
            yield transformer, every[start : stop : chosen.step].tolist()
        else:
            keys = [names[key] if isinstance(key, str) else key for key in np.atleast_1d(chosen).tolist()]
            yield transformer, every[keys].tolist()


def _plain(values: Any) -> tuple[Category, ...]:
    """An encoder's categories without the one for gaps, if JSON can hold them."""
    items = [each.item() if isinstance(each, np.generic) else each for each in values]
    items = [each for each in items if type(each).__name__ not in ("NoneType", "NAType") and each == each]
    return tuple(items) if all(isinstance(each, Category) for each in items) else ()
