"""Chooses the points whose labels a student asks for."""

import torch
from torch import Tensor

from extractlab.attacks.fitting.settings import LabelSettings
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.fitting.student.answers import Labels
from extractlab.attacks.fitting.student.boundary import FEWEST_DRAWN, least_sure, near_boundary, onto_boundary
from extractlab.attacks.fitting.student.margins import margins
from extractlab.attacks.fitting.student.network import Network

SEARCH_REACH = 3.0  # while only one class is known, points are drawn this many times further out
PROJECTIONS = 3  # onto the boundary, since each may cross a unit's bend


class LabelQuestioner:
    """It remembers the latest labels that the student had all but ruled out."""

    def __init__(
        self, space: InputSpace, settings: LabelSettings, source: torch.Generator, device: str
    ) -> None:
        self._space, self._settings, self._source, self._device = space, settings, source, device
        self._missed_by = torch.zeros(0, device=device)  # in logits
        self._missed = Labels(torch.zeros(0, space.dim, device=device), self._missed_by.long(), 1.0)

    def draw(self, count: int, reach: float = 1.0) -> Tensor:
        x = self._space.draw(count, self._source, reach)
        if self._space.box is not None and reach == 1 and self._settings.uniform_share:
            uniform = torch.rand(count, 1, generator=self._source) < self._settings.uniform_share
            x = torch.where(uniform, self._space.reference(count, self._source), x)
        return x.to(self._device)

    def note_misses(self, network: Network, labels: Labels) -> None:
        """Of new `labels`, before the student learns from them."""
        behind = -margins(network, labels)
        (rows,) = torch.where(behind > self._settings.missed_above)
        self._missed, self._missed_by = labels[rows], behind[rows].float() / labels.sharpness

    def ordinary(self, network: Network, error: float, count: int) -> Tensor:
        """Points, (count, d): most lie beside the student's boundary, about as far off as that may be."""
        settings = self._settings
        drawn = self.draw(max(FEWEST_DRAWN, count))
        commonest = network(drawn).argmax(dim=1).bincount().max() / len(drawn)
        scouts = self._scouts(network, count) if commonest > settings.lopsided_share else drawn[:0]
        x, step = self._on_boundary(
            network, drawn, count - len(scouts) - int(settings.unguided_share * count)
        )
        if not len(x):
            return self.draw(count, SEARCH_REACH)
        x = self._space.clip(x + settings.scatter * error * self._noise(len(x)) * step)
        x = torch.cat([self.draw(count - len(x) - len(scouts)), scouts, x])
        return x[torch.randperm(count, generator=self._source)]

    def probes(self, network: Network, error: float, count: int) -> Tensor:
        """The part of a round of `count` that finds where the student is far off, and by how much.

        A label right on its boundary would only tell on which side the victim's lies.
        """
        settings, wanted = self._settings, int(self._settings.probing_share * count)
        x, step = self._on_boundary(network, self.draw(max(FEWEST_DRAWN, wanted)), wanted)
        off = error * settings.furthest_probe ** torch.rand(len(x), 1, generator=self._source).to(x)
        x = x + off * self._noise(len(x)).sign() * step
        near, rows = self._around_missed(int(settings.following_share * count))
        if len(near):
            near, step, ahead = self._projected(network, near)
            # They lie on the side that the student gave the missed point to, about as deep in it.
            off = torch.where(ahead == self._missed.y[rows], -1, 1) * self._missed_by[rows]
            x = torch.cat([x, near + off[:, None] * self._noise(len(near)).exp() * step])
        return self._space.clip(x)

    def _on_boundary(self, network: Network, drawn: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Up to `count` points on the boundary, and at each the step that changes the margin by 1.

        Those between `drawn` points of two classes serve rare classes. But they lie nearer the centre, where
        fewer neurons switch. So others are the nearest to new draws.
        """
        settings = self._settings
        nearest = 0 if network.convolutions else int(settings.nearest_share * count)
        x = near_boundary(network, drawn, count - nearest, settings.bisections, self._source)
        if not len(x):
            return x, x
        x, step, _ = onto_boundary(network, x)
        if not nearest:
            return x, step
        others, steps, _ = self._projected(network, self._least_sure(network, nearest, 2, 1.0))
        return torch.cat([x, others]), torch.cat([step, steps])

    def _projected(self, network: Network, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        for _ in range(PROJECTIONS - 1):
            x = self._space.clip(onto_boundary(network, x)[0])
        return onto_boundary(network, x)

    def _scouts(self, network: Network, count: int) -> Tensor:
        """The part of a round of `count` that looks for regions of a class that the student lacks.

        Its own boundary leads to none of them, and random points seldom hit those of a rare class.
        """
        settings = self._settings
        unsure = int(settings.unsure_share * count)
        x = self._least_sure(network, unsure, settings.candidates, settings.unsure_reach)
        return torch.cat([x, self._around_missed(int(settings.missed_share * count))[0]])

    def _least_sure(self, network: Network, count: int, candidates: int, reach: float) -> Tensor:
        x = self.draw(candidates * count, reach)
        return x[least_sure(network(x), count)]

    def _around_missed(self, most: int) -> tuple[Tensor, Tensor]:
        """Noisy copies of missed points, and the indices of their originals."""
        settings, missed = self._settings, self._missed
        if not (count := min(most, settings.around_missed * len(missed))):
            return missed.x[:0], missed.y[:0]
        rows = torch.randint(len(missed), (count,), generator=self._source).to(self._device)
        return self._space.clip(missed.x[rows] + settings.missed_noise * self.draw(count)), rows

    def _noise(self, count: int) -> Tensor:
        return torch.randn(count, 1, generator=self._source).to(self._device)
