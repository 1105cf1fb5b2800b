"""Describes a network as a tree of named layers, and builds it again. Only listed names can be built."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from extractlab.models.image import Image, Pixels
from extractlab.models.layers import ACTIVATIONS
from extractlab.models.mlp import Standardise
from extractlab.models.records import LARGEST_SIZE, Record, Unstorable
from extractlab.models.resnets import CifarResNet, adapted_resnet

# Each of these keeps its constructor's arguments as attributes of the same names.
_STANDARD: dict[str, type[nn.Module]] = {
    kind.__name__: kind
    for kind in (
        *ACTIVATIONS.values(),
        *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.PReLU, nn.Flatten, nn.Unflatten, nn.Softmax, nn.LogSoftmax),
        *(nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm, nn.Dropout, nn.Dropout2d),
        *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d),
    )
}
_ADAPTED = {"BasicBlock": "resnet18", "Bottleneck": "resnet50"}
_MOST_BLOCKS = 2000  # the deepest ResNet that a Blueprint names has fewer in a stage

_Whole = Annotated[int, Field(ge=-LARGEST_SIZE, le=LARGEST_SIZE)]
_Argument = bool | _Whole | float | str | tuple[_Whole | None, ...] | None


class Layers(Record):
    name: str
    arguments: dict[str, _Argument] = Field(default_factory=dict)
    layers: tuple[tuple[str, "Layers"], ...] = ()  # of a Sequential, each under its key in the state dict


def describe_layers(module: Any) -> Layers:
    """Raises Unstorable where a subclass or a hook may have changed what a layer does."""
    kind, arguments = type(module), dict[str, Any]()
    if any(part._forward_hooks or part._forward_pre_hooks for part in module.modules()):
        raise Unstorable("it has hooks")
    if kind is nn.Sequential:
        parts = tuple((key, describe_layers(part)) for key, part in module._modules.items())
        return Layers(name="Sequential", layers=parts)
    if kind is Standardise:
        arguments = {"features": len(module.centre), "double": module.output_dtype == torch.float64}
    elif kind is Pixels:
        arguments = asdict(module.image)
    elif kind is CifarResNet:
        arguments = {
            "classes": module.linear.out_features,
            "channels": module.conv1.in_channels,
            "width": module.conv1.out_channels,
            "blocks": tuple(len(module.get_submodule(stage)) for stage in module.stages),
            "projects": any(".shortcut." in key for key in module.state_dict()),
        }
    elif kind.__module__ == "torchvision.models.resnet" and isinstance(module.maxpool, nn.Identity):
        arguments = {"classes": module.fc.out_features, "channels": module.conv1.in_channels}
        return Layers(name=_ADAPTED[type(module.layer1[0]).__name__], arguments=arguments)
    elif kind in _STANDARD.values():
        names = [name for name in inspect.signature(kind).parameters if hasattr(module, name)]
        arguments = {name: getattr(module, name) for name in names}
        if "bias" in arguments:
            arguments["bias"] = module.bias is not None
    else:
        raise Unstorable(f"{kind.__name__} is Python code")
    return Layers(name=kind.__name__, arguments=arguments)


def build_layers(layers: Layers, tensors: Mapping[str, Tensor]) -> nn.Module:
    """In eval mode, with `tensors` as its weights, in their own precision."""
    network = _empty(layers)
    network.load_state_dict(tensors, assign=True)
    return network.eval().requires_grad_(False)


def _empty(layers: Layers) -> nn.Module:
    """Its weights take no memory until the stored ones are found to fit."""
    name, arguments = layers.name, dict[str, Any](layers.arguments)
    if name == "Sequential":
        return nn.Sequential(OrderedDict((key, _empty(part)) for key, part in layers.layers))
    if name == "Standardise":
        dtype = torch.float64 if arguments["double"] else torch.float32
        return Standardise(torch.zeros(1, arguments["features"]), dtype)
    if name == "Pixels":
        image = Image(**arguments)
        return Pixels(image, torch.zeros(image.channels), torch.ones(image.channels))
    with torch.device("meta"):
        if name == "CifarResNet" and sum(map(abs, arguments["blocks"])) <= 3 * _MOST_BLOCKS:
            return CifarResNet(0, **arguments)
        if name in _ADAPTED.values():
            return adapted_resnet(name, arguments["classes"], arguments["channels"])
        if name in _STANDARD and "device" not in arguments:
            return _STANDARD[name](**arguments)
    raise ValueError(f"there is no such layer as this {name}")
