"""Reads labels and scores from a model's named outputs, whichever protocol brought them.

The first answer settles what is open, such as whether one column is a label or a score. Later ones are read
in the same way, in a resumed run too.
"""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from extractlab.data.formats.contents import listed
from extractlab.data.matching import positions
from extractlab.models.options import Outputs
from extractlab.models.outputs import SUM_TOLERANCE, LabelsOnlyError, as_logits, infer_outputs
from extractlab.targets.endpoint.protocols.interface import MalformedAnswer, NamedOutputs
from extractlab.targets.oracle import MAX_CLASSES

_LABEL_NAMES = re.compile("label|class|predict|categor", re.IGNORECASE)
_RANKED_NAMES = re.compile("label|class|categor|ind(ex|ices)|ids", re.IGNORECASE)
_SCORE_NAMES = re.compile("prob|score|logit|softmax|confidence", re.IGNORECASE)
UNLISTED_LOGIT = 30.0  # how far below the lowest listed class those are taken to be that an answer leaves out


@dataclass(frozen=True)
class Predictions:
    """A server's answers to the n rows of one request."""

    labels: NDArray[np.int64]  # (n,)
    scores: NDArray[np.float64] | None  # (n, K): probabilities, their logarithms, or logits


@dataclass(frozen=True)
class ReadingHints:
    """What the user and the metadata say."""

    scores: str | None = None  # the names of outputs
    label: str | None = None
    outputs: Outputs | None = None
    data_classes: tuple[str, ...] = ()  # the data's labels, in their order
    model_classes: tuple[str, ...] = ()


@dataclass
class AnswerStyle:
    """What the first answer has settled. Run folders store it."""

    # If labels are names and not indices: the name of each class, or None until an answer has shown it.
    classes: list[str | None] | None = None
    closed: bool = False  # there are no further classes
    single: Outputs | None = None  # what one column of scores holds
    confidence: bool = False  # that column is the top class's, and not the second of two


@dataclass(frozen=True)
class _Parts:
    """The outputs that matter, and their names."""

    label: NDArray[Any] | None  # (n,)
    scores: NDArray[np.float64] | None  # (n, k)
    ranked: NDArray[Any] | None  # (n, k): the class of each score, where that is not its column
    names: dict[str, str] = field(default_factory=dict)  # by role


class AnswerReader:
    """Any number of threads may share one. `changed` is called whenever `style` has."""

    def __init__(
        self,
        hints: ReadingHints,
        style: AnswerStyle | None = None,
        changed: Callable[[], None] = lambda: None,
    ) -> None:
        self.hints, self.style, self.changed, self._lock = hints, style, changed, threading.Lock()
        self.names: dict[str, str] = {}  # of the outputs that were read last, by role

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """By label. A class that was never served gets a name of the data's that is left."""
        if self.style is None or (classes := self.style.classes) is None:
            return self.hints.model_classes or None
        known = self.hints.data_classes
        left = iter(name for name, k in zip(known, positions(known, classes), strict=True) if k is None)
        return tuple(next(left, f"class {k}") if name is None else name for k, name in enumerate(classes))

    def read(self, outputs: NamedOutputs, rows: int) -> Predictions:
        """The labels and scores for so many `rows`. It raises MalformedAnswer."""
        parts = _parts(outputs, rows, self.hints)
        with self._lock:
            self.names = parts.names
            if self.style is None:
                self.style = _settle(parts, self.hints)
                self.changed()
            return self._predictions(parts, self.style)

    def _predictions(self, parts: _Parts, style: AnswerStyle) -> Predictions:
        label, scores, ranked = parts.label, parts.scores, parts.ranked
        if scores is not None and scores.shape[1] == 1 and ranked is None:
            if style.confidence and label is not None:
                ranked = label[:, None]
            elif style.single:
                scores = _two_columns(scores, style.single)
            else:
                label, scores = scores[:, 0] if label is None else label, None
        if scores is not None and ranked is not None:
            scores = self._in_order(scores, ranked, style)
        if label is None:
            assert scores is not None
            return Predictions(scores.argmax(axis=1), scores)
        # A served label wins over the scores, which rounding may have tied.
        return Predictions(self._indices(label, scores, style), scores)

    def _in_order(
        self, scores: NDArray[np.float64], ranked: NDArray[Any], style: AnswerStyle
    ) -> NDArray[np.float64]:
        """Scores that come with their classes, in the classes' order. Unlisted ones share what is left."""
        assert style.classes is not None
        distinct, inverse = np.unique(ranked, return_inverse=True)
        places = np.array([-1 if k is None else k for k in positions(_texts(distinct), style.classes)])
        places, (rows, count) = places[inverse.reshape(ranked.shape)], (len(scores), len(style.classes))
        if (lost := places[np.arange(rows), scores.argmax(axis=1)] < 0).any():
            raise _unknown_label(str(ranked[lost][0, scores[lost][0].argmax()]), style)
        if 0 <= scores.min() <= scores.max() <= 1 + SUM_TOLERANCE:
            rest = ((1 - scores.sum(axis=1)) / max(1, count - scores.shape[1])).clip(
                0, scores.min(axis=1) / 2
            )
        else:
            rest = scores.min(axis=1) - UNLISTED_LOGIT
        ordered = np.repeat(rest[:, None], count + 1, axis=1)  # the last column takes unknown classes
        np.put_along_axis(ordered, places, scores, axis=1)
        return ordered[:, :-1]

    def _indices(
        self, label: NDArray[Any], scores: NDArray[np.float64] | None, style: AnswerStyle
    ) -> NDArray[np.int64]:
        if style.classes is None:
            numbers, classes = _numbers(label), MAX_CLASSES if scores is None else scores.shape[1]
            if (
                numbers is None
                or not ((numbers >= 0) & (numbers < classes) & (numbers == numbers.round())).all()
            ):
                raise MalformedAnswer(
                    f"has labels that are not class indices from 0 to {classes - 1:,}. "
                    "If they are scores, give --outputs probabilities or --outputs logits"
                )
            return numbers.astype(np.int64)
        distinct, inverse = np.unique(label, return_inverse=True)
        places = positions(texts := _texts(distinct), style.classes)
        for index in (index for index, place in enumerate(places) if place is None):
            own = (
                len(style.classes)
                if scores is None
                else np.bincount(scores[inverse == index].argmax(axis=1)).argmax()
            )
            if own == len(style.classes) < MAX_CLASSES and not style.closed:
                style.classes.append(None)
            if own >= len(style.classes) or style.classes[own] is not None:
                raise _unknown_label(texts[index], style)
            style.classes[own], places[index] = texts[index], int(own)
            self.changed()
        return np.array(places, np.int64)[inverse]


