"""The inputs that a fit asks about, in units in which each feature has a spread of about 1."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

from extractlab.attacks.interface import Knowledge
from extractlab.rows.numbers import moments
from extractlab.rows.pictures import Image

# Of the data's. Further out, neurons that rarely switch on the data are seen on both sides.
LEAST_SPREAD, MOST_SPREAD = 1.0, 3.0
ROW_SHARE, ROW_NOISE = 1 / 3, 0.4  # of the draws, which are the attacker's rows plus that many spreads
# Random noise is far from any picture, and says little about real ones. So more draws are the attacker's own
# pictures, which would soon be used up if each were not warped, and blended with another.
PICTURE_SHARE, MOST_BLEND = 0.75, 0.5
# The spreads of a warp's linear part, of its shift, and of its further shifts at so many knots along a side.
# The shifts are in half sides.
WARP, SHIFT, BEND, KNOTS = 0.08, 0.05, 0.08, 4
MOST_ROW_VALUES = 2**24


@dataclass(frozen=True)
class InputSpace:
    """Maps a float32 point x to the victim's input, centre + scale * x. It stays on the CPU."""

    centre: Tensor  # (d,)
    scale: Tensor  # (d,)
    spread: float  # of the data, or of uniform inputs in the box, in units of `scale`
    box: tuple[Tensor, Tensor] | None = None  # in the victim's units
    rows: Tensor | None = None  # (n, d): the attacker's own, as points
    image: Image | None = None

    @classmethod
    def around(
        cls, dim: int, examples: Tensor | None, box: tuple[Tensor, Tensor] | None, image: Image | None = None
    ) -> "InputSpace":
        """Centred on the box, else on the example rows, else on N(0, 1)."""
        ones, spread = torch.ones(dim, dtype=torch.float64), 2 / (LEAST_SPREAD + MOST_SPREAD)
        centre, scale = (0 * ones, ones) if examples is None else moments(examples)
        scale = scale / spread
        if box is not None:
            low, high = box
            centre, scale, spread = (
                (low + high) / 2,
                torch.where(high > low, (high - low) / 12**0.5, 1.0),
                1.0,
            )
        rows = None
        if examples is not None and len(examples) > 2:  # two are only a mean and a spread
            rows = ((examples[: max(3, MOST_ROW_VALUES // dim)] - centre) / scale).float()
        return cls(centre, scale, spread, box, rows, image)

    @classmethod
    def of(cls, knowledge: Knowledge) -> "InputSpace":
        return cls.around(knowledge.input_dim, knowledge.examples, knowledge.box, knowledge.student.image)

    def stretched(self, factor: float) -> "InputSpace":
        """The space whose random draws lie so many times as far out, unless a box holds them."""
        if self.box is not None:
            return self
        return replace(
            self, scale=factor * self.scale, rows=None if self.rows is None else self.rows / factor
        )

    @property
    def dim(self) -> int:
        return len(self.centre)

    def draw(self, count: int, source: torch.Generator, reach: float = 1.0) -> Tensor:
        """Points to ask about, (count, d), that lie `reach` times as far out as usual."""
        noise = self.spread * torch.randn(count, self.dim, generator=source)
        x = noise * torch.empty(count, 1).uniform_(LEAST_SPREAD, MOST_SPREAD, generator=source)
        if self.rows is not None and self.image is not None:
            first, second = (self._warped_pictures(self.rows, self.image, count, source) for _ in range(2))
            blend, strength = torch.rand(2, count, 1, generator=source)
            near = first.lerp(second, MOST_BLEND * blend) + ROW_NOISE * strength * noise
            x = torch.where(torch.rand(count, 1, generator=source) < PICTURE_SHARE, near, x)
        elif self.rows is not None:
            near = self.rows[torch.randint(len(self.rows), (count,), generator=source)] + ROW_NOISE * noise
            x = torch.where(torch.rand(count, 1, generator=source) < ROW_SHARE, near, x)
        return self.clip(reach * x)

    def even_noise(self, count: int, source: torch.Generator, reach: float = 1.0) -> Tensor:
        """Random pictures, (count, d), in which every pixel varies as much as any of its channel does."""
        assert self.image is not None
        scales = self.image.unflatten(self.scale[None])
        gains = self.image.flatten(scales.amax(dim=(2, 3), keepdim=True) / scales).float()
        return self.clip(reach * gains * replace(self, rows=None, box=None).draw(count, source))

    def _warped_pictures(self, rows: Tensor, image: Image, count: int, source: torch.Generator) -> Tensor:
        if not count:
            return rows[:0]
        centre, scale = self.centre.float(), self.scale.float()
        picked = rows[torch.randint(len(rows), (count,), generator=source)]
        pictures, spreads = image.unflatten(centre + scale * picked), torch.tensor([WARP, WARP, SHIFT])
        maps = torch.eye(2, 3) + spreads * torch.randn(count, 2, 3, generator=source)
        bends = BEND * torch.randn(count, 2, KNOTS, KNOTS, generator=source)
        places = affine_grid(maps, list(pictures.shape), align_corners=False)
        places += interpolate(bends, pictures.shape[2:], mode="bilinear", align_corners=True).movedim(1, -1)
        warped = grid_sample(pictures, places, padding_mode="border", align_corners=False)
        return (image.flatten(warped) - centre) / scale

    def reference(self, count: int, source: torch.Generator) -> Tensor:
        """The random points on which agreement is measured: uniform in the box, or else Gaussian."""
        if self.box is None:
            return self.spread * torch.randn(count, self.dim, generator=source)
        return self.clip(torch.empty(count, self.dim).uniform_(-(3**0.5), 3**0.5, generator=source))

    def clip(self, x: Tensor) -> Tensor:
        """The nearest points within the box."""
        if self.box is None:
            return x
        # Rounded inwards, so that a point's input is the very one that the victim gets.
        low, high = (((side - self.centre) / self.scale).to(x) for side in self.box)
        return x.clamp(low.nextafter(0 * low), high.nextafter(0 * high))

    def inputs(self, x: Tensor) -> Tensor:
        """The victim's inputs, in float64."""
        rows = self.centre + self.scale * x.cpu()
        return rows if self.box is None else rows.clamp(*self.box)
