"""Rebuilds a fully connected network from its state dict."""

import copy
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.core import Core
from extractlab.models.linear import Layer, read_layers
from extractlab.models.mlp import is_plain, layer_widths, rectifier
from extractlab.models.norms import fold_norms, split_norms

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky-relu": nn.LeakyReLU,
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "softplus": nn.Softplus,
    "mish": nn.Mish,
    "relu6": nn.ReLU6,
    "hardswish": nn.Hardswish,
    "identity": nn.Identity,
}
_NEVER_NEGATIVE = (nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Softplus)


def activation_named(text: str) -> nn.Module:
    """`text` is one of ACTIVATIONS or leaky-relu:SLOPE, in any letter case, with a hyphen or without."""
    name, colon, slope = text.strip().lower().replace("_", "").partition(":")
    kind = {key.replace("-", ""): value for key, value in ACTIVATIONS.items()}.get(name.replace("-", ""))
    if kind is not None and not colon:
        return kind()
    try:
        if kind is nn.LeakyReLU and math.isfinite(float(slope)):
            return nn.LeakyReLU(float(slope))
    except ValueError:
        pass
    raise InputError(
        f"There is no activation {text!r}. Use one of {', '.join(ACTIVATIONS)}, or a slope: leaky-relu:0.1."
    )


def precision_of(tensors: Mapping[str, Tensor]) -> torch.dtype:
    """Float64 weights stay float64. All others run as float32."""
    weights = [tensor for tensor in tensors.values() if tensor.ndim > 1]
    return torch.float64 if any(weight.dtype == torch.float64 for weight in weights) else torch.float32


def as_chain(layers: Sequence[Layer], activation: nn.Module, dtype: torch.dtype) -> nn.Sequential:
    """`activation` runs between the layers. A single logit z becomes the two logits (0, z)."""
    modules: list[nn.Module] = []
    for index, layer in enumerate(layers, 1):
        weight, bias = layer.weight, layer.bias
        if index == len(layers) and len(bias) == 1:
            weight, bias = (torch.cat([torch.zeros_like(part), part]) for part in (weight, bias))
        linear = nn.Linear(weight.shape[1], len(bias), device="meta")
        linear.weight, linear.bias = (
            nn.Parameter(part.to("cpu", dtype, copy=True).contiguous()) for part in (weight, bias)
        )
        modules += [linear, copy.copy(activation)]
    return nn.Sequential(*modules[:-1]).requires_grad_(False).eval()


def read_mlp(
    tensors: Mapping[str, Tensor], ordered: bool, activation: nn.Module, path: Path
) -> tuple[nn.Sequential, list[str]]:
    """The network, and what was assumed of it. `ordered`: `tensors` is in the order of definition."""
    norms, rest = split_norms(tensors)
    layers, notes = read_layers(rest, ordered, path), list[str]()
    if norms:
        layers, notes = fold_norms(layers, norms, isinstance(activation, _NEVER_NEGATIVE), path)
    if len(layers[-1].bias) == 1:
        notes.append("Its one output is read as the logit of the second of two classes.")
    return as_chain(layers, activation, precision_of(tensors)), notes


def chain_core(network: nn.Sequential, notes: tuple[str, ...] = ()) -> Core:
    """Of Linear layers with an activation between them, in eval mode."""
    return Core(
        network,
        "an MLP",
        next(network.parameters()).dtype,
        takes=layer_widths(network)[:1],
        outputs="logits",
        chain=network if is_plain(network) else None,
        notes=notes,
    )


def chain_like(tensors: Mapping[str, Tensor], slope: float) -> nn.Sequential | None:
    """The plain MLP that a module with these weights may be. Only its answers can show that it is."""
    if not all(isinstance(tensor, Tensor) and tensor.ndim <= 2 for tensor in tensors.values()):
        return None
    try:
        return read_mlp(tensors, True, rectifier(slope), Path())[0]
    except InputError:
        return None
