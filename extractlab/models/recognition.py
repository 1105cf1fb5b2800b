"""Recognises the ResNets that are commonly trained on CIFAR from the keys of their state dicts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from extractlab.models.resnets import CifarResNet

_BLOCK = re.compile(r"layer(\d)\.(\d+)\.conv1\.weight")


@dataclass(frozen=True)
class Recognised:
    network: CifarResNet  # untrained
    tensors: Mapping[str, Tensor]  # under the network's keys
    depth: int
    channels: int


def cifar_resnet(state: Mapping[str, Tensor]) -> Recognised | None:
    """A 3×3 stem, then stages of two-convolution blocks, each stage twice as wide as the one before."""
    # A wrapper, such as Lightning's, gives every key a prefix.
    prefix = min((key for key in state if key.endswith("conv1.weight")), key=len, default="")
    state = {key.removeprefix(prefix.removesuffix("conv1.weight")): tensor for key, tensor in state.items()}
    tensors = {
        re.sub(r"^fc\.", "linear.", key).replace(".downsample.", ".shortcut."): state[key] for key in state
    }
    stem, head = tensors.get("conv1.weight"), tensors.get("linear.weight")
    stages = [int(match[1]) for key in tensors if (match := _BLOCK.fullmatch(key))]
    if stem is None or head is None or not stages or stem.shape[2:] != (3, 3) or head.ndim != 2:
        return None
    # Four stages under torchvision's keys are its ResNet with a new stem, which may pool or may not.
    if any(".conv3." in key for key in tensors) or (max(stages) > 3 and "fc.weight" in state):
        return None
    blocks = [stages.count(stage) for stage in range(1, max(stages) + 1)]
    if len(blocks) < 3 or not all(blocks):
        return None
    depth, projects = 2 * len(stages) + 2, any(".shortcut." in key for key in tensors)
    network = CifarResNet(depth, len(head), stem.shape[1], width=len(stem), blocks=blocks, projects=projects)
    return Recognised(network, tensors, depth, stem.shape[1])
