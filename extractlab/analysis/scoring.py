"""Scores copies against the victim, and served answers against the truth."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from extractlab.defenses.signals import Served
from extractlab.models.inference import chunk_rows
from extractlab.models.mlp import feature_scales
from extractlab.models.victim import Victim
from extractlab.seeds import generator

RANDOM_ROWS = 100_000
CONFIDENT = 0.9  # a common threshold at which clients act on an answer
CALIBRATION_BINS = 15  # the usual choice, from Guo et al. 2017
SERVED_ZERO = (
    1e-12  # what a served probability of 0 counts as, which keeps the KL of rounding and top-k finite
)
_BATCH_ROWS = 5_000
_EXAMPLE_VALUES, _FEWEST_EXAMPLES = 2**24, 500  # more would not change the means and spreads

Box = tuple[float, float]  # the lowest and the highest value of every feature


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
    name: str
    rows: int
    rate: float  # the share of its rows that got its label


def class_scores(labels: Tensor, truth: Tensor, names: Sequence[str] | None) -> tuple[ClassScore, ...]:
    """For each class that occurs in `truth`, (n,), how often `labels` give it."""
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
def predict(network: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """(n, d) -> (n,) labels."""
    weights = next(network.parameters(), x) if isinstance(network, nn.Module) else x
    batches = x.split(chunk_rows(x))
    return torch.cat([network(batch.to(weights.device)).argmax(dim=1) for batch in batches]).to(x.device)


def agreement(copy_labels: Tensor, victim_labels: Tensor) -> Agreement:
    rows = len(victim_labels)
    return Agreement(share(copy_labels == victim_labels), int(victim_labels.bincount().max()) / rows, rows)


def inside(x: Tensor, bounds: Box | None) -> Tensor:
    """Which rows of `x`, (n, d), an API with these bounds would take: (n,) bool."""
    low, high = bounds or (-torch.inf, torch.inf)
    return ((x >= low) & (x <= high)).all(dim=1)


def held_out_agreement(
    copy: Callable[[Tensor], Tensor], victim: Victim, x: Tensor | None, bounds: Box | None
) -> Agreement | None:
    """Agreement on the rows of `x`, (n, d), that lie within `bounds`. None if there are none."""
    if x is None or not len(x := x[inside(x, bounds)]):
        return None
    return agreement(predict(copy, x), predict(victim.logits, x))


def random_inputs(
    rows: int, dim: int, examples: Tensor | None, source: torch.Generator, bounds: Box | None = None
) -> Tensor:
    """(rows, dim): uniform in `bounds`, else Gaussian with the spread of `examples`, or N(0, 1)."""
    if bounds is not None:
        return torch.empty(rows, dim, dtype=torch.float64).uniform_(*bounds, generator=source)
    noise = torch.randn((rows, dim), generator=source, dtype=torch.float64)
    if examples is None:
        return noise
    examples = examples[: max(_FEWEST_EXAMPLES, _EXAMPLE_VALUES // dim)].double()
    return examples.mean(dim=0) + feature_scales(examples) * noise


def random_agreement(
    copy: Callable[[Tensor], Tensor],
    victim: Victim,
    examples: Tensor | None,
    seed: int,
    rows: int = RANDOM_ROWS,
    bounds: Box | None = None,
) -> Agreement:
    """Agreement on `random_inputs`."""
    source = generator(seed, "scoring")
    copy_labels, victim_labels = [], []
    for start in range(0, rows, _BATCH_ROWS):
        x = random_inputs(min(_BATCH_ROWS, rows - start), victim.input_dim, examples, source, bounds)
        copy_labels.append(predict(copy, x))
        victim_labels.append(predict(victim.logits, x))
    return agreement(torch.cat(copy_labels), torch.cat(victim_labels))


def served_quality(served: Served, victim_logits: Tensor, y: Tensor) -> ServedQuality:
    """Compare the answers to n rows with the victim's clean logits, (n, K), and the true labels, (n,)."""
    clean = victim_logits.log_softmax(dim=1)
    answered = served.log_probabilities.nan_to_num(neginf=math.log(SERVED_ZERO)).log_softmax(dim=1)
    kl = torch.where(clean.isfinite(), clean.exp() * (clean - answered), 0.0).sum(dim=1).mean()
    confidence = served.probabilities.amax(dim=1)
    correct = served.probabilities.argmax(dim=1) == y
    return ServedQuality(
        accuracy=share(correct),
        kl=max(0.0, float(kl)),  # rounding can leave it a hair below zero
        calibration_error=calibration_error(confidence, correct),
        low_confidence_share=share(confidence < CONFIDENT),
    )


def calibration_error(confidence: Tensor, correct: Tensor) -> float:
    """Expected calibration error over bins of equal width: (n,), (n,) bool -> a fraction."""
    bins = (confidence * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    return float(bins.bincount(weights=confidence - correct.double()).abs().sum()) / len(confidence)