def _unknown_label(label: str, style: AnswerStyle) -> MalformedAnswer:
    known = listed(name for name in style.classes or () if name is not None)
    return MalformedAnswer(
        f"has the label {label!r}, which is not among {known}. Give --data with every class"
    )


def _parts(outputs: NamedOutputs, rows: int, hints: ReadingHints) -> _Parts:
    """Tell the outputs apart by their names, types and shapes."""
    by_row = {
        name: values.reshape(rows, -1)
        for name, values in outputs.items()
        if values.size and (values.shape[:1] == (rows,) or rows == 1)
    }
    if not by_row:
        raise MalformedAnswer(f"has no label or score for each of the {rows:,} rows")
    for flag, name in (("--scores", hints.scores), ("--label", hints.label)):
        if name is not None and name not in by_row:
            raise MalformedAnswer(f"has no output {name!r}. Give {flag} one of {listed(by_row)}")
    real = {name: values for name, values in by_row.items() if values.dtype.kind == "f"}
    whole = {name: values for name, values in by_row.items() if name not in real and name != hints.scores}
    ranked = next((name for name in whole if whole[name].shape[1] > 1 and _RANKED_NAMES.search(name)), None)
    label = hints.label or _label_name(by_row, whole)
    numeric = {name: x for name, x in by_row.items() if name not in (label, ranked) and x.dtype.kind != "U"}
    name = hints.scores or _scores_name(numeric, label)
    names = {role: own for role, own in (("label", label), ("scores", name)) if own is not None}
    labels = None if label is None else by_row[label][:, 0]
    if name is None and (columns := _probability_columns({n: x for n, x in real.items() if n != label})):
        classes = np.broadcast_to(np.array(list(columns)), (rows, len(columns)))
        return _Parts(labels, np.hstack(list(columns.values())), classes, names | {"scores": listed(columns)})
    if name is None:
        if label is None and ranked is None:
            raise MalformedAnswer(
                f"has the outputs {listed(by_row)}. Name the right one with --scores or --label"
            )
        return _Parts(by_row[label or ranked or ""][:, 0], None, None, {"label": label or ranked or ""})
    if (scores := _numbers(by_row[name])) is None or not np.isfinite(scores.max(axis=1)).all():
        raise MalformedAnswer(
            "has text, NaN or infinity among its scores"
        )  # a maximum is NaN if any score is
    if scores.shape[1] > MAX_CLASSES:
        raise MalformedAnswer(f"scores over {MAX_CLASSES:,} classes")
    if ranked is None or by_row[ranked].shape != scores.shape:
        return _Parts(labels, scores, None, names)
    return _Parts(labels, scores, by_row[ranked], names | {"classes": ranked})


def _label_name(outputs: NamedOutputs, whole: NamedOutputs) -> str | None:
    if "label" in outputs and outputs["label"].shape[1] == 1:
        return "label"
    single = [
        name for name, values in whole.items() if values.shape[1] == 1 and not _SCORE_NAMES.search(name)
    ]
    named = [name for name in single if _LABEL_NAMES.search(name)]
    return next(iter(named or (single if len(outputs) == 1 else ())), None)


