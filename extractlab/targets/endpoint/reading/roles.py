"""Which of an answer's outputs may hold the label, the scores, and the class of each score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractlab.data.names import listed
from extractlab.models.outputs import SUM_TOLERANCE
from extractlab.targets.endpoint.protocols.interface import SHARED, MalformedAnswer, NamedOutputs
from extractlab.targets.endpoint.reading.class_columns import ClassColumns, class_columns
from extractlab.targets.endpoint.reading.outputs import (
    distinct,
    is_absent,
    is_bookkeeping,
    is_whole,
    known_share,
    leaf,
    names_a_class,
    names_a_label,
    names_scores,
    numbers,
)
from extractlab.targets.oracle import MAX_CLASSES


@dataclass(frozen=True)
class Parts:
    """The values of the outputs that matter."""

    label: NDArray[Any] | None  # (n,)
    scores: NDArray[np.float64] | None  # (n, k)
    ranked: NDArray[Any] | None  # (n, k): the class of each score, where that is not its column


@dataclass(frozen=True)
class Roles:
    """The names of the outputs that matter. Run folders store them."""

    label: str | None = None
    scores: str | ClassColumns | None = None
    classes: str | None = None
    unread: tuple[str, ...] = ()  # other outputs that may be scores

    def __str__(self) -> str:
        scores = self.scores and repr(self.scores)
        if isinstance(self.scores, ClassColumns):
            pattern = f" ({self.scores})" if self.scores.prefix or self.scores.suffix else ""
            scores = f"the number under each class's name{pattern}"
        found = {
            "label": self.label and repr(self.label),
            "scores": scores,
            "classes": self.classes and repr(self.classes),
        }
        return " and ".join(f"{name} is read as the {role}" for role, name in found.items() if name)

    def used(self, outputs: NamedOutputs) -> set[str | None]:
        scores = self.scores.among(outputs) if isinstance(self.scores, ClassColumns) else [self.scores]
        return {self.label, self.classes, *scores}

    def parts(self, outputs: NamedOutputs) -> Parts:
        """The scores may be absent, since a server can be asked for its label alone."""
        scores, ranked = self._scores(outputs)
        if (
            (wanted := self.label or self.scores)
            and self.label not in outputs
            and (self.label or scores is None)
        ):
            raise MalformedAnswer(f"lacks {str(wanted)!r}, which its first answer had")
        if scores is not None:
            given = scores if ranked is None else np.where(is_absent(ranked), -np.inf, scores)
            if not np.isfinite(given.max(axis=1)).all():  # a maximum is NaN if any score is
                raise MalformedAnswer("has text, NaN or infinity among its scores")
            if scores.shape[1] > MAX_CLASSES:
                raise MalformedAnswer(f"scores over {MAX_CLASSES:,} classes")
        return Parts(None if self.label is None else outputs[self.label][:, 0], scores, ranked)

    def _scores(self, outputs: NamedOutputs) -> tuple[NDArray[np.float64] | None, NDArray[Any] | None]:
        if isinstance(self.scores, ClassColumns):
            return self.scores.read(outputs) or (None, None)
        if self.scores is None or self.scores not in outputs:
            return None, None
        if (scores := numbers(outputs[self.scores])) is None:
            raise MalformedAnswer("has text, NaN or infinity among its scores")
        if self.classes is None:
            return scores, None
        ranked = outputs.get(self.classes + SHARED, outputs.get(self.classes))
        if ranked is None or ranked.shape != scores.shape:
            raise MalformedAnswer(f"does not give the class of each score in {self.classes!r}")
        return scores, ranked


@dataclass(frozen=True)
class Guess:
    """An output in one role."""

    roles: Roles
    is_named: bool  # its name, its classes or the user say so. If not, only the other outputs can


def label_guesses(outputs: NamedOutputs, known: Sequence[str], chosen: str | None) -> list[Guess]:
    """The outputs that may be the label, the likeliest first."""
    if chosen is not None:
        if names := _called(chosen, outputs):
            return [Guess(Roles(names[0]), True)]
        if not (guesses := label_guesses(_within(chosen, outputs), known, None)):
            raise _no_output("--label", chosen, outputs)
        return [Guess(guesses[0].roles, True)]
    found = []
    for name, values in outputs.items():
        is_listing = name + SHARED in outputs and leaf(name).lower() not in ("label", "labels", "class")
        if values.shape[1] > 1 or names_scores(name) or not is_whole(values) or is_listing:
            continue
        is_alone = all(other == name or is_bookkeeping(other) for other in outputs)
        if is_alone and values.dtype.kind == "f" and leaf(name) != "label":
            continue  # one column of real numbers is told apart from scores as a local model's is
        is_known, count = known_share(values, known) == 1, len(distinct(values))
        is_named = names_a_label(name) or (
            is_known and values.dtype.kind == "U" and (count > 1 or not is_bookkeeping(name))
        )
        is_named |= is_alone and (len(outputs) == 1 or not is_bookkeeping(name))
        if is_named or (1 < count <= (len(known) or MAX_CLASSES) and count < len(values)):
            order = (not is_named, count == 1, not is_known, leaf(name) != "label", not names_a_label(name))
            found.append((order, Guess(Roles(name), is_named)))
    return [guess for _, guess in sorted(found, key=lambda pair: pair[0])]


def ranking_guess(outputs: NamedOutputs, known: Sequence[str]) -> Guess | None:
    """An output that lists each row's top classes. Without scores, its first is the label."""
    names = [name for name in _rankings(outputs, known) if names_a_class(name) or len(outputs) == 1]
    varied = (name for name in names if len(outputs[name]) == 1 or (outputs[name] != outputs[name][0]).any())
    return next((Guess(Roles(name), True) for name in varied if SHARED not in name), None)


