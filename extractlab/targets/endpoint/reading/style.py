"""How the outputs that matter become class indices and a score for each class."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from extractlab.data.names import listed, positions
from extractlab.models.options import Outputs
from extractlab.models.outputs import SUM_TOLERANCE, as_logits
from extractlab.targets.endpoint.protocols.interface import MalformedAnswer
from extractlab.targets.endpoint.reading.outputs import is_absent, numbers, texts
from extractlab.targets.endpoint.reading.roles import Parts, Roles
from extractlab.targets.oracle import MAX_CLASSES

UNLISTED_LOGIT = 30.0  # how far below the lowest listed class those are taken to be that an answer leaves out

Side = Literal["second", "first", "label"]


@dataclass(frozen=True)
class Predictions:
    """A server's answers to the n rows of one request."""

    labels: NDArray[np.int64]  # (n,)
    scores: NDArray[np.float64] | None  # (n, K): probabilities, their logarithms, or logits


@dataclass
class AnswerStyle:
    """What the first answer has settled. Run folders store it."""

    # If labels are names and not indices: the name of each class, or None until an answer has shown it.
    classes: list[str | None] | None = None
    closed: bool = False  # there are no further classes
    single: Outputs | None = None  # what one column of scores holds
    confidence: bool = False  # that column is the top class's, of more than two
    side: Side = "second"  # or else, which of two classes it belongs to
    total: float = 1.0  # what probabilities add up to, such as 100
    labels: list[str | None] | None = None  # as `classes`, if the label spells them unlike the scores
    roles: Roles | None = None

    @property
    def spellings(self) -> list[str | None] | None:
        """What the label calls each class."""
        return self.labels or self.classes

    def predictions(self, parts: Parts) -> Predictions:
        """A label that is served for the first time takes its place in `spellings`."""
        label, ranked = parts.label, parts.ranked
        scores = None if parts.scores is None else parts.scores / self.total
        is_single = scores is not None and scores.shape[1] == 1 and ranked is None
        if scores is not None and is_single:
            if self.confidence and label is not None:
                ranked = label[:, None]
            elif self.single:
                scores = two_columns(scores, self.single)
            else:
                label, scores = scores[:, 0] if label is None else label, None
        if scores is not None and ranked is not None:
            scores = self.in_order(scores, ranked)
        if label is None:
            assert scores is not None
            return Predictions(scores.argmax(axis=1), scores)
        # A served label wins over the scores, which rounding may have tied.
        labels = self._indices(label, scores)
        if scores is not None and is_single and self.side != "second":
            keeps = (labels == 1) & (self.side == "label")
            scores = np.where(keeps[:, None], scores, scores[:, ::-1])
        return Predictions(labels, scores)

    def in_order(self, scores: NDArray[np.float64], ranked: NDArray[Any]) -> NDArray[np.float64]:
        """Scores that come with their classes, in the classes' order. Unlisted ones share what is left."""
        if self.classes is None:
            raise MalformedAnswer("names the class of each score, unlike its first answer")
        names, inverse = np.unique(ranked, return_inverse=True)
        places = np.array([-1 if k is None else k for k in positions(texts(names), self.classes)])
        places, absent, count = places[inverse.reshape(ranked.shape)], is_absent(ranked), len(self.classes)
        scores = np.where(absent, np.nan, scores)
        top = np.arange(len(scores)), np.nanargmax(scores, axis=1)
        if (lost := places[top] < 0).any():
            raise self._unknown_label(texts(ranked[top][lost])[0])
        lowest = np.nanmin(scores, axis=1)
        if 0 <= lowest.min() <= np.nanmax(scores) <= 1 + SUM_TOLERANCE:
            unlisted = np.maximum(1, count - (~absent).sum(axis=1))
            rest = ((1 - np.nansum(scores, axis=1)) / unlisted).clip(0, lowest / 2)
        else:
            rest = lowest - UNLISTED_LOGIT
        ordered = np.repeat(rest[:, None], count + 1, axis=1)  # the last column takes unknown classes
        np.put_along_axis(ordered, places, scores, axis=1)
        return ordered[:, :-1]

    def _indices(self, label: NDArray[Any], scores: NDArray[np.float64] | None) -> NDArray[np.int64]:
        if (names := self.spellings) is None:
            classes = MAX_CLASSES if scores is None else scores.shape[1]
            if (indices := as_indices(label, classes)) is None:
                raise MalformedAnswer(
                    f"has labels that are not class indices from 0 to {classes - 1:,}. "
                    "If they are scores, give --outputs probabilities or --outputs logits"
                )
            return indices
        if is_absent(label).any():
            raise MalformedAnswer("has no label for one of the rows")
        served, inverse = np.unique(label, return_inverse=True)
        places = positions(spelled := texts(served), names)
        for index in (index for index, place in enumerate(places) if place is None):
            if scores is None:
                own = len(names)
            elif len(names) == 2 and names.count(None) == 1:  # a decision need not be the top class
                own = names.index(None)
            else:
                own = int(np.bincount(scores[inverse == index].argmax(axis=1)).argmax())
            if own == len(names) < MAX_CLASSES and not self.closed:
                names.append(None)
            if own >= len(names) or names[own] is not None:
                raise self._unknown_label(spelled[index])
            names[own], places[index] = spelled[index], own
        return np.array(places, np.int64)[inverse]

    def _unknown_label(self, label: str) -> MalformedAnswer:
        known = listed(name for name in self.spellings or () if name is not None)
        return MalformedAnswer(
            f"has the label {label!r}, which is not among {known}. Give --data with every class"
        )


def as_indices(label: NDArray[Any], classes: int) -> NDArray[np.int64] | None:
    """The labels as indices of so many `classes`, if they can be."""
    found = numbers(label)
    if found is None or not ((found >= 0) & (found < classes) & (found == found.round())).all():
        return None
    return found.astype(np.int64)


def two_columns(scores: NDArray[np.float64], kind: Outputs) -> NDArray[np.float64]:
    """One column, (n, 1), as the probabilities of two classes, just as a local model's is read."""
    if kind == "probabilities" and not -SUM_TOLERANCE <= scores.min() <= scores.max() <= 1 + SUM_TOLERANCE:
        raise MalformedAnswer("has a score outside 0 to 1, unlike its first ones. Give --outputs logits")
    return as_logits(torch.from_numpy(scores), kind).softmax(dim=1).numpy()
