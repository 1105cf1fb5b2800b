"""The owner's side of a prediction API: from input rows, through the networks, to defended answers."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from extractlab.defenses.defense import Defense
from extractlab.defenses.hashing import fingerprints, input_keys
from extractlab.defenses.penalty import Penalty, calibrate
from extractlab.defenses.signals import Extra, Served, Signals
from extractlab.models.inference import chunk_rows, outputs

ALL_EXTRAS: frozenset[Extra] = frozenset(get_args(Extra))
IMITATION_HOLDOUT_ROWS = 5_000  # as many as the paper's defender has on CIFAR


@dataclass(frozen=True)
class _Memory:
    places: dict[bytes, int]  # a row's fingerprint -> where it is in `signals`
    signals: Signals  # on the CPU, so that any worker can receive them


@dataclass(frozen=True)
class Defender:
    """Holds what an attacker must not see: the victim's logits, the proxy's clones and the hash's key."""

    logits: Callable[[Tensor], Tensor]  # (n, d), of any dtype -> (n, K)
    penalty: Penalty
    secret: bytes = field(repr=False)
    memory: _Memory | None = field(default=None, repr=False)

    def signals(self, x: Tensor, defense: Defense | None = None) -> Signals:
        """What `defense` needs of the rows `x`, (n, d), on their device. Without a defense, everything."""
        extras, step = (ALL_EXTRAS, 0.0) if defense is None else (defense.needs, defense.input_step)
        batches = (round_inputs(batch, step) for batch in x.split(chunk_rows(x)))
        return Signals.join([self._recall(batch, extras) for batch in batches])

    def serve(self, x: Tensor, defense: Defense) -> Served:
        return defense(self.signals(x, defense))

    def remembering(self, *xs: Tensor) -> "Defender":
        """A defender that runs no network for the rows of `xs`, in whatever order or batch they come."""
        if not xs:
            return self
        prints = [each for x in xs for batch in x.split(chunk_rows(x)) for each in fingerprints(batch)]
        places = {each: place for place, each in enumerate(prints)}
        return replace(self, memory=_Memory(places, Signals.join([self.signals(x).to("cpu") for x in xs])))

    def _recall(self, x: Tensor, extras: frozenset[Extra]) -> Signals:
        if self.memory is None:
            return self._compute(x, extras)
        places = torch.tensor(
            [self.memory.places.get(each, -1) for each in fingerprints(x)], dtype=torch.long
        )
        known = places >= 0
        recalled = self.memory.signals.only(extras)[places[known]].to(x.device)
        if known.all():
            return recalled
        joined = Signals.join([recalled, self._compute(x[~known], extras)])
        return joined[(~known).argsort(stable=True).argsort()]

    @torch.no_grad()
    def _compute(self, x: Tensor, extras: frozenset[Extra]) -> Signals:
        penalty, surrogate = self.penalty.signals(x, extras)
        keys = input_keys(x, self.secret) if "keys" in extras else None
        return Signals(self.logits(x).to(x.device, torch.float64), penalty, surrogate, keys).only(extras)


class DefendedApi:
    """Answers rows with the defended probabilities, and counts the labels that the defense changed."""

    def __init__(self, defender: Defender, defense: Defense) -> None:
        self._defender, self._defense = defender, defense
        self.labels_changed = 0

    def __call__(self, rows: NDArray[np.float64]) -> Tensor:
        """(n, d) -> (n, K)."""
        x = torch.from_numpy(rows)
        signals = self._defender.signals(x, self._defense)
        clean = self._defender.signals(x, Defense()) if self._defense.input_step else signals
        probabilities = self._defense(signals).probabilities
        self.labels_changed += int((probabilities.argmax(dim=1) != clean.logits.argmax(dim=1)).sum())
        return probabilities


def round_inputs(x: Tensor, step: float) -> Tensor:
    """To the nearest multiple of `step`, or as they are if it is 0."""
    return (x.double() / step).round() * step if step else x


def imitate(defense: Defense, shadow: nn.Module, proxy: nn.Module, x: Tensor) -> Tensor:
    """What an attacker who knows `defense` would serve with networks of its own: (n, d) -> (n, K).

    It knows the method and the settings, but not the owner's victim, proxy or secret.
    """
    shadow, proxy = (copy.deepcopy(network).eval() for network in (shadow, proxy))
    if "penalty" in defense.needs:
        holdout = x[:IMITATION_HOLDOUT_ROWS]
        penalty = calibrate(proxy, holdout, outputs(shadow, holdout)).penalty
    else:
        penalty = Penalty(proxy, proxy, 1.0)  # zero everywhere, and the proxy as surrogate
    return Defender(partial(outputs, shadow), penalty, b"the attacker's").serve(x, defense).probabilities
