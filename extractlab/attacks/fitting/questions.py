"""Chooses the points whose probabilities a fit asks for, and returns the answers that it can trust."""

from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.attacks.fitting import clean
from extractlab.attacks.fitting.fit import Ask
from extractlab.attacks.fitting.settings import ProbabilitySettings
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.fitting.student.answers import SMALLEST
from extractlab.attacks.fitting.student.boundary import (
    FEWEST_DRAWN,
    least_sure,
    near_boundary,
    onto_boundary,
    pairs_across,
)
from extractlab.attacks.fitting.student.network import Network

FLOOR_ROWS = 64  # the first answers, in which a floor is looked for
END_SHARE = 0.05  # of an unguided search's queries, which label new ends for its pairs
MOST_REACH = 4.0  # in log-units. Further from its boundary, the student's normal is no guide
OWN_BISECTIONS = 6
WARY_AIM = 0.7  # of the floor: the margin that it aims at, if it avoids the boundary
AROUND_MISSED, MISSED_NOISE = 40, 0.3  # the most points around each, and their distance in usual draws
CHUNK, PICTURE_ROWS = 4096, 256


@dataclass(frozen=True)
class Guide:
    """What the student so far can tell about where to ask."""

    network: Network  # in log-units
    margin_error: float  # about how far its top two logits are off
    seen: Tensor  # (n, d): some of the points that it has learnt from
    missed: Tensor  # (m, d): new points on which it was far worse than usual
    coarse: bool  # most entries of an answer are served as 0


