"""Grouping partial signatures by neuron: find a matching pair, then grow it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import where
from extractlab.attacks.cryptanalysis.pairing import Shortlist
from extractlab.attacks.cryptanalysis.prefix import SURE
from extractlab.attacks.cryptanalysis.signatures import (
    Signatures,
    along_a_normal,
    believe,
    information_of,
    misfit,
)

# A match must be e^16, ten million, times likelier than chance: about the number of pairs tried.
MIN_EVIDENCE = 16.0
# Seeds are capped and each meets every dual once, so the time grows linearly with the number of duals.
MAX_SEEDS = 1024
SEED_BATCH = 64
PARTNERS = 6  # the length of a seed's shortlist
MAX_GROWTH_STEPS = 16
MAX_MERGES, MAX_PIECES = 4, 160
MERGE_LIMIT = 2.0
SHARP = 100.0  # a row whose surface is known to this many of a dual's errors tests that dual by position
WORTH_MENDING = 20  # duals. A smaller false cluster is nearly always a piece of a deeper neuron
PLANES_PER_SOLVE = 48  # beyond so many members, the rest add only their positions


@dataclass(frozen=True)
class Cluster:
    members: Tensor  # (c,) positions among the signatures; the first one orients the row
    row: Tensor  # (m + 1,)
    spread: Tensor  # (m + 1, m + 1)


class Verdict(Enum):
    FALSE = auto()
    TENTATIVE = auto()  # known in too few places to tell; its duals stay free
    SOLID = auto()


class Clustering:
    """One pass over the signatures of a layer. A dual belongs to at most one cluster."""

    def __init__(
        self, signatures: Signatures, judge: Callable[[Cluster], Verdict], partners: int, mend: bool
    ) -> None:
        self._mend = mend
        self._shortlist, self._partners = Shortlist(signatures), partners
        self._signatures = signatures
        self._judge = judge
        self._positions = signatures.constraints[:, -1].contiguous()
        self._lengths = self._positions.square().sum(1)
        self._free = torch.ones_like(signatures.dual, dtype=torch.bool)
        self._untried = self._free.clone()
        # Three times its degrees of freedom, plus room for a row with weights far above the prior's.
        self._limit = 30 + 3 * signatures.constraints.shape[1]
        self.clusters: list[Cluster] = []
        self.tentative: list[Cluster] = []

    def resume(self, groups: Sequence[Tensor]) -> None:
        """Grow the clusters of an earlier round again."""
        for members in groups:
            if len(members := members[self._free[members]]) >= 2:
                self._adopt(members)

    def discover(self, order: Tensor) -> None:
        """Seed clusters from the duals that are still free, taken in the given order."""
        for _ in range(MAX_SEEDS // SEED_BATCH):
            seeds, others = order[(self._free & self._untried)[order]][:SEED_BATCH], where(self._free)
            if not len(seeds) or len(others) < 2:
                return
            self._untried[seeds] = False
            candidates = self._shortlist.partners(seeds, others, self._partners)
            belief = believe(self._signatures.constraints[seeds], self._signatures.plane[seeds, 1])
            evidence = self._evidence(belief.row[:, None], belief.spread[:, None], candidates)
            evidence[candidates == seeds[:, None]] = 0
            spent = torch.zeros_like(self._free)
            for index in where(evidence.amax(1) > MIN_EVIDENCE).tolist():
                ranked = evidence[index].argsort(descending=True)
                matches = candidates[index, ranked[evidence[index, ranked] > MIN_EVIDENCE]]
                matches = matches[self._free[matches]]
                if self._free[seeds[index]] and not spent[seeds[index]] and len(matches):
                    spent[self._adopt(torch.stack([seeds[index], matches[0]]))] = True
            self._untried &= ~spent

    def merge(self) -> None:
        """Join tentative clusters of one neuron. Two clusters can match where no dual of one matches the
        other."""
        met: list[Cluster] = []  # each other in the pass before, and need not again
        for _ in range(MAX_MERGES):
            pieces = self._pieces()
            if not pieces or len(pieces) + len(self.clusters) < 2:
                return
            wholes, old = [*self.clusters, *pieces], set(map(id, met))
            fresh = torch.tensor([id(piece) not in old for piece in pieces])
            squeezed = torch.stack([self._squeezed(piece.members) for piece in pieces])
            information = information_of(squeezed)
            self.clusters, self.tentative, joined = [], [], torch.zeros(len(pieces), dtype=torch.bool)
            for index, whole in enumerate(wholes, -len(wholes) + len(pieces)):
                if index >= 0 and joined[index]:
                    continue
                others = where(~joined & (fresh | (id(whole) not in old)))
                others = others[others > index].to(squeezed.device)
                chi_square, absorbed = misfit(whole.row, whole.spread, squeezed[others])
                evidence = information[others] - absorbed - chi_square / 2
                evidence[chi_square > MERGE_LIMIT * self._limit] = 0
                grown = None
                # One at a time, since two pieces can each fit the whole and not each other.
                matches = others[evidence.argsort(descending=True)][
                    : int((evidence > 2 * MIN_EVIDENCE).sum())
                ]
                for other in matches.tolist():
                    members = (grown or whole).members
                    extra = pieces[other].members[~torch.isin(pieces[other].members, members)]
                    union = self._solve(torch.cat([members, extra]))
                    if self._fitting(union).all():
                        grown, joined[other] = union, True
                if grown is None:
                    (self.clusters if index < 0 else self.tentative).append(whole)
                    continue
                self._free[whole.members] |= index < 0
                self._file(self._grown(grown) or whole)
            if not joined.any():
                return
            met = wholes

    def _pieces(self) -> list[Cluster]:
        """The tentative clusters, largest first, that share no dual with a solid or a larger one."""
        taken = ~self._free
        pieces: list[Cluster] = []
        for cluster in sorted(self.tentative, key=lambda cluster: -len(cluster.members)):
            if taken[cluster.members].double().mean() < 0.5 and len(pieces) < MAX_PIECES:
                taken[cluster.members] = True
                pieces.append(cluster)
        return pieces

    def _squeezed(self, members: Tensor) -> Tensor:
        """A cluster's constraints as one square matrix that says the same."""
        stacked = self._signatures.constraints[members].flatten(0, 1)
        stacked = torch.nn.functional.pad(stacked, (0, 0, 0, stacked.shape[1])) / len(members) ** 0.5
        return torch.linalg.qr(stacked, mode="r").R

    def _adopt(self, members: Tensor) -> Tensor:
        """Grow `members`, and keep the cluster unless it is false. Returns the duals that it reached."""
        cluster = self._solve(members)
        mean, bend = (self._signatures.plane[members] @ cluster.row).T
        if along_a_normal(mean, bend, self._signatures.half_angle[members]).double().mean() >= 0.5:
            return members[:0]
        grown = self._grown(cluster)
        if grown is None:
            return members[:0]
        self._file(grown)
        return grown.members

    def _grown(self, cluster: Cluster) -> Cluster | None:
        for _ in range(MAX_GROWTH_STEPS):
            joining = self._joining(cluster)
            if not len(joining):
                break
            cluster = self._solve(torch.cat([cluster.members, joining]))
        # A member that no longer fits was taken in while the row was still vague.
        for _ in range(MAX_GROWTH_STEPS):
            keep = self._fitting(cluster)
            if keep.all():
                break
            if keep.sum() < 2:
                return None
            cluster = self._solve(cluster.members[keep])
        return cluster

    def _fitting(self, cluster: Cluster) -> Tensor:
        """Which members fit the row. Of those that do not, only the worst are blamed."""
        chi_square = (self._signatures.constraints[cluster.members] @ cluster.row).square().sum(1)
        chi_square = chi_square * self._signatures.sharpening(cluster.row, cluster.members)
        fits = chi_square <= max(self._limit, float(chi_square.max()) / 4)
        return fits & self._is_visible(cluster.row, cluster.members)

    def _file(self, cluster: Cluster) -> None:
        verdict = self._judge(cluster)
        if verdict is Verdict.FALSE and self._mend and len(cluster.members) >= WORTH_MENDING:
            cluster = self._mended(cluster)
            verdict = self._judge(cluster)
        if verdict is Verdict.SOLID:
            self._free[cluster.members] = False
            self.clusters.append(cluster)
        elif verdict is Verdict.TENTATIVE:
            self.tentative.append(cluster)

    def _mended(self, cluster: Cluster) -> Cluster:
        """Without the few members that no other vouches for. One dual of another neuron can slip in on
        weights that were still unknown, and then sets them wrong."""
        leverage = (self._signatures.constraints[cluster.members] @ cluster.spread).square().sum((1, 2))
        kept = leverage.argsort()[: len(leverage) - len(leverage) // 8].sort().values
        return self._solve(cluster.members[kept])

    def _solve(self, members: Tensor) -> Cluster:
        signatures = self._signatures
        planes = members
        if len(members) > PLANES_PER_SOLVE:
            # Keep the most informative ones, and for each coordinate the one that sees it best.
            best = signatures.information[members].topk(PLANES_PER_SOLVE // 2).indices
            widest = signatures.constraints[members, :-1].norm(dim=1).argmax(0)
            planes = members[torch.cat([best, widest]).unique()]
        positions = self._positions[members] * signatures.sharpness[members, None]
        constraints = torch.cat([signatures.constraints[planes, :-1].flatten(0, 1), positions])
        belief = believe(constraints[None], signatures.plane[members[:1], 1])
        row, spread = belief.row[0], belief.spread[0]
        # One position that is worse than it claims would bend the whole row. Then trust none that far.
        if (positions @ row).abs().max() > 2 * SURE and signatures.sharpness[members].max() > 1:
            constraints[-len(members) :] = self._positions[members]
            belief = believe(constraints[None], signatures.plane[members[:1], 1])
            row, spread = belief.row[0], belief.spread[0]
        return Cluster(members, row, spread)

    def _joining(self, cluster: Cluster) -> Tensor:
        """The free duals that match the cluster."""
        spread, misses = cluster.spread, (self._positions @ cluster.row).square()
        # A bound on each dual's doubt, which is cheap and leaves few to work out once the row is sharp.
        possible = self._free & (misses < SURE**2 * (self._lengths * spread.square().sum() + 1))
        duals = where(possible.index_fill_(0, cluster.members, False))
        if not len(duals):
            return duals
        doubt = (self._positions[duals] @ spread).square_().sum(1) + 1
        near = (misses[duals] < SURE**2 * doubt) & self._is_visible(cluster.row, duals)
        duals, doubt = duals[near], doubt[near]
        sharp = doubt < SHARP**2
        candidates, vague, doubt = duals[sharp], duals[~sharp], doubt[~sharp]
        if len(vague) > 3 * self._partners:
            likeness = self._shortlist.likeness(cluster.row, (spread.norm(dim=1) < 0.5).double())
            likely = likeness[vague].topk(2 * self._partners, largest=False).indices
            vague = vague[torch.cat([likely, doubt.topk(self._partners, largest=False).indices]).unique()]
        candidates = torch.cat([candidates, vague])
        if not len(candidates):
            return candidates
        return candidates[self._evidence(cluster.row, spread, candidates) > MIN_EVIDENCE]

    def _is_visible(self, row: Tensor, duals: Tensor) -> Tensor:
        return (self._signatures.plane[duals] @ row).norm(dim=1) > self._signatures.faint[duals]

    def _evidence(self, row: Tensor, spread: Tensor, candidates: Tensor) -> Tensor:
        """The log Bayes factor for each candidate being of this row rather than of a random one."""
        chi_square, absorbed = misfit(row, spread, self._signatures.constraints[candidates])
        chi_square = chi_square * self._signatures.sharpening(row, candidates).clamp_max(1)
        evidence = self._signatures.information[candidates] - absorbed - chi_square / 2
        return torch.where(chi_square < self._limit, evidence, 0.0).nan_to_num(0.0)
