"""Where geometry stalls: keep the layers that it found, and train new ones, the tail, above them.

The tail learns from labels first, and is then polished on points of the victim's boundary.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, TensorTable
from extractlab.attacks.cryptanalysis.boundary.bisection import OracleView
from extractlab.attacks.cryptanalysis.prefix import BIAS, Prefix
from extractlab.attacks.cryptanalysis.reconstruction.fit import FitPoints
from extractlab.attacks.cryptanalysis.reconstruction.network import CandidateCopy, SubspaceNetwork, affine
from extractlab.attacks.cryptanalysis.reconstruction.refine import POINTS_PER_BATCH, fit_points_near
from extractlab.attacks.cryptanalysis.settings import TailSettings
from extractlab.attacks.soap import Soap
from extractlab.models.descent import Adam, minimise
from extractlab.models.training import one_thread
from extractlab.targets.oracle import BudgetSpent

CHUNK = 4096  # inputs or boundary points at a time, which bounds the memory on large inputs
LEAST_LOGIT = -20.0  # below the true class's. Lower ones would underflow, which is slow


def train_tail(
    view: OracleView,
    basis: Tensor,
    prefix: Prefix,
    labels: int,
    point_queries: int,
    steps: int,
    draws: Draws,
    settings: TailSettings,
) -> SubspaceNetwork:
    """Train the layers above `prefix` on up to `labels` queries, at least one, in `steps` steps.

    Then spend about `point_queries` queries on boundary points, and up to twice the steps on those.
    """
    frame, per_phase = view.frame, -(-labels // settings.phases)
    features: list[Tensor] = []
    answers: list[Tensor] = []

    def ask(points: Tensor) -> None:
        answers.append(view(points))
        features.append(prefix.features(frame.clip(points) @ basis).float())

    for start in range(0, per_phase, CHUNK):
        count = min(CHUNK, per_phase - start)
        fresh = [frame.reference(count // 2, draws), frame.sample(count - count // 2, settings.scales, draws)]
        try:
            ask(torch.cat(fresh))
        except BudgetSpent:
            if not answers:
                raise
            break
    x, seen = torch.cat(features), torch.cat(answers).unique()
    if len(seen) == 1:
        return SubspaceNetwork.constant(int(seen), basis)
    mean, spread = x.mean(0), x.std(0, correction=0).clamp_min(1e-3)
    classes = int(seen.max()) + 1
    layers = [
        _initial(settings.width, x.shape[1], draws),
        _initial(settings.width, settings.width, draws),
        _initial(classes, settings.width, draws),
    ]
    for phase in range(settings.phases):
        x, y = (torch.cat(features) - mean) / spread, torch.cat(answers)
        rate, own_steps = settings.rate / 2**phase, steps // settings.phases
        _learn_labels(layers, x[y < classes], y[y < classes], prefix.slope, own_steps, rate, draws, settings)
        copy = CandidateCopy(_assembled(prefix, layers, mean, spread), frame, basis)
        if phase < settings.phases - 1:
            neighbours = -(-per_phase // settings.most_points)
            near = copy.boundary(per_phase // neighbours, settings.scales, draws)
            with suppress(BudgetSpent):
                for _ in range(neighbours):
                    shift = draws.normal(len(near), 1) * near.across + draws.normal(*near.point.shape)
                    ask(near.point + settings.nearby / 2**phase * shift)
    found = [
        TailExamples((prefix.features(fit_points.point).float() - mean) / spread, fit_points.classes)
        for fit_points in buy_fit_points(view, copy, point_queries, draws, settings)
    ]
    if count := sum(map(len, found)):
        labelled = TailExamples(x, y[:, None])[y < classes]
        steps = min(2 * steps, count // settings.points_per_step)
        logits = partial(_logits, layers, prefix.slope)
        polish(layers, logits, TailExamples.join(found), labelled, steps, draws, settings)
    return _assembled(prefix, layers, mean, spread)


def _assembled(prefix: Prefix, layers: list[Tensor], mean: Tensor, spread: Tensor) -> SubspaceNetwork:
    """The prefix and the tail as one network, with the standardisation between them folded in."""
    first, *rest = (layer.detach().double() for layer in layers)
    weight = first[:, :-1] / spread
    first = torch.cat([weight, first[:, -1:] - weight @ mean.double()[:, None] / BIAS], 1)
    persistent = (*(layer.persistent for layer in prefix.layers), *(0 for _ in rest))
    return SubspaceNetwork((*(layer.rows for layer in prefix.layers), first, *rest), persistent, prefix.slope)


def _initial(width: int, fan_in: int, draws: Draws) -> Tensor:
    return (draws.normal(width, fan_in + 1) / (fan_in + BIAS**2) ** 0.5).float().requires_grad_()


def _logits(layers: list[Tensor], slope: float, x: Tensor) -> Tensor:
    for layer in layers[:-1]:
        x = torch.nn.functional.leaky_relu(affine(x, layer), slope)
    return affine(x, layers[-1])


@one_thread()
def _learn_labels(
    layers: list[Tensor],
    x: Tensor,
    y: Tensor,
    slope: float,
    steps: int,
    rate: float,
    draws: Draws,
    settings: TailSettings,
) -> None:
    """Train `layers` in place on the labels `y` of the (n, m) features `x`."""
    minimise(
        lambda rows: torch.nn.functional.cross_entropy(_logits(layers, slope, x[rows]), y[rows]),
        Adam(layers),
        ([draws.integers(len(x), settings.batch)] for _ in range(steps)),
        lambda step: rate * min(1, 2 * (1 - step / steps)),
    )


@dataclass(frozen=True)
class TailExamples(TensorTable):
    """Training examples for a tail, as the standardised outputs of the layers below it."""

    features: Tensor  # (n, m)
    classes: Tensor  # (n, 2) on either side of a boundary point, or (n, 1) for a labelled input


def buy_fit_points(
    view: OracleView, copy: CandidateCopy, queries: int, draws: Draws, settings: TailSettings
) -> Iterator[FitPoints]:
    """Find the victim's boundary near the copy's own, with about `queries` or the rest of the budget."""
    end, classes = view.oracle.queries + queries, len(copy.network.layers[-1])
    with suppress(BudgetSpent):
        while (count := min(CHUNK, (end - view.oracle.queries) // settings.point_queries)) > 0:
            if not len(near := copy.boundary(count, settings.point_scales, draws)):
                return
            for start in range(0, len(near), POINTS_PER_BATCH):
                fit_points = fit_points_near(
                    view, copy, near[start : start + POINTS_PER_BATCH], settings.miss, settings.tolerance
                )
                yield fit_points[fit_points.classes.amax(1) < classes]


@one_thread()
def polish(
    layers: list[Tensor],
    logits: Callable[[Tensor], Tensor],
    fit_points: TailExamples,
    labelled: TailExamples,
    steps: int,
    draws: Draws,
    settings: TailSettings,
) -> None:
    """Fit `layers` in place, so that at each boundary point both its classes are level with the top logit.

    A label teaches nothing once the copy has it right, but a boundary point says how far off the copy still
    is. Levenberg–Marquardt takes far longer than this stochastic descent for so many weights.
    """

    def loss() -> Tensor:
        near = fit_points[draws.integers(len(fit_points), settings.batch_points)]
        apart = labelled[draws.integers(len(labelled), settings.batch_labels)]
        at_boundary, at_labels = logits(torch.cat([near.features, apart.features])).tensor_split(
            [settings.batch_points]
        )
        gaps = at_boundary.amax(1) - at_boundary.gather(1, near.classes).amin(1)
        surprise = (at_labels - at_labels.gather(1, apart.classes)).clamp_min(LEAST_LOGIT).logsumexp(1)
        # The gaps alone would shrink all logits to zero. Labels hold them up, and say where each class lies.
        return (gaps.square() + settings.quadratic**2).sqrt().mean() + surprise.mean()

    def rate(step: int) -> float:
        return settings.polish_rate * min((step + 1) / settings.warmup_steps, 1 - step / steps)

    minimise(loss, Soap(layers), [()] * steps, rate)
