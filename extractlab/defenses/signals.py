"""What a defense reads, and what it serves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from extractlab.errors import InputError

Extra = Literal["penalty", "surrogate", "keys"]


@dataclass(frozen=True)
class Signals:
    """All that any defense needs of n rows. Only rounding the inputs changes them, so they can be kept."""

    logits: Tensor  # (n, K) float64, the victim's
    penalty: Tensor | None = (
        None  # (n, K) float64, equation 3; without a surrogate, up to a shift of each row
    )
    surrogate: Tensor | None = None  # (n, K) float64, the proxy's probabilities
    keys: Tensor | None = None  # (n,) int64, a keyed hash of each input

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, rows: Tensor | slice) -> "Signals":
        return self._map(lambda part: part[rows])

    def to(self, device: torch.device | str) -> "Signals":
        return self._map(lambda part: part.to(device))

    def only(self, extras: frozenset[Extra]) -> "Signals":
        return Signals(self.logits, **{name: self.require(name) for name in extras})

    def require(self, name: Extra) -> Tensor:
        part: Tensor | None = getattr(self, name)
        if part is None:
            raise InputError(f"These signals have no {name}. Defender.signals(x) computes all of them.")
        return part

    @staticmethod
    def join(pieces: Sequence["Signals"]) -> "Signals":
        """The rows of one or more `pieces`, which hold the same parts."""
        present = [name for name, part in vars(pieces[0]).items() if part is not None]
        return Signals(**{name: torch.cat([getattr(piece, name) for piece in pieces]) for name in present})

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Signals":
        return Signals(**{name: change(part) for name, part in vars(self).items() if part is not None})


@dataclass(frozen=True)
class Served:
    """What clients receive, and its logarithm, which stays finite where a probability only underflows."""

    probabilities: Tensor  # (n, K) float64
    log_probabilities: Tensor  # (n, K) float64, minus infinity where the defense serves exactly zero
