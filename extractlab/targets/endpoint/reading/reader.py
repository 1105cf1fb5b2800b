"""Chooses the outputs to read, and reads them.

The first answer settles what is open, such as whether one column is a label or a score. Later ones are read
in the same way, in a resumed run too.
"""

import threading
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np

from extractlab.data.names import listed, positions
from extractlab.targets.endpoint.protocols.interface import MalformedAnswer, NamedOutputs
from extractlab.targets.endpoint.reading.agreement import agreement, top_share
from extractlab.targets.endpoint.reading.outputs import is_whole, leaf
from extractlab.targets.endpoint.reading.roles import (
    Guess,
    Roles,
    is_distribution,
    label_guesses,
    ranking_guess,
    score_guesses,
    with_unread,
)
from extractlab.targets.endpoint.reading.settling import CLEAR_AGREEMENT, ReadingHints, settle
from extractlab.targets.endpoint.reading.style import AnswerStyle, Predictions

FAIR_AGREEMENT, GOOD_AGREEMENT, NEVER = 0.5, 0.75, np.inf  # two classes reach 0.5 by chance
MOST_GUESSES = 8  # in each role


class AnswerReader:
    """Any number of threads may share one. `changed` is called whenever `style` has."""

    def __init__(
        self,
        hints: ReadingHints,
        style: AnswerStyle | None = None,
        changed: Callable[[], None] = lambda: None,
    ) -> None:
        self.hints, self.style, self.changed, self._lock = hints, style, changed, threading.Lock()

    @property
    def roles(self) -> Roles:
        return (self.style and self.style.roles) or Roles()

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """By label. A class that was never served gets a name of the data's that is left."""
        if self.style is None or (classes := self.style.classes) is None:
            return self.hints.model_classes or None
        known = self.hints.data_classes
        if self.style.labels and None in positions(known, classes):
            classes = self.style.labels
        left = iter(name for name, k in zip(known, positions(known, classes), strict=True) if k is None)
        return tuple(next(left, f"class {k}") if name is None else name for k, name in enumerate(classes))

    def read(self, outputs: NamedOutputs, rows: int) -> Predictions:
        """The labels and scores in `outputs`, each (rows, k). It raises MalformedAnswer."""
        if not outputs:
            raise MalformedAnswer(f"has no label or score for each of the {rows:,} rows")
        with self._lock:
            before, roles = self.style, self.roles
            # A server that describes itself is not greeted, and may at first be asked for its label alone.
            is_open = bool(self.hints.model_classes) and roles.scores is None and len(outputs) > 1
            if before is None or before.roles is None or is_open:
                self.style = _Choice(outputs, self.hints, before).best()
            assert self.style is not None
            spelled = list(self.style.spellings or ())
            found = self.style.predictions(self.roles.parts(outputs))
            if self.style != before or spelled != list(self.style.spellings or ()):
                self.changed()
            return found


