"""The student that is fitted: a network on standardised inputs, with one matrix a layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.fitting.student.convolutions import Convolutions
from extractlab.models.architectures.stages import Shape

FIRST_SLOPE = 0.1  # of a Leaky ReLU, from which it is learnt
FIRST_LENGTH = 0.3  # of a new unit's weights. Small ones leave fewer spare units


class Activation(StrEnum):
    """The activations that are tried."""

    RELU = "relu"
    LEAKY_RELU = "leaky-relu"
    TANH = "tanh"
    GELU = "gelu"
    SILU = "silu"

    @property
    def smooth(self) -> bool:
        """If so, the length of a unit's weights sets how sharply it bends."""
        return self not in (Activation.RELU, Activation.LEAKY_RELU)


_KINDS: dict[Activation, tuple[Callable[[Tensor], Tensor], type[nn.Module]]] = {
    Activation.RELU: (torch.relu, nn.ReLU),
    Activation.TANH: (torch.tanh, nn.Tanh),
    Activation.GELU: (functional.gelu, nn.GELU),
    Activation.SILU: (functional.silu, nn.SiLU),
}


@dataclass(frozen=True)
class Network:
    """From points to logits, (n, d) -> (n, K)."""

    layers: tuple[Tensor, ...]  # the dense ones, each (inputs + 1, outputs), with the bias as the last row
    activation: Activation
    leak: Tensor | None = None  # (1, 1): the slope of a Leaky ReLU below zero
    convolutions: Convolutions | None = None  # before the dense layers

    @classmethod
    def random(
        cls, space: InputSpace, shape: Shape, classes: int, activation: Activation, source: torch.Generator
    ) -> "Network":
        convolutions = Convolutions.random(space, shape.stages, source) if shape.stages else None
        features = convolutions(torch.zeros(1, space.dim), torch.relu).shape[1] if convolutions else space.dim
        layers = tuple(new_units(n, m, source) for n, m in pairwise((features, *shape.widths, classes)))
        leak = torch.full((1, 1), FIRST_SLOPE) if activation is Activation.LEAKY_RELU else None
        return cls(layers, activation, leak, convolutions)

    @classmethod
    def constant(cls, dim: int) -> "Network":
        return cls((torch.zeros(dim + 1, 1),), Activation.RELU)

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the dense hidden layers."""
        return tuple(layer.shape[1] for layer in self.layers[:-1])

    @property
    def shape(self) -> Shape:
        return Shape(self.convolutions.stages if self.convolutions else (), self.widths)

    @property
    def classes(self) -> int:
        return self.layers[-1].shape[1]

    @property
    def slope(self) -> float:
        return 0.0 if self.leak is None else float(self.leak)

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        """All that is learnt: the dense layers, any leak, and then any convolutions."""
        leak = () if self.leak is None else (self.leak,)
        return (*self.layers, *leak, *(self.convolutions.matrices if self.convolutions else ()))

    @property
    def chain(self) -> tuple[Tensor, ...]:
        """The matrices of all the layers, from the input on."""
        return (*(self.convolutions.kernels if self.convolutions else ()), *self.layers)

    @property
    def parameters(self) -> int:
        return sum(each.numel() for each in self.matrices)

    def __call__(self, x: Tensor) -> Tensor:
        return self.trace(x)[1][-1]

    def activate(self, z: Tensor) -> Tensor:
        return _KINDS[self.activation][0](z) if self.leak is None else functional.prelu(z, self.leak[0])

    def trace(self, x: Tensor, gains: Sequence[Tensor] = ()) -> tuple[list[Tensor], list[Tensor]]:
        """Each dense layer's inputs, and its pre-activations. The last of those are the logits.

        With `gains`, (1, w) for each hidden layer, it is the network that `with_gains` would return.
        """
        x = x.to(self.layers[0])
        inputs, values = [self.convolutions(x, self.activate) if self.convolutions else x], list[Tensor]()
        for layer in self.layers:
            if values and gains:
                gain = gains[len(values) - 1]
                inputs.append(self.activate(values[-1] * gain) / gain)
            elif values:
                inputs.append(self.activate(values[-1]))
            weight, bias = layer.split([len(layer) - 1, 1])
            values.append(torch.addmm(bias, inputs[-1], weight))
        return inputs, values

    def with_layers(self, layers: Sequence[Tensor]) -> "Network":
        return replace(self, layers=tuple(layers))

    def with_matrices(self, matrices: Sequence[Tensor]) -> "Network":
        layers, rest = tuple(matrices[: len(self.layers)]), list(matrices[len(self.layers) :])
        leak = None if self.leak is None else rest.pop(0)
        return Network(
            layers, self.activation, leak, self.convolutions and self.convolutions.with_matrices(rest)
        )

    def with_gains(self, gains: Sequence[Tensor]) -> "Network":
        """Each hidden unit's weights in times its gain, and out divided by it. A ReLU stays the same."""
        layers = list(self.layers)
        for depth, gain in enumerate(gains):
            layers[depth] = layers[depth] * gain
            layers[depth + 1] = layers[depth + 1] / functional.pad(gain, (0, 1), value=1.0).T
        return self.with_layers(layers)

    def scaled(self, factor: float) -> "Network":
        """The network with its logits times `factor`."""
        return self.with_layers([*self.layers[:-1], self.layers[-1] * factor])

    def to(self, where: torch.device | torch.dtype | str) -> "Network":
        return self.with_matrices([each.detach().to(where) for each in self.matrices])

    def exported(self, space: InputSpace) -> nn.Sequential:
        """The same function of raw rows, in float64 and on the CPU."""
        network, modules = self.to("cpu").to(torch.float64), list[nn.Module]()
        layers = [layer.clone() for layer in network.layers]
        if network.convolutions:
            modules = network.convolutions.exported(space, self._module)
        else:
            layers[0][:-1] /= space.scale[:, None]
            layers[0][-1] -= space.centre @ layers[0][:-1]
        for layer in layers:
            linear = nn.Linear(len(layer) - 1, layer.shape[1], device="meta")
            linear.load_state_dict(
                {"weight": layer[:-1].T.contiguous(), "bias": layer[-1].clone()}, assign=True
            )
            modules += [linear, self._module()]
        return nn.Sequential(*modules[:-1]).requires_grad_(False).eval()

    def _module(self) -> nn.Module:
        return _KINDS[self.activation][1]() if self.leak is None else nn.LeakyReLU(self.slope)


def new_units(inputs: int, count: int, source: torch.Generator) -> Tensor:
    """Their weights and biases, (inputs + 1, count)."""
    return FIRST_LENGTH * torch.randn(inputs + 1, count, generator=source) / inputs**0.5