class Questioner:
    """Asks about points. Once it has noticed ADS-C, it returns only the answers that got no penalty."""

    def __init__(
        self, ask: Ask, space: InputSpace, settings: ProbabilitySettings, source: torch.Generator, device: str
    ) -> None:
        self._answer, self._space, self._settings, self._source, self._device = (
            ask,
            space,
            settings,
            source,
            device,
        )
        self.asked = 0
        self.floor: float | None = None  # of ADS-C, once that is noticed
        self.classes = 0  # as far as the random points have shown
        self._first: list[Tensor] = []
        self._ends, self._end_labels = self._draw(0), torch.zeros(0, dtype=torch.int64, device=device)

    def answers(self, count: int, guide: Guide | None, reach: float = 1.0) -> tuple[Tensor, Tensor]:
        """Spend `count` queries, from 1. Returns points, (n, d), and their clean probabilities, (n, K).

        They lie `reach` times as far out as usual.
        """
        goal, found = self.asked + count, list[tuple[Tensor, Tensor]]()
        while (left := goal - self.asked) > 0:
            if self.floor is not None:
                found.append(
                    (guide and self._guided(left, guide, reach, self.floor))
                    or self._unguided(left, self.floor)
                )
            elif self.asked < FLOOR_ROWS:
                found.append(self._random(min(left, FLOOR_ROWS - self.asked)))
                self._first.append(found[-1][1])
                first = torch.cat(self._first)  # coarse scores repeat a margin too, and hide no clean answers
                self.floor = None if clean.grid_step(first) else clean.find_floor(first)
                found = found if self.floor is None else [(x[:0], served[:0]) for x, served in found]
            else:
                x = self._draw(left, reach) if guide is None else self._chosen(left, guide, reach)
                found.append((x, self.ask(x)))
        x, served = torch.cat([x for x, _ in found]), torch.cat([served for _, served in found])
        said = (served > SMALLEST).any(dim=1)
        return x[said], served[said]

    def _draw(self, count: int, reach: float = 1.0) -> Tensor:
        return self._space.draw(count, self._source, reach).to(self._device)

    def ask(self, x: Tensor) -> Tensor:
        self.asked += len(x)
        return self._answer(self._space.inputs(x)).nan_to_num(nan=0.0, posinf=1.0).clamp(min=0).to(x.device)

    def _random(self, count: int) -> tuple[Tensor, Tensor]:
        served = self.ask(x := self._draw(count))
        self._ends, self.classes = torch.cat([self._ends, x]), served.shape[1]
        self._end_labels = torch.cat([self._end_labels, served.argmax(dim=1)])
        return x, served

    def _chosen(self, count: int, guide: Guide, reach: float) -> Tensor:
        """Points, (count, d), of which a share are those that the student is least sure of."""
        settings, chosen, left = self._settings, [], count
        if guide.network.convolutions:
            share = settings.noise_share * min(1.0, settings.noisy_queries / self.asked)
            chosen.append(self._space.even_noise(int(share * count), self._source, reach).to(self._device))
            left -= len(chosen[0])
        for size in (
            len(part) for part in torch.arange(int(settings.unsure_share * left)).split(CHUNK) if len(part)
        ):
            drawn = self._draw(max(FEWEST_DRAWN, settings.candidates * size), reach)
            if guide.coarse:  # only near a boundary are several entries large enough to be served
                chosen.append(near_boundary(guide.network, drawn, size, OWN_BISECTIONS, self._source))
            elif guide.network.convolutions:  # it is never exact, so the points of a low margin matter most
                logits = torch.cat([guide.network(part) for part in drawn.split(PICTURE_ROWS)])
                chosen.append(drawn[least_sure(logits, size)])
            else:
                chosen.append(drawn[_rarity(guide.network, guide.seen, drawn).topk(size).indices])
        if len(guide.missed):  # a neuron that rarely switches may be missing, or have too few points
            rows = torch.randint(
                len(guide.missed),
                (min(AROUND_MISSED * len(guide.missed), left // 4),),
                generator=self._source,
            )
            chosen.append(self._space.clip(guide.missed[rows] + MISSED_NOISE * self._draw(len(rows), reach)))
        x = torch.cat([*chosen, self._draw(count - sum(map(len, chosen)), reach)])
        return x[torch.randperm(count, generator=self._source)]

    def _unguided(self, budget: int, floor: float) -> tuple[Tensor, Tensor]:
        """Clean answers between random points whose served labels differ."""
        fresh = max(1, round(END_SHARE * budget))
        x, served = self._random(fresh)
        settles = floor < self._settings.nearly_clean
        steps = clean.SETTLING_STEPS if settles else clean.MOST_STEPS
        first, second = pairs_across(self._end_labels, 1 + budget // steps, self._source)
        if not len(first) or budget == fresh:
            return x[:0], served[:0]
        ends = self._ends[first], self._ends[second], self._end_labels[first]
        return clean.bisect_to_clean(self.ask, *ends, floor, steps, budget - fresh, settles)

    def _guided(self, budget: int, guide: Guide, reach: float, floor: float) -> tuple[Tensor, Tensor] | None:
        """Clean answers near the student's own boundary, if it has one that is close to the victim's."""
        across = max(floor, clean.ERROR_MARGINS * guide.margin_error)
        if across >= MOST_REACH:
            return None
        enough = max(floor, min(self._settings.nearly_clean, clean.SETTLING_SHARE * across))
        steps, aim = clean.guided_steps(across, enough), 0.0
        if self._settings.avoids_boundary:
            aim = WARY_AIM * floor
            if across <= floor:  # one question on each side is enough, and a third would hit the boundary
                across, steps = 4 * aim, 2
        count = 1 + budget // steps
        x = near_boundary(
            guide.network,
            self._draw(max(FEWEST_DRAWN, 2 * count), reach),
            count,
            OWN_BISECTIONS,
            self._source,
        )
        if not len(x):
            return None
        x, step, labels = onto_boundary(guide.network, onto_boundary(guide.network, x)[0])
        near, far = (self._space.clip(x + (aim + side) * step) for side in (across, -across))
        return clean.bisect_to_clean(self.ask, near, far, labels, floor, steps, budget, enough > floor)


def _rarity(network: Network, seen: Tensor, x: Tensor) -> Tensor:
    """For each of `x`, (n, d): the sum over units of how few of the points `seen` lie on its side of them."""
    before, now = (torch.cat([z > 0 for z in network.trace(each)[1]], dim=1).float() for each in (seen, x))
    on = before.sum(dim=0)
    return now @ (1 / (1 + on)) + (1 - now) @ (1 / (1 + len(seen) - on))