def score_guesses(outputs: NamedOutputs, known: Sequence[str], chosen: str | None) -> list[Guess]:
    """The outputs that may be the scores, the most revealing and the likeliest first."""
    rankings, groups = _rankings(outputs, known), list(class_columns(outputs, known))
    listings = [
        each
        for each in rankings
        if names_a_class(each) or any(_ranks(each, name, outputs, known) for name in outputs)
    ]
    if chosen is None:
        names = [name for name, values in outputs.items() if _may_be_scores(name, values, listings)]
    else:
        names = _called(chosen, outputs)
        groups = [each for each in groups if not names and f".{chosen}." in f".{each.prefix}"]
        if not names and not groups:
            within = _within(chosen, outputs).items()
            names = [name for name, values in within if _may_be_scores(name, values, listings)]
        if not names and not groups:
            raise _no_output("--scores", chosen, outputs)
    found = []
    for group in groups:
        if (columns := group.read(outputs)) is None:
            continue
        scores, classes = columns
        is_top = bool(is_absent(scores).any())
        is_plain = not (leaf(group.prefix) + group.suffix) and (is_top or known_share(classes, known) > 0)
        is_named = (is_plain or any(map(names_scores, str(group).split(".")))) and _fits(
            scores, known, is_top
        )
        is_named |= is_distribution(scores)
        found.append(
            ((False, not is_named, False, True), Guess(Roles(scores=group), is_named or bool(chosen)))
        )
    for name in names:
        values = outputs[name]
        ranked = next((each for each in rankings if _ranks(each, name, outputs, known)), None)
        roles = Roles(scores=name, classes=ranked and ranked.removesuffix(SHARED))
        is_single, is_named = values.shape[1] == 1, names_scores(name) or bool(chosen or ranked)
        misfits = not is_single and not _fits(values, known, ranked is not None)
        order = (is_single, misfits or not is_named, misfits, leaf(name) != "probabilities")
        found.append((order, Guess(roles, is_named)))
    return [guess for _, guess in sorted(found, key=lambda pair: pair[0])]


def with_unread(roles: Roles, outputs: NamedOutputs, reads_all_classes: bool) -> Roles:
    """The roles with the other outputs that may tell a thief more than those that are read."""
    used = roles.used(outputs)
    unread = (
        name
        for name, values in outputs.items()
        if name not in used
        and (names_scores(name) or (values.dtype.kind == "f" and not is_bookkeeping(name)))
        and (len(values) == 1 or (values != values[0]).any())
        and (values.shape[1] > 1 or (roles.scores is None and (names_scores(name) or not is_whole(values))))
    )
    return replace(roles, unread=() if reads_all_classes else tuple(unread))


def is_distribution(scores: NDArray[Any]) -> bool:
    if scores.dtype.kind == "U" or scores.shape[1] == 1:
        return False
    return bool(np.nanmin(scores) >= 0 and (np.abs(np.nansum(scores, axis=1) - 1) <= SUM_TOLERANCE).all())


def _fits(scores: NDArray[Any], known: Sequence[str], is_top: bool) -> bool:
    return is_top or len(known) in (0, scores.shape[1])


def _may_be_scores(name: str, values: NDArray[Any], listings: Sequence[str]) -> bool:
    if values.shape[1] == 1 and is_absent(values).any():
        return False
    if names_scores(name):
        return numbers(values) is not None and values.dtype.kind != "b"
    if is_bookkeeping(name) or values.dtype.kind in "bU" or name in listings:
        return False
    return values.dtype.kind == "f" or values.shape[1] > 1


def _rankings(outputs: NamedOutputs, known: Sequence[str]) -> list[str]:
    """The outputs that list different classes in each row. Those with the data's spelling come first."""
    shares = {name: known_share(values, known) for name, values in _in_context(outputs)}
    return sorted(shares, key=lambda name: (-shares[name], not names_a_class(name), is_bookkeeping(name)))


def _ranks(ranking: str, name: str, outputs: NamedOutputs, known: Sequence[str]) -> bool:
    """Whether `ranking` has the class of each score in `name`. If it is not plain, sorted scores show it."""
    classes, scores = outputs[ranking], numbers(outputs[name])
    if ranking == name or scores is None or classes.shape != scores.shape:
        return False
    if names_a_class(ranking) or (classes.dtype.kind == "U" and known_share(classes, known) > 0):
        return True
    steps = np.diff(scores, axis=1)
    return not ((steps > 0).any() and (steps < 0).any()) and not is_whole(scores)


def _in_context(outputs: NamedOutputs) -> Iterator[tuple[str, NDArray[Any]]]:
    for name, values in outputs.items():
        if values.shape[1] > 1 and is_whole(values) and not names_scores(name):
            ordered = np.sort(values, axis=1)
            if not ((ordered[:, 1:] == ordered[:, :-1]) & ~is_absent(ordered[:, 1:])).any():
                yield name, values


def _called(chosen: str, outputs: NamedOutputs) -> list[str]:
    return [chosen] if chosen in outputs else [name for name in outputs if name.endswith(f".{chosen}")]


def _within(chosen: str, outputs: NamedOutputs) -> NamedOutputs:
    return {name: values for name, values in outputs.items() if f".{chosen}." in f".{name}"}


def _no_output(flag: str, chosen: str, outputs: NamedOutputs) -> MalformedAnswer:
    return MalformedAnswer(f"has no output {chosen!r}. Give {flag} one of {listed(outputs)}")