class _Choice:
    """The ways to read one answer. If an `earlier` style is known, only the roles are left to choose."""

    def __init__(self, outputs: NamedOutputs, hints: ReadingHints, earlier: AnswerStyle | None) -> None:
        if hints.features and set(hints.features) < set(map(leaf, outputs)):
            outputs = {name: values for name, values in outputs.items() if leaf(name) not in hints.features}
        self.outputs, self.hints, self.earlier = outputs, hints, earlier
        self.known: Sequence[str] = hints.known
        if earlier is not None:
            self.known = [str(name) for name in earlier.classes or range(len(hints.known))]
        self.labels = label_guesses(outputs, self.known, hints.label)[:MOST_GUESSES]
        self.scores = score_guesses(outputs, self.known, hints.scores)[:MOST_GUESSES]

    def best(self) -> AnswerStyle:
        style = self._style()
        assert style.roles is not None
        is_full = style.roles.scores is not None and not style.confidence
        return replace(style, roles=with_unread(style.roles, self.outputs, is_full))

    def _style(self) -> AnswerStyle:
        named = [label for label in self.labels if label.is_named]
        for scores in self.scores:
            for label in named or self.labels:
                if style := self._together(label, scores):
                    return style
        if named:
            return self._label_alone(named[0])
        if scores_alone := self._scores_alone():
            return self._settled(scores_alone.roles)
        if not self.scores and len(self.labels) == 1:
            return self._settled(self.labels[0].roles)
        if ranking := ranking_guess(self.outputs, self.known):
            return self._settled(ranking.roles)
        raise MalformedAnswer(
            f"has the outputs {listed(self.outputs)}. Name the right one with --scores or --label"
        )

    def _settled(self, roles: Roles) -> AnswerStyle:
        if self.earlier is not None:
            return replace(deepcopy(self.earlier), roles=roles)
        return settle(roles, roles.parts(self.outputs), self.hints)

    def _together(self, label: Guess, scores: Guess) -> AnswerStyle | None:
        """The style of this label with these scores, if they agree well enough to belong together."""
        roles = replace(scores.roles, label=label.roles.label)
        if roles.label == roles.classes:  # the user has named the list of classes
            return self._settled(scores.roles)
        if roles.label in scores.roles.used(self.outputs):
            return None
        is_chosen = bool(self.hints.scores and self.hints.label)
        try:
            style = self._settled(roles)
            found = style.predictions(roles.parts(self.outputs))
        except MalformedAnswer:
            if is_chosen:
                raise
            return None
        if found.scores is None:
            return None
        least = 0.0 if is_chosen else self._least_agreement(label, scores, style, found)
        is_decision = agreement(found.labels, found.scores) >= max(least, CLEAR_AGREEMENT)
        return style if is_decision or top_share(found.labels, found.scores) >= least else None

    def _least_agreement(self, label: Guess, scores: Guess, style: AnswerStyle, found: Predictions) -> float:
        """The less their names say, the better a label and scores must agree."""
        assert found.scores is not None
        width, is_single = found.scores.shape[1], bool(style.single or style.confidence)
        are_probabilities = not is_single and is_distribution(found.scores)
        fits, has_one_label = len(self.known) in (0, width), np.ptp(found.labels) == 0
        if label.is_named and scores.is_named and (self.hints.model_classes or self.earlier):
            return 0.0
        if (
            not scores.is_named
            and self.earlier
            and not self.hints.model_classes
            and label.roles.label == "label"
        ):
            return NEVER  # the run's folder was started without this output, so it holds none of its scores
        if label.is_named and (scores.is_named or (are_probabilities and fits)):
            if width == 2 and has_one_label:
                return 0.0  # a threshold may lie beyond all these rows
            if is_single or not (fits or are_probabilities):
                return CLEAR_AGREEMENT
            return FAIR_AGREEMENT if width > 2 and scores.is_named else GOOD_AGREEMENT
        if scores.is_named:
            return CLEAR_AGREEMENT
        # A label's own probability, or a copy of it, always agrees with it, and an embedding often does.
        if is_single:
            return (
                NEVER
                if style.confidence or style.side == "label" or has_one_label or is_whole(found.scores)
                else CLEAR_AGREEMENT
            )
        return (
            CLEAR_AGREEMENT if width == len(self.known) or are_probabilities or not style.classes else NEVER
        )

    def _label_alone(self, label: Guess) -> AnswerStyle:
        """It raises if the answer also has what can only be probabilities, since either could be wrong."""
        for scores in () if self.hints.label else self.scores:
            values = scores.roles.parts(self.outputs).scores if scores.is_named else None
            if values is not None and (self.hints.scores or is_distribution(values)):
                raise MalformedAnswer(
                    f"has a label in {label.roles.label!r} that does not agree with the scores in "
                    f"{str(scores.roles.scores)!r}. Name the right outputs with --label and --scores"
                )
        return self._settled(label.roles)

    def _scores_alone(self) -> Guess | None:
        """The scores of an answer without a label, unless other outputs are as likely and say otherwise."""
        if not self.scores:
            return None
        if (first := self.scores[0]).is_named and first.roles.scores not in self._singles:
            return first
        values = {each: each.roles.parts(self.outputs).scores for each in self.scores}
        wide = {each: x for each, x in values.items() if x is not None and x.shape[1] > 1}
        fitting = {each: x for each, x in wide.items() if x.shape[1] == len(self.known)}
        fitting = fitting or {each: x for each, x in wide.items() if is_distribution(x)}
        if (
            len({x.argmax(axis=1).tobytes() for x in fitting.values()}) == 1
        ):  # such as logits and their softmax
            return min(fitting, key=lambda each: not is_distribution(fitting[each]))
        named = [each for each in self.scores if each.is_named]
        left = named or ([] if self.labels else list(wide) or self.scores)
        return left[0] if len(left) == 1 and not fitting else None

    @property
    def _singles(self) -> set[str]:
        return {name for name, values in self.outputs.items() if values.shape[1] == 1}
