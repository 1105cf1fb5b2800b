"""The measures of a copy against its target, and of served answers against the truth."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from extractlab.defenses.signals import Served
from extractlab.models.inference import chunk_rows
from extractlab.models.victim import Victim
from extractlab.rows.interface import Box
from extractlab.targets.interface import Labelled
from extractlab.targets.local import RANDOM_ROWS, labelled_random_inputs

CONFIDENT = 0.9  # a common threshold at which clients act on an answer
CALIBRATION_BINS = 15  # the usual choice, from Guo et al. 2017
# What a served probability of 0 counts as, which keeps the KL of rounding and top-k finite.
SERVED_ZERO = 1e-12


@dataclass(frozen=True)
class Agreement:
    """How often a copy gives the victim's label, beside what always giving its commonest label scores."""

    rate: float
    majority_share: float
    rows: int


@dataclass(frozen=True)
class ServedQuality:
    """What honest clients get."""

    accuracy: float
    kl: float  # mean KL(clean ‖ served), in nats
    calibration_error: float
    low_confidence_share: float


@dataclass(frozen=True)
class ClassScore:
    """How often the rows of one class got its label."""

    name: str
    rows: int
    rate: float  # the share of its rows that got its label


def class_scores(labels: Tensor, truth: Tensor, names: Sequence[str] | None) -> tuple[ClassScore, ...]:
    """How often `labels` give each class that occurs in `truth`, (n,)."""
    rows = truth.bincount()
    right = truth[labels == truth].bincount(minlength=len(rows))
    return tuple(
        ClassScore(names[label] if names and label < len(names) else str(label), count, hits / count)
        for label, (count, hits) in enumerate(zip(rows.tolist(), right.tolist(), strict=True))
        if count
    )


def share(mask: Tensor) -> float:
    """The fraction of `mask`, (n,) bool, that is true."""
    return int(mask.sum()) / len(mask)


@torch.no_grad()
def logits_of(copy: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The copy's outputs for the raw rows `x`: (n, d) -> (n, K), on the device of `x`."""
    weights = next(copy.parameters(), x) if isinstance(copy, nn.Module) else x
    return torch.cat(
        [copy(batch.to(weights.device).double()).to(x.device) for batch in x.split(chunk_rows(x))]
    )


def predict(copy: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The copy's labels for the raw rows `x`: (n, d) -> (n,)."""
    return logits_of(copy, x).argmax(dim=1)


def agreement(copy_labels: Tensor, victim_labels: Tensor) -> Agreement:
    rows = len(victim_labels)
    return Agreement(share(copy_labels == victim_labels), int(victim_labels.bincount().max()) / rows, rows)


def agreement_on(copy: Callable[[Tensor], Tensor], batches: Iterable[Labelled]) -> Agreement | None:
    """The copy's agreement with the labels of `batches`. None if they hold no row."""
    pairs = [(predict(copy, x), labels) for x, labels in batches if len(labels)]
    return agreement(*map(torch.cat, zip(*pairs, strict=True))) if pairs else None


def random_agreement(
    copy: Callable[[Tensor], Tensor],
    victim: Victim,
    examples: Tensor | None,
    seed: int,
    rows: int = RANDOM_ROWS,
    bounds: Box | None = None,
) -> Agreement:
    """The copy's agreement with a local model, on the random inputs that score an extraction."""
    score = agreement_on(copy, labelled_random_inputs(victim, examples, seed, bounds, rows))
    assert score is not None
    return score


def served_quality(served: Served, victim_logits: Tensor, y: Tensor) -> ServedQuality:
    """Compare the answers to n rows with the victim's clean logits, (n, K), and the true labels, (n,)."""
    confidence = served.probabilities.amax(dim=1)
    correct = served.probabilities.argmax(dim=1) == y
    return ServedQuality(
        accuracy=share(correct),
        kl=served_kl(served, victim_logits),
        calibration_error=calibration_error(confidence, correct),
        low_confidence_share=share(confidence < CONFIDENT),
    )


def served_kl(served: Served, victim_logits: Tensor) -> float:
    """The mean KL(clean ‖ served) over n rows, in nats, from the victim's clean logits, (n, K)."""
    clean = victim_logits.log_softmax(dim=1)
    answered = served.log_probabilities.nan_to_num(neginf=math.log(SERVED_ZERO)).log_softmax(dim=1)
    kl = torch.where(clean.isfinite(), clean.exp() * (clean - answered), 0.0).sum(dim=1).mean()
    return max(0.0, float(kl))  # rounding can leave it a hair below zero


def calibration_error(confidence: Tensor, correct: Tensor) -> float:
    """Expected calibration error over bins of equal width: (n,), (n,) bool -> a fraction."""
    bins = (confidence * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    return float(bins.bincount(weights=confidence - correct.double()).abs().sum()) / len(confidence)
