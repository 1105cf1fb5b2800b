"""The convolutional layers of a student for pictures, each kept as one matrix."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from extractlab.attacks.fitting.space import InputSpace
from extractlab.models.architectures.stages import ConvStage, Pooled
from extractlab.rows.pictures import Image, Pixels

Step = TypeVar("Step", bound=Callable[[Tensor], Tensor])


@dataclass(frozen=True)
class Convolutions:
    """From points to the features that the dense layers read, (n, d) -> (n, f)."""

    image: Image
    stages: tuple[ConvStage, ...]
    # A kernel needs all the pixels of a channel in one unit. Pixel i is gain[i] * x[i] + offset[i] in that.
    gain: Tensor
    offset: Tensor
    shift: Tensor  # (1, C), added to each channel. It is learnt, since the victim pads with a zero of its own
    kernels: tuple[Tensor, ...]  # each (channels in × height × width + 1, channels out), with the bias last

    @classmethod
    def random(
        cls, space: InputSpace, stages: Sequence[ConvStage], source: torch.Generator
    ) -> "Convolutions":
        image, kernels = space.image, []
        assert image is not None
        centre, scale = (
            image.flatten(each.expand(1, -1, image.height, image.width))[0] for each in _units(space, image)
        )
        for before, stage in zip((image.channels, *(each.channels for each in stages)), stages, strict=False):
            inputs = before * stage.kernel[0] * stage.kernel[1]
            kernels.append(torch.randn(inputs + 1, stage.channels, generator=source) / inputs**0.5)
        gain, offset = (space.scale / scale).float(), ((space.centre - centre) / scale).float()
        return cls(image, tuple(stages), gain, offset, torch.zeros(1, image.channels), tuple(kernels))

    def __call__(self, x: Tensor, activate: Callable[[Tensor], Tensor]) -> Tensor:
        return self.trace(x, activate)[0][-1].flatten(1)

    def trace(self, x: Tensor, activate: Callable[[Tensor], Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """What each convolution and then the dense layers read, and what each makes. All are (n, C, H, W)."""
        maps = self.image.unflatten(torch.addcmul(self.offset, x, self.gain))
        inputs, values = [maps], list[Tensor]()
        for stage, kernel in zip(self.stages, self.kernels, strict=True):
            weight = _weight(stage, kernel).clone(memory_format=torch.channels_last)
            convolve = partial(functional.conv2d, weight=weight, stride=stage.stride, padding=stage.padding)
            if values:
                maps = convolve(maps, bias=kernel[-1])
            else:  # the shift is convolved once for all rows, so that no gradient goes back to their pixels
                shift = self.shift[:, :, None, None].expand(1, *maps.shape[1:])
                maps = convolve(maps).add_(convolve(shift, bias=kernel[-1]))
            values.append(maps)
            for step in _after(stage, activate):
                maps = step(maps)
            inputs.append(maps)
        return inputs, values

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return (self.shift, *self.kernels)

    def with_matrices(self, matrices: Sequence[Tensor]) -> "Convolutions":
        shift, *kernels = matrices
        return replace(
            self, gain=self.gain.to(shift), offset=self.offset.to(shift), shift=shift, kernels=tuple(kernels)
        )

    def exported(self, space: InputSpace, activation: Callable[[], nn.Module]) -> list[nn.Module]:
        """The same layers for raw rows. The matrices must be float64, and on the CPU."""
        centre, scale = (each.flatten() for each in _units(space, self.image))
        modules: list[nn.Module] = [Pixels(self.image, centre - self.shift[0] * scale, scale, torch.float64)]
        for stage, kernel in zip(self.stages, self.kernels, strict=True):
            weight = _weight(stage, kernel).contiguous()
            layer = nn.Conv2d(
                weight.shape[1], stage.channels, stage.kernel, stage.stride, stage.padding, device="meta"
            )
            layer.load_state_dict({"weight": weight, "bias": kernel[-1].clone()}, assign=True)
            modules += [layer, *_after(stage, activation())]
        return [*modules, nn.Flatten()]


def height_above(z: Tensor, share: float) -> Tensor:
    """How far each channel of `z`, (n, C, H, W), must fall to be off at that `share` of its places: (C,)."""
    places = z.movedim(1, 0).flatten(1)
    return places.kthvalue(math.ceil(share * places.shape[1])).values.relu()


def _after(stage: ConvStage, activation: Step) -> list[Step | nn.Module]:
    """The `activation` and any pooling, in their order."""
    if stage.pooling == 1:
        return [activation]
    if stage.pooled is Pooled.MEAN:
        return [activation, nn.AvgPool2d(stage.pooling)]
    return [(nn.MaxPool2d if stage.pooled is Pooled.MAXIMUM else nn.AvgPool2d)(stage.pooling), activation]


def _weight(stage: ConvStage, kernel: Tensor) -> Tensor:
    return kernel[:-1].T.reshape(stage.channels, -1, *stage.kernel)


def _units(space: InputSpace, image: Image) -> tuple[Tensor, Tensor]:
    """Each channel's centre and scale in the victim's units, as (1, C, 1, 1)."""
    centre, scale = (
        image.unflatten(each[None]).mean(dim=(2, 3), keepdim=True) for each in (space.centre, space.scale)
    )
    return centre, scale
