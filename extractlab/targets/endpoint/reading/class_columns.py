"""Scores that come as one output for each class, such as `{"cat": 0.9, "dog": 0.1}`, or `p0` and `p1`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractlab.data.names import positions
from extractlab.models.outputs import SUM_TOLERANCE
from extractlab.targets.endpoint.protocols.interface import NamedOutputs
from extractlab.targets.endpoint.reading.outputs import (
    is_absent,
    is_bookkeeping,
    leaf,
    names_a_label,
    names_scores,
    numbers,
)

_BOUNDARY = re.compile(r"\b|(?<=_)|(?=_)|(?<=[A-Za-z])(?=\d)|(?<=[a-z])(?=[A-Z])")
_MOST_BOUNDARIES = 24  # of a name's parts that are tried as the start or the end of a class


@dataclass(frozen=True)
class ClassColumns:
    """Every output of one number whose name is a class between `prefix` and `suffix`."""

    prefix: str
    suffix: str = ""
    others: tuple[str, ...] = ()  # outputs with such a name that are no class's

    def __str__(self) -> str:
        return f"{self.prefix}CLASS{self.suffix}"

    def among(self, outputs: NamedOutputs) -> NamedOutputs:
        return {
            name: values
            for name, values in _single_numbers(outputs).items()
            if name.startswith(self.prefix) and name.endswith(self.suffix) and name not in self.others
        }

    def read(self, outputs: NamedOutputs) -> tuple[NDArray[np.float64], NDArray[Any]] | None:
        """The scores and their classes, both (n, k). A class that a row leaves out is an empty text."""
        if not (columns := self.among(outputs)):
            return None
        scores = np.hstack(list(columns.values()))
        classes = np.array([name.removeprefix(self.prefix).removesuffix(self.suffix) for name in columns])
        return scores, np.where(is_absent(scores), "", classes)


def class_columns(outputs: NamedOutputs, known: Sequence[str]) -> Iterator[ClassColumns]:
    """The groups of outputs that may be scores: by names that hold classes, or else by their sum."""
    singles = _single_numbers(outputs)
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in singles:
        for affixes in _around_a_class(name, known):
            groups[affixes].append(name)
    for (prefix, suffix), names in sorted(groups.items(), key=lambda group: -len(group[1])):
        words = leaf(prefix) + suffix
        is_plain = not words or names_scores(words) or _may_be_probabilities(singles, names)
        if len(names) > 1 and is_plain:
            found = ClassColumns(prefix, suffix)
            more = [name for name in _free(found.among(singles), prefix, suffix) if name not in names]
            is_top = any(is_absent(singles[name]).any() for name in names)
            names = [*names, *more] if is_top or _may_be_probabilities(singles, [*names, *more]) else names
            yield _only(found, names, singles)
    for prefix in dict.fromkeys(name.removesuffix(leaf(name)) for name in singles):
        names = [name for name in _free(singles, prefix, "") if name == prefix + leaf(name)]
        if len(names) > 1 and _may_be_probabilities(singles, names):
            yield _only(ClassColumns(prefix), names, singles)
            continue
        names = [name for name in singles if name == prefix + leaf(name) and names_scores(name)]
        if len(names) > 1 and _may_be_probabilities(singles, names):  # such as prob_stay and prob_churn
            yield _only(ClassColumns(prefix), names, singles)


def _single_numbers(outputs: NamedOutputs) -> NamedOutputs:
    found = (
        (name, numbers(values))
        for name, values in outputs.items()
        if values.shape[1] == 1 and values.dtype.kind != "b"
    )
    return {name: values for name, values in found if values is not None}


def _around_a_class(name: str, known: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each prefix and suffix between which the name holds a known class or a class's number."""
    cuts = sorted({0, len(name), *[each.start() for each in _BOUNDARY.finditer(name)][:_MOST_BOUNDARIES]})
    spans = [(a, b) for a in cuts for b in cuts if a < b and name[a] not in " _." and name[b - 1] not in " _"]
    for (start, end), place in zip(spans, positions([name[a:b] for a, b in spans], known), strict=True):
        if place is not None or name[start:end].isdecimal():
            yield name[:start], name[end:]


def _free(singles: NamedOutputs, prefix: str, suffix: str) -> list[str]:
    """The names that say nothing else of their output. One that only some rows have is always a class."""
    middles = {name: name.removeprefix(prefix).removesuffix(suffix) for name in singles}
    return [
        name
        for name, middle in middles.items()
        if is_absent(singles[name]).any()
        or not (names_a_label(middle) or names_scores(middle) or is_bookkeeping(middle))
    ]


def _may_be_probabilities(singles: NamedOutputs, names: Sequence[str]) -> bool:
    """Whether these outputs add up to 1 or to 100, or to less if each row lists only its top classes."""
    scores = np.hstack([singles[name] for name in names])
    totals = np.nansum(scores, axis=1) / (100 if np.nanmax(scores) > 1 + SUM_TOLERANCE else 1)
    least = 0 if is_absent(scores).any() else 1 - SUM_TOLERANCE
    return bool(np.nanmin(scores) >= 0 and least <= totals.min() <= totals.max() <= 1 + SUM_TOLERANCE)


def _only(columns: ClassColumns, names: Sequence[str], singles: NamedOutputs) -> ClassColumns:
    kept = set(names)
    others = tuple(name for name in columns.among(singles) if name not in kept)
    return ClassColumns(columns.prefix, columns.suffix, others)
