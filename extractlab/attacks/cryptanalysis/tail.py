"""Where geometry stalls: keep the layers that it found, and train the rest from labels."""

from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws
from extractlab.attacks.cryptanalysis.boundary import View
from extractlab.attacks.cryptanalysis.candidate import Copy
from extractlab.attacks.cryptanalysis.network import Network, affine
from extractlab.attacks.cryptanalysis.polish import Examples, buy_marks, polish
from extractlab.attacks.cryptanalysis.prefix import BIAS, Prefix
from extractlab.models.optimisers import Adam
from extractlab.models.training import one_thread
from extractlab.targets.oracle import BudgetSpent

WIDTH = 96
SCALES = (1.0, 1.0, 1.0, 3.0)
PHASES = 4  # the first asks about random inputs, the others about the student's own boundary
MOST_POINTS = 12_000  # of that boundary per phase. Beyond that, each is used for several labels
NEARBY = 0.15  # how far from it they lie, at first; this halves with each phase
CHUNK = 4096
BATCH = 256
RATE = 1e-2
MARKS_PER_STEP = 12  # more steps than that allows would overfit them


def train_tail(
    view: View, basis: Tensor, prefix: Prefix, labels: int, for_marks: int, steps: int, draws: Draws
) -> Network:
    """Train the layers above `prefix` on up to `labels` queries, at least one, in `steps` steps.

    Then spend about `for_marks` queries on boundary points, and up to twice the steps on those.
    """
    frame, per_phase = view.frame, -(-labels // PHASES)
    features: list[Tensor] = []
    answers: list[Tensor] = []

    def ask(points: Tensor) -> None:
        answers.append(view(points))
        features.append(prefix.features(frame.clip(points) @ basis).float())

    for start in range(0, per_phase, CHUNK):
        count = min(CHUNK, per_phase - start)
        fresh = [frame.reference(count // 2, draws), frame.sample(count - count // 2, SCALES, draws)]
        try:
            ask(torch.cat(fresh))
        except BudgetSpent:
            if not answers:
                raise
            break
    x, seen = torch.cat(features), torch.cat(answers).unique()
    if len(seen) == 1:
        return Network.constant(int(seen), basis)
    mean, spread = x.mean(0), x.std(0, correction=0).clamp_min(1e-3)
    classes = int(seen.max()) + 1
    layers = [
        _initial(WIDTH, x.shape[1], draws),
        _initial(WIDTH, WIDTH, draws),
        _initial(classes, WIDTH, draws),
    ]
    for phase in range(PHASES):
        x, y = (torch.cat(features) - mean) / spread, torch.cat(answers)
        _adam(layers, x[y < classes], y[y < classes], prefix.slope, steps // PHASES, RATE / 2**phase, draws)
        network = _assembled(prefix, layers, mean, spread)
        if phase < PHASES - 1:
            neighbours = -(-per_phase // MOST_POINTS)
            near = Copy(network, frame, basis).boundary(per_phase // neighbours, SCALES, draws)
            with suppress(BudgetSpent):
                for _ in range(neighbours):
                    shift = draws.normal(len(near), 1) * near.across + draws.normal(*near.point.shape)
                    ask(near.point + NEARBY / 2**phase * shift)
    found = [
        Examples((prefix.features(marks.point).float() - mean) / spread, marks.classes)
        for marks in buy_marks(view, Copy(network, frame, basis), for_marks, draws)
    ]
    if count := sum(map(len, found)):
        labelled = Examples(x, y[:, None])[y < classes]
        steps = min(2 * steps, count // MARKS_PER_STEP)
        polish(layers, partial(_logits, layers, prefix.slope), Examples.join(found), labelled, steps, draws)
    return _assembled(prefix, layers, mean, spread)


def _assembled(prefix: Prefix, layers: list[Tensor], mean: Tensor, spread: Tensor) -> Network:
    """The prefix and the tail as one network, with the standardisation between them folded in."""
    first, *rest = (layer.detach().double() for layer in layers)
    weight = first[:, :-1] / spread
    first = torch.cat([weight, first[:, -1:] - weight @ mean.double()[:, None] / BIAS], 1)
    persistent = (*(layer.persistent for layer in prefix.layers), *(0 for _ in rest))
    return Network((*(layer.rows for layer in prefix.layers), first, *rest), persistent, prefix.slope)


def _initial(width: int, fan_in: int, draws: Draws) -> Tensor:
    return (draws.normal(width, fan_in + 1) / (fan_in + BIAS**2) ** 0.5).float().requires_grad_()


def _logits(layers: list[Tensor], slope: float, x: Tensor) -> Tensor:
    for layer in layers[:-1]:
        x = torch.nn.functional.leaky_relu(affine(x, layer), slope)
    return affine(x, layers[-1])


def _adam(
    layers: list[Tensor], x: Tensor, y: Tensor, slope: float, steps: int, rate: float, draws: Draws
) -> None:
    optimiser = Adam(layers)
    with one_thread(), torch.enable_grad():
        for step in range(steps):
            rows = draws.integers(len(x), BATCH)
            loss = torch.nn.functional.cross_entropy(_logits(layers, slope, x[rows]), y[rows])
            optimiser.step(loss, rate * min(1, 2 * (1 - step / steps)))
