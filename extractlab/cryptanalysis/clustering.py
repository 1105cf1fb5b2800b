"""Grouping partial signatures by neuron: find a matching pair, then grow it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.cryptanalysis.arrays import where
from extractlab.cryptanalysis.pairing import Shortlist
from extractlab.cryptanalysis.prefix import SURE
from extractlab.cryptanalysis.signatures import Signatures, along_a_normal, believe, misfit

# A match must be e^16, ten million, times likelier than chance: about the number of pairs tried.
MIN_EVIDENCE = 16.0
# Seeds are capped and each meets every dual once, so the time grows linearly with the number of duals.
MAX_SEEDS = 1024
SEED_BATCH = 64
PARTNERS = 6  # the length of a seed's shortlist
MAX_GROWTH_STEPS = 12
SHARP = 100.0  # a row whose surface is known to this many of a dual's errors tests that dual by position
PLANES_PER_SOLVE = 48  # beyond so many members, the rest add only their positions


@dataclass(frozen=True)
class Cluster:
    members: Tensor  # (c,) positions among the signatures; the first one orients the row
    row: Tensor  # (m + 1,)
    spread: Tensor  # (m + 1, m + 1)


class Clustering:
    """One pass over the signatures of a layer. A dual belongs to at most one cluster."""

    def __init__(self, signatures: Signatures, plausible: Callable[[Cluster], bool], partners: int) -> None:
        self._shortlist, self._partners = Shortlist(signatures), partners
        self._signatures = signatures
        self._plausible = plausible
        self._positions = signatures.constraints[:, -1].contiguous()
        self._free = torch.ones_like(signatures.dual, dtype=torch.bool)
        self._untried = self._free.clone()
        # Three times its degrees of freedom, plus room for a row with weights far above the prior's.
        self._limit = 30 + 3 * signatures.constraints.shape[1]
        self.clusters: list[Cluster] = []

    def resume(self, groups: Sequence[Tensor]) -> None:
        """Grow the clusters of an earlier round again."""
        for members in groups:
            if len(members := members[self._free[members]]) >= 2:
                self._adopt(members)

    def discover(self) -> None:
        """Seed clusters from the duals that are still free, newest first."""
        for _ in range(MAX_SEEDS // SEED_BATCH):
            seeds, others = where(self._free & self._untried).flip(0)[:SEED_BATCH], where(self._free)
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

    def _adopt(self, members: Tensor) -> Tensor:
        """Grow `members`, and keep the cluster if it is plausible. Returns the duals that it reached."""
        cluster = self._solve(members)
        mean, bend = (self._signatures.plane[members] @ cluster.row).T
        if along_a_normal(mean, bend, self._signatures.half_angle[members]).double().mean() >= 0.5:
            return members[:0]
        for _ in range(MAX_GROWTH_STEPS):
            joining = self._joining(cluster)
            if not len(joining):
                break
            cluster = self._solve(torch.cat([cluster.members, joining]))
        # A member that no longer fits was taken in while the row was still vague.
        for _ in range(MAX_GROWTH_STEPS):
            chi_square = (self._signatures.constraints[cluster.members] @ cluster.row).square().sum(1)
            keep = chi_square <= max(self._limit, float(chi_square.max()) / 4)
            if keep.all():
                break
            if keep.sum() < 2:
                return members[:0]
            cluster = self._solve(cluster.members[keep])
        if self._plausible(cluster):
            self._free[cluster.members] = False
            self.clusters.append(cluster)
        return cluster.members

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
        spread = cluster.spread
        doubt = (self._positions @ spread).square().sum(1) + 1
        near = self._free & ((self._positions @ cluster.row).square() < SURE**2 * doubt)
        near[cluster.members] = False
        candidates, vague = where(near & (doubt < SHARP**2)), where(near & (doubt >= SHARP**2))
        if len(vague) > 3 * self._partners:
            likeness = self._shortlist.likeness(cluster.row, (cluster.spread.norm(dim=1) < 0.5).double())
            likely = likeness[vague].topk(2 * self._partners, largest=False).indices
            vague = vague[
                torch.cat([likely, doubt[vague].topk(self._partners, largest=False).indices]).unique()
            ]
        candidates = torch.cat([candidates, vague])
        if not len(candidates):
            return candidates
        return candidates[self._evidence(cluster.row, spread, candidates) > MIN_EVIDENCE]

    def _evidence(self, row: Tensor, spread: Tensor, candidates: Tensor) -> Tensor:
        """The log Bayes factor for each candidate being of this row rather than of a random one."""
        chi_square, absorbed = misfit(row, spread, self._signatures.constraints[candidates])
        evidence = self._signatures.information[candidates] - absorbed - chi_square / 2
        return torch.where(chi_square < self._limit, evidence, 0.0).nan_to_num(0.0)