def _scores_name(numeric: NamedOutputs, label: str | None) -> str | None:
    wide = [name for name, values in numeric.items() if values.shape[1] > 1]
    if named := [name for name in wide if _SCORE_NAMES.search(name)]:
        return "probabilities" if "probabilities" in named else named[0]
    if wide:
        return wide[0] if len(wide) == 1 and label != "label" else None
    named = [name for name in numeric if _SCORE_NAMES.search(name)]
    single = named or ([] if label else list(numeric))
    return single[0] if len(single) == 1 else None


def _probability_columns(real: NamedOutputs) -> NamedOutputs:
    """Outputs that are one class's probability each, as from a DataFrame."""
    columns = {name: values for name, values in real.items() if values.shape[1] == 1}
    return columns if len(columns) > 1 and (np.abs(sum(columns.values()) - 1) <= SUM_TOLERANCE).all() else {}


def _settle(parts: _Parts, hints: ReadingHints) -> AnswerStyle:
    label, scores, style = parts.label, parts.scores, AnswerStyle()
    known = hints.model_classes or hints.data_classes
    if parts.ranked is not None:
        return AnswerStyle(_all_classes(parts.ranked, known), closed=True)
    if scores is not None and scores.shape[1] == 1:
        try:
            style.single = infer_outputs(torch.from_numpy(scores), hints.outputs)
        except LabelsOnlyError:  # whole numbers: labels, unless they are scores beside labels
            style.single = (
                "probabilities" if label is not None and 0 <= scores.min() <= scores.max() <= 1 else None
            )
            label = scores[:, 0] if label is None else label
        always_ahead = label is not None and len(np.unique(label)) > 1 and bool(scores.min() >= 0.5)
        if label is not None and style.single and (len(known) > 2 or (always_ahead and known)):
            return AnswerStyle(_all_classes(label, known), closed=True, confidence=True)
        if len(known) > 2 and style.single:
            raise MalformedAnswer(f"is one score for a row, but there are {len(known):,} classes")
        scores = _two_columns(scores, style.single) if style.single else None
    if label is None or _are_indices(label, scores, hints):
        return style
    places = positions(_texts(label), known)
    if scores is None:
        if known and not any(place is not None for place in places):
            raise MalformedAnswer(
                f"has the labels {listed(dict.fromkeys(_texts(label)))}, "
                f"but the known ones are {listed(known)}. "
                "Spell the data's labels as the endpoint does"
            )
        style.classes, style.closed = list(known), bool(hints.model_classes)
        return style
    # Scores are nearly always in the labels' sorted order. If not, each label shows its own column in time.
    in_order = len(known) == scores.shape[1] and 2 * (np.array(places) == scores.argmax(axis=1)).sum() >= len(
        label
    )
    style.classes, style.closed = list(known) if in_order else [None] * scores.shape[1], True
    return style


def _are_indices(label: NDArray[Any], scores: NDArray[np.float64] | None, hints: ReadingHints) -> bool:
    """Whether labels count the classes from 0, and are not names that happen to be numbers."""
    if (numbers := _numbers(label)) is None:
        return False
    if hints.model_classes:
        return True
    known = hints.data_classes
    are_known = None not in positions(_texts(label), known)
    if positions(list(map(str, range(len(known)))), known) == list(range(len(known))) and are_known:
        return True
    if scores is not None:
        return bool(2 * (numbers == scores.argmax(axis=1)).sum() > len(label))
    return not are_known and bool(numbers.min() >= 0)


def _all_classes(served: NDArray[Any], known: tuple[str, ...]) -> list[str | None]:
    """The classes of answers that name theirs: the `known` ones, and then any others that are `served`."""
    distinct = np.unique(served)
    if (numbers := _numbers(distinct)) is not None:
        distinct = distinct[numbers.argsort()]
    places = positions(texts := _texts(distinct), known)
    others = [text for text, place in zip(texts, places, strict=True) if place is None]
    if numbers is not None and others and 0 <= numbers.min() <= numbers.max() < MAX_CLASSES:  # indices
        return list(map(str, range(max(len(known), int(numbers.max()) + 1))))
    return [*known, *others] if len(others) < len(texts) else [*texts]


def _two_columns(scores: NDArray[np.float64], kind: Outputs) -> NDArray[np.float64]:
    """One column, (n, 1), as the probabilities of two classes, just as a local model's is read."""
    if kind == "probabilities" and not -SUM_TOLERANCE <= scores.min() <= scores.max() <= 1 + SUM_TOLERANCE:
        raise MalformedAnswer("has a score outside 0 to 1, unlike its first ones. Give --outputs logits")
    return as_logits(torch.from_numpy(scores), kind).softmax(dim=1).numpy()


def _numbers(values: NDArray[Any]) -> NDArray[np.float64] | None:
    try:
        return values.astype(np.float64)
    except ValueError:
        return None


def _texts(values: NDArray[Any]) -> list[str]:
    return [
        str(each).removesuffix(".0") if isinstance(each, float) else str(each) for each in values.tolist()
    ]
