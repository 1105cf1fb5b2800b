"""A whole copy in the subspace's coordinates: its derivatives, its boundary, and its export to PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from extractlab.attacks.cryptanalysis.arrays import BATCH_NUMBERS, TINY, Draws, batches, dot, unit
from extractlab.attacks.cryptanalysis.boundary.bisection import BoundaryPoints, random_points
from extractlab.attacks.cryptanalysis.frame import Frame, magnitude
from extractlab.attacks.cryptanalysis.prefix import BIAS, with_bias
from extractlab.models.architectures.mlp import rectifier

# A persistent unit is exported as a neuron whose bias is this many times its usual size. More would keep
# it on further out, but each factor of ten costs a digit of the copy's precision.
ALWAYS_ON = 1e3
NEVER = -1e6  # the output bias of a class that no query has returned
# Bisection to here nearly always ends in the right linear region, where one Newton step is exact.
ROUGH = 1e-4
CHUNK = 2048  # boundary points at a time, which bounds the memory on large inputs


@dataclass(frozen=True)
class LogitGap:
    """The gap g = f_b − f_a at n points, linearised."""

    gap: Tensor  # (n,)
    gradient: Tensor  # (n, r)
    gains: list[Tensor]  # per hidden layer, (n, width)
    pulls: list[Tensor]  # per layer: ∂g by its pre-activations
    output_pulls: list[Tensor]  # per hidden layer: ∂g by its outputs

    def distance(self) -> Tensor:
        """The signed distance from each point to the boundary: (n,)."""
        return self.gap / self.gradient.norm(dim=1).clamp_min(TINY)


@dataclass(frozen=True)
class SubspaceNetwork:
    """A fully connected network on the subspace's r coordinates. A layer's last column is its bias / BIAS."""

    layers: tuple[Tensor, ...]  # (width, fan-in + 1) each, the output layer last
    persistent: tuple[int, ...]  # per hidden layer: how many of its last units have no activation
    slope: float

    @classmethod
    def constant(cls, label: int, basis: Tensor) -> "SubspaceNetwork":
        head = basis.new_zeros(label + 1, basis.shape[1] + 1)
        head[label, -1] = 1
        return cls((head,), (), 0.0)

    @classmethod
    def imported(cls, model: nn.Sequential, frame: Frame, basis: Tensor) -> "SubspaceNetwork":
        """A ReLU network of the victim's inputs, without what it reads outside the subspace."""
        (weight, bias), *rest = (
            (each.weight.to(basis), each.bias.to(basis)) for each in model if isinstance(each, nn.Linear)
        )
        layers = [(weight * frame.scale @ basis, bias + weight @ frame.centre), *rest]
        return cls(
            tuple(torch.column_stack([weight, bias / BIAS]) for weight, bias in layers), (0,) * len(rest), 0.0
        )

    def free_rows(self) -> list[int]:
        """How many leading rows of each layer are worth fitting. Those that pass all inputs on are not."""
        passed = [
            n * (n == layer.shape[1] - 1) for layer, n in zip(self.layers, (*self.persistent, 0), strict=True)
        ]
        return [len(layer) - count for layer, count in zip(self.layers, passed, strict=True)]

    @property
    def passes_inputs_on(self) -> bool:
        return self.free_rows() != [len(layer) for layer in self.layers]

    def parameters(self) -> int:
        return sum(rows * layer.shape[1] for rows, layer in zip(self.free_rows(), self.layers, strict=True))

    def activations(self, points: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The input of every layer, and the gains of every hidden one."""
        inputs, gains = [points], []
        for layer, persistent in zip(self.layers[:-1], self.persistent, strict=True):
            values = affine(inputs[-1], layer)
            gain = (values > 0).to(values.dtype).clamp_min_(self.slope)
            gain[:, len(layer) - persistent :] = 1
            inputs.append(values * gain)
            gains.append(gain)
        return inputs, gains

    def logits(self, points: Tensor) -> Tensor:
        for layer, persistent in zip(self.layers[:-1], self.persistent, strict=True):
            points = affine(points, layer)
            nn.functional.leaky_relu_(points[:, : len(layer) - persistent], self.slope)
        return affine(points, self.layers[-1])

    def trace(self, points: Tensor, classes: Tensor) -> LogitGap:
        """Linearise the gap between each point's two `classes`. `points` are (n, r), and `classes` (n, 2)."""
        inputs, gains = self.activations(points)
        head = self.layers[-1]
        pull = points.new_zeros(len(points), len(head)).scatter_(
            1, classes, points.new_tensor([-1, 1]).expand(len(points), 2)
        )
        pulls = [pull]
        output_pulls: list[Tensor] = []
        for layer, gain in zip(self.layers[:0:-1], gains[::-1], strict=True):
            output_pulls.insert(0, pulls[0] @ layer[:, :-1])
            pulls.insert(0, output_pulls[0] * gain)
        gap = (with_bias(inputs[-1]) * (pull @ head)).sum(1)
        return LogitGap(gap, pulls[0] @ self.layers[0][:, :-1], gains, pulls, output_pulls)

    def with_classes(self, count: int) -> "SubspaceNetwork":
        """The same network with at least `count` outputs. The new ones never win."""
        head = self.layers[-1]
        extra = head.new_zeros(max(0, count - len(head)), head.shape[1])
        extra[:, -1] = NEVER
        return replace(self, layers=(*self.layers[:-1], torch.cat([head, extra])))

    def export(self, frame: Frame, basis: Tensor, samples: Tensor) -> nn.Sequential:
        """Build the same function of the victim's inputs. `samples` (n, r) size the persistent units."""
        outputs = self.activations(samples)[0][1:]
        weights = [layer[:, :-1] for layer in self.layers]
        biases = [BIAS * layer[:, -1] for layer in self.layers]
        weights[0] = weights[0] @ basis.T / frame.scale
        biases[0] = biases[0] - weights[0] @ frame.centre
        for depth, persistent in enumerate(self.persistent):
            lift = ALWAYS_ON * outputs[depth].square().mean(0).sqrt()
            lift[: len(lift) - persistent] = 0
            biases[depth] = biases[depth] + lift
            biases[depth + 1] = biases[depth + 1] - weights[depth + 1] @ lift
        modules: list[nn.Module] = []
        for weight, bias in zip(weights, biases, strict=True):
            linear = nn.Linear(weight.shape[1], len(weight), device="meta")
            own = {"weight": weight.cpu().clone(memory_format=torch.contiguous_format), "bias": bias.cpu()}
            linear.load_state_dict(own, assign=True)
            modules += [linear, rectifier(self.slope)]
        return nn.Sequential(*modules[:-1]).requires_grad_(False).eval()


def affine(inputs: Tensor, layer: Tensor) -> Tensor:
    return torch.addmm(layer[:, -1], inputs, layer[:, :-1].T, beta=BIAS)


@dataclass(frozen=True)
class CandidateCopy:
    """A network together with the frame and the subspace that let it label the attack's (n, d) points."""

    network: SubspaceNetwork
    frame: Frame
    basis: Tensor  # (d, r)

    def __call__(self, points: Tensor) -> Tensor:
        return self.network.logits(points @ self.basis).argmax(1)

    def boundary(self, count: int, scales: Sequence[float], draws: Draws) -> BoundaryPoints:
        """Find up to `count` random points of the copy's own boundary, with normals, without a query."""
        parts: list[BoundaryPoints] = []
        for part in batches(max(count, 1), 1, min(CHUNK, BATCH_NUMBERS // self.frame.dim)):
            wanted = part.stop - part.start
            parts.append(self._boundary(wanted, scales, draws))
            if 2 * len(parts[-1]) < wanted:  # the copy is all but constant, and more draws would not help
                break
        return BoundaryPoints.join(parts)[:count]

    def export(self) -> nn.Sequential:
        """The copy as a PyTorch model of the victim's own inputs."""
        count = 256 if any(self.network.persistent) else 1
        samples = self.frame.sample(count, (1.0, 3.0), Draws(0, device=self.basis.device))
        return self.network.export(self.frame, self.basis, samples @ self.basis)

    def _boundary(self, count: int, scales: Sequence[float], draws: Draws) -> BoundaryPoints:
        rough = random_points(self, self.frame, count, scales, ROUGH, draws)
        trace = self.network.trace(rough.point @ self.basis, rough.classes)
        normal = unit(trace.gradient) @ self.basis.T
        # Along the chord, which stays inside the box.
        points = rough.point - (trace.distance() / dot(normal, rough.across))[:, None] * rough.across
        size = magnitude(points)
        step = 1e-10 * size[:, None] * normal
        sides = torch.stack([self(points - step), self(points + step)], 1)
        return BoundaryPoints(points, normal, rough.classes)[(sides == rough.classes).all(1)]
