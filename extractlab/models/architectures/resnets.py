"""The ADS-C paper's networks. Each maps normalised images, (n, C, H, W), to logits, (n, K)."""

import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import pad, relu

from extractlab.errors import InputError

_WEIGHTS_HINT = "Give torchvision's ResNet-50 state dict as weights, or use resnet50, which starts untrained."
_BLOCK = re.compile(r"layer(\d)\.(\d+)\.conv1\.weight")


class _Block(nn.Module):
    """Two 3×3 convolutions. Where it widens, its shortcut pads with zeros or, if it `projects`, learns."""

    def __init__(self, inputs: int, outputs: int, projects: bool) -> None:
        super().__init__()
        self.stride = outputs // inputs  # the picture halves where the channels double
        self.padding = (outputs - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, self.stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut = None
        if projects and self.padding:
            projection = nn.Conv2d(inputs, outputs, 1, self.stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(relu(self.bn1(self.conv1(x)))))
        if self.shortcut is not None:
            x = self.shortcut(x)
        elif self.padding:
            x = pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, self.padding, self.padding))
        return relu(residual + x)


class CifarResNet(nn.Module):
    """He et al.'s ResNet for small images, with `depth` = 6n + 2 layers of widths 16, 32 and 64.

    Its state dict has the keys of Yerlan Idelbayev's checkpoints, less their `module.` prefix. For other
    checkpoints, `blocks` counts the blocks in each stage, and `width` is that of the first.
    """

    def __init__(
        self,
        depth: int,
        classes: int = 10,
        channels: int = 3,
        *,
        width: int = 16,
        blocks: Sequence[int] | None = None,
        projects: bool = False,
    ) -> None:
        super().__init__()
        if blocks is None and (depth < 8 or depth % 6 != 2):
            raise InputError(f"A CIFAR ResNet has 6n + 2 layers, not {depth}. Use 8, 14, 20, 56, 110, ...")
        self.conv1 = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.stages = []
        for stage, count in enumerate(blocks or [depth // 6] * 3, 1):
            inputs, width = width, width if stage == 1 else 2 * width
            layers = [_Block(width if index else inputs, width, projects) for index in range(count)]
            self.stages.append(f"layer{stage}")
            self.add_module(self.stages[-1], nn.Sequential(*layers))
        self.linear = nn.Linear(width, classes)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        features = relu(self.bn1(self.conv1(x)))
        for stage in self.stages:
            features = self.get_submodule(stage)(features)
        return self.linear(features.mean(dim=(2, 3)))


@dataclass(frozen=True)
class RecognisedResNet:
    """A CIFAR ResNet that has the shape of some state dict."""

    network: CifarResNet  # untrained
    tensors: Mapping[str, Tensor]  # under the network's keys
    depth: int
    channels: int


def recognise_cifar_resnet(state: Mapping[str, Tensor]) -> RecognisedResNet | None:
    """The CIFAR ResNet that the keys of `state` show, if they show one.

    That is a 3×3 stem, then stages of two-convolution blocks, each stage twice as wide as the one before.
    """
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
    return RecognisedResNet(network, tensors, depth, stem.shape[1])


def adapted_resnet(
    name: str, classes: int, channels: int = 3, pretrained: bool = False, weights: Path | None = None
) -> nn.Module:
    """torchvision's `name`, adapted to 64×64: the first convolution has stride 1, and no pooling follows.

    If `pretrained`, all but the head starts from the file `weights`, or else from torchvision's download.
    """
    from torchvision import models  # slow to import, and needed for these networks alone

    network = models.get_model(name)
    if pretrained:
        if channels != 3:
            raise InputError(f"ImageNet's weights take 3 channels, not {channels}. Use {name}.")
        try:
            network.load_state_dict(_downloaded_weights(name) if weights is None else _read_weights(weights))
        except (RuntimeError, TypeError, AttributeError) as error:
            raise InputError(f"{weights} does not hold the weights of {name}. {_WEIGHTS_HINT}") from error
    elif channels != 3:
        network.conv1 = nn.Conv2d(channels, 64, 7, padding=3, bias=False)
    network.conv1.stride = (1, 1)
    network.maxpool = nn.Identity()
    network.fc = nn.Linear(network.fc.in_features, classes)
    return network


def _downloaded_weights(name: str) -> dict[str, Tensor]:
    from torchvision import models

    source = models.get_model_weights(name)["IMAGENET1K_V2"]
    try:
        return source.get_state_dict(progress=False, check_hash=True, weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"{source.url} could not be fetched: {error}. {_WEIGHTS_HINT}") from error


def _read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"There is no file of weights at {path}. {_WEIGHTS_HINT}")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the restricted unpickler raises nearly anything on arbitrary bytes
        raise InputError(f"{path} is damaged, or holds more than tensors. {_WEIGHTS_HINT}") from error
