"""Grouping partial signatures by neuron: find a matching pair of duals, then grow it into a cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, partial

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import batches, where
from extractlab.attacks.cryptanalysis.prefix import SURE
from extractlab.attacks.cryptanalysis.settings import SignatureSettings
from extractlab.attacks.cryptanalysis.signatures.constraints import (
    Signatures,
    along_a_normal,
    information_of,
    misfit,
    row_posterior,
)
from extractlab.attacks.cryptanalysis.signatures.shortlist import ROW_FEATURES, ROW_MISS, Shortlist


@dataclass(frozen=True)
class DualCluster:
    """Duals that one neuron made, and the row that they determine."""

    members: Tensor  # (c,) positions among the signatures; the first one orients the row
    row: Tensor  # (m + 1,)
    spread: Tensor  # (m + 1, m + 1)


class ClusterStatus(Enum):
    """Whether a cluster is a neuron of this layer."""

    FALSE = auto()
    TENTATIVE = auto()  # known in too few places to tell; its duals stay free
    SOLID = auto()


@dataclass(frozen=True)
class ClusteringProblem:
    """What all who cluster one layer's duals share."""

    signatures: Signatures
    shortlist: Shortlist
    judge: Callable[[DualCluster, Signatures], ClusterStatus]
    settings: SignatureSettings
    mend: bool  # try to save false clusters


class Clustering:
    """One pass over the signatures of a layer. A dual belongs to at most one cluster."""

    def __init__(self, problem: ClusteringProblem, free: Tensor | None = None) -> None:
        signatures = self._signatures = problem.signatures
        self.settings, self._problem = problem.settings, problem
        self._shortlist, self._partners = problem.shortlist, problem.settings.partners
        self._positions = signatures.position
        self._lengths = torch.linalg.vector_norm(self._positions, dim=1).square()
        self.free = torch.ones_like(signatures.dual, dtype=torch.bool) if free is None else free.clone()
        self.untried = torch.ones_like(self.free)
        # Three times its degrees of freedom, plus room for a row with weights far above the prior's.
        self._limit = 30 + 3 * (signatures.jacobian.rank + 1)
        self.clusters: list[DualCluster] = []
        self.tentative: list[DualCluster] = []

    def resume(self, groups: Sequence[Tensor]) -> None:
        """Grow the clusters of an earlier round again."""
        for members in groups:
            if len(members := members[self.free[members]]) >= 2:
                self._adopt(members)

    def next_seeds(self, order: Tensor, count: int) -> Tensor:
        """The first `count` duals in `order` that are free and have not been tried."""
        return order[(self.free & self.untried)[order]][:count]

    def discover(self, order: Tensor) -> None:
        """Seed clusters from the duals that are still free, taken in the given order."""
        for _ in range(self.settings.max_seeds // self.settings.seed_batch):
            seeds, others = self.next_seeds(order, self.settings.seed_batch), where(self.free)
            if not len(seeds) or len(others) < 2:
                return
            self.untried[seeds] = False
            candidates, evidence = self._matches(seeds, others)
            spent = torch.zeros_like(self.free)
            for index in where(evidence.amax(1) > self.settings.min_evidence).tolist():
                ranked = evidence[index].argsort(descending=True)
                matches = candidates[index, ranked[evidence[index, ranked] > self.settings.min_evidence]]
                matches = matches[self.free[matches]]
                if self.free[seeds[index]] and not spent[seeds[index]] and len(matches):
                    spent[self._adopt(torch.stack([seeds[index], matches[0]]))] = True
            self.untried &= ~spent

    def _matches(self, seeds: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
        """Each seed's likeliest partners among the `others`, and the evidence for each. Both are (s, c)."""
        signatures, found = self._signatures, self._shortlist.partners(seeds, others, self._partners)
        evidence = signatures.size.new_zeros(found.duals.shape)
        # Where the shortlist is exact, its order stands for the evidence. Growth tests the pair anyway.
        certain = (found.possible & found.certain).any(1)
        order = torch.arange(evidence.shape[1], 0, -1, device=evidence.device)
        evidence += found.possible * found.certain * (self.settings.min_evidence + order)
        doubtful = where(found.possible.any(1) & ~certain)
        for part in batches(len(doubtful), evidence.shape[1] * signatures.constraint_numbers):
            if len(rows := doubtful[part]):
                own = row_posterior(signatures.constraints(seeds[rows]), signatures.plane[seeds[rows], 1])
                seed, rank = found.possible[rows].nonzero().T
                partners = found.duals[rows[seed], rank]
                evidence[rows[seed], rank] = self._evidence(own.row[seed], own.spread[seed], partners)
        return found.duals, evidence

    def merge(self) -> None:
        """Join tentative clusters of one neuron. Two clusters can match where no dual of one matches the
        other."""
        met: list[DualCluster] = []  # each other in the pass before, and need not again
        for _ in range(self.settings.max_merges):
            pieces = self._pieces()
            if not pieces or len(pieces) + len(self.clusters) < 2:
                return
            wholes, old = [*self.clusters, *pieces], set(map(id, met))
            fresh = torch.tensor([id(piece) not in old for piece in pieces])
            clashes, squeezed = _clashes(wholes, pieces).cpu(), cache(partial(self._squeezed, pieces))
            self.clusters, self.tentative, joined = [], [], torch.zeros(len(pieces), dtype=torch.bool)
            for index, whole in enumerate(wholes, -len(wholes) + len(pieces)):
                if index >= 0 and joined[index]:
                    continue
                others = where(~joined & ~clashes[index - len(pieces)] & (fresh | (id(whole) not in old)))
                grown = None
                # One at a time, since two pieces can each fit the whole and not each other.
                for other in self._merging(whole, others[others > index].tolist(), squeezed):
                    members = (grown or whole).members
                    extra = pieces[other].members[~torch.isin(pieces[other].members, members)]
                    union = self._solve(torch.cat([members, extra]))
                    if self._fitting(union).all():
                        grown, joined[other] = union, True
                if grown is None:
                    (self.clusters if index < 0 else self.tentative).append(whole)
                    continue
                self.free[whole.members] |= index < 0
                self._file(self._grown(grown) or whole)
            if not joined.any():
                return
            met = wholes

    def _pieces(self) -> list[DualCluster]:
        """The tentative clusters, largest first, that share no dual with a solid or a larger one."""
        taken = ~self.free
        pieces: list[DualCluster] = []
        for cluster in sorted(self.tentative, key=lambda cluster: -len(cluster.members)):
            if taken[cluster.members].double().mean() < 0.5 and len(pieces) < self.settings.max_pieces:
                taken[cluster.members] = True
                pieces.append(cluster)
        return pieces

    def _merging(
        self, whole: DualCluster, pieces: list[int], squeezed: Callable[[int], tuple[Tensor, Tensor]]
    ) -> list[int]:
        """Those of the `pieces` that match the `whole`, the best first."""
        if not pieces:
            return []
        constraints, information = map(torch.stack, zip(*map(squeezed, pieces), strict=True))
        chi_square, absorbed = misfit(whole.row, whole.spread, constraints)
        evidence = information - absorbed - chi_square / 2
        evidence[chi_square > self.settings.merge_limit * self._limit] = 0
        matches = evidence.argsort(descending=True)[: int((evidence > 2 * self.settings.min_evidence).sum())]
        return [pieces[match] for match in matches.tolist()]

    def _squeezed(self, pieces: list[DualCluster], index: int) -> tuple[Tensor, Tensor]:
        """One piece's constraints as a square matrix that says the same, and their information."""
        members = pieces[index].members
        stacked = torch.cat([self._signatures.joint_planes(members), self._positions[members]])
        squeezed = torch.linalg.qr(stacked / len(members) ** 0.5, mode="r").R
        return squeezed, information_of(squeezed)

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

    def _grown(self, cluster: DualCluster) -> DualCluster | None:
        """The cluster with all free duals that match it and none that do not. None if no pair is left."""
        for _ in range(self.settings.max_growth_steps):
            joining = self._joining(cluster)
            if not len(joining):
                break
            cluster = self._solve(torch.cat([cluster.members, joining]))
        # A member that no longer fits was taken in while the row was still vague.
        for _ in range(self.settings.max_growth_steps):
            keep = self._fitting(cluster)
            if keep.all():
                break
            if keep.sum() < 2:
                return None
            cluster = self._solve(cluster.members[keep])
        return cluster

    def _fitting(self, cluster: DualCluster) -> Tensor:
        """Which members fit the row. Of those that do not, only the worst are blamed."""
        chi_square = self._signatures.chi_square(cluster.row, cluster.members)
        chi_square = chi_square * self._signatures.sharpening(cluster.row, cluster.members)
        fits = chi_square <= max(self._limit, float(chi_square.max()) / 4)
        return fits & self._is_visible(cluster.row, cluster.members)

    def _file(self, cluster: DualCluster) -> None:
        """Keep the cluster as solid or as tentative, unless it is false."""
        status = self._problem.judge(cluster, self._signatures)
        if (
            status is ClusterStatus.FALSE
            and self._problem.mend
            and len(cluster.members) >= self.settings.worth_mending
        ):
            cluster = self._mended(cluster)
            status = self._problem.judge(cluster, self._signatures)
        if status is ClusterStatus.SOLID:
            self.free[cluster.members] = False
            self.clusters.append(cluster)
        elif status is ClusterStatus.TENTATIVE:
            self.tentative.append(cluster)

    def _mended(self, cluster: DualCluster) -> DualCluster:
        """Solve the cluster again without the few members that no other vouches for.

        One dual of another neuron can slip in on weights that were still unknown, and then sets them wrong.
        """
        signatures, members = self._signatures, cluster.members
        parts = (members[part] for part in batches(len(members), signatures.constraint_numbers))
        leverage = torch.cat([(signatures.constraints(x) @ cluster.spread).norm(dim=(1, 2)) for x in parts])
        kept = leverage.argsort()[: len(leverage) - len(leverage) // 8].sort().values
        return self._solve(cluster.members[kept])

    def _solve(self, members: Tensor) -> DualCluster:
        """Estimate the row that the duals `members` share."""
        signatures = self._signatures
        planes = members
        if len(members) > self.settings.planes_per_solve:
            # Keep the most informative ones, and for each coordinate the one that sees it best.
            weight = signatures.weight[members]
            best = weight.log1p().sum(1).topk(self.settings.planes_per_solve // 2).indices
            widest = weight.argmax(0)
            planes = members[torch.cat([best, widest]).unique()]
        positions = self._positions[members] * signatures.sharpness[members, None]
        constraints = torch.cat([signatures.joint_planes(planes), positions])
        posterior = row_posterior(constraints[None], signatures.plane[members[:1], 1])
        row, spread = posterior.row[0], posterior.spread[0]
        # One position that is worse than it claims would bend the whole row. Then trust none that far.
        if (positions @ row).abs().max() > 2 * SURE and signatures.sharpness[members].max() > 1:
            constraints[-len(members) :] = self._positions[members]
            posterior = row_posterior(constraints[None], signatures.plane[members[:1], 1])
            row, spread = posterior.row[0], posterior.spread[0]
        return DualCluster(members, row, spread)

    def _joining(self, cluster: DualCluster) -> Tensor:
        """The free duals that match the cluster."""
        spread, misses = cluster.spread, (self._positions @ cluster.row).square()
        # A bound on each dual's doubt, which is cheap and leaves few to work out once the row is sharp.
        possible = self.free & (misses < SURE**2 * (self._lengths * spread.square().sum() + 1))
        duals = where(possible.index_fill_(0, cluster.members, False))
        if not len(duals):
            return duals
        # The likeness is cheaper than the doubt, and leaves few duals where it is exact.
        likeness = self._shortlist.likeness(cluster.row, (spread.norm(dim=1) < 0.5).double(), duals)
        duals, likeness = duals[likeness.isfinite()], likeness[likeness.isfinite()]
        doubt = (self._positions[duals] @ spread).square_().sum(1) + 1
        near = (misses[duals] < SURE**2 * doubt) & self._is_visible(cluster.row, duals)
        duals, doubt, likeness = duals[near], doubt[near], likeness[near]
        sharp = doubt < self.settings.sharp**2
        candidates, vague, doubt = duals[sharp], duals[~sharp], doubt[~sharp]
        if len(vague) > 3 * self._partners:
            likely = likeness[~sharp].topk(2 * self._partners, largest=False).indices
            vague = vague[torch.cat([likely, doubt.topk(self._partners, largest=False).indices]).unique()]
        plain = self._plainly_fits(cluster.row, candidates)
        tested = torch.cat([candidates[~plain], vague])
        parts = [tested[part] for part in batches(len(tested), self._signatures.constraint_numbers)]
        passed = [
            x[self._evidence(cluster.row, spread, x) > self.settings.min_evidence] for x in parts if len(x)
        ]
        return torch.cat([candidates[plain], *passed])

    def _plainly_fits(self, row: Tensor, duals: Tensor) -> Tensor:
        """Which duals fit the row without help from its spread, in too many directions for chance."""
        signatures = self._signatures
        chi_square = signatures.chi_square(row, duals) * signatures.sharpening(row, duals).clamp_max(1)
        telling = (signatures.weight[duals] > self.settings.sharp).sum(1) >= ROW_FEATURES
        return (chi_square < self._limit) & telling & self._shortlist.planes.blur[duals].isfinite()

    def _is_visible(self, row: Tensor, duals: Tensor) -> Tensor:
        """Whether the row's gradient at each dual is long enough to have made its bend."""
        return (self._signatures.plane[duals] @ row).norm(dim=1) > self._signatures.faint[duals]

    def _evidence(self, row: Tensor, spread: Tensor, candidates: Tensor) -> Tensor:
        """The log Bayes factor for each candidate being of this row, or its own, rather than a random one."""
        constraints = self._signatures.constraints(candidates)
        chi_square, absorbed = misfit(row, spread, constraints)
        chi_square = chi_square * self._signatures.sharpening(row, candidates).clamp_max(1)
        evidence = information_of(constraints) - absorbed - chi_square / 2
        return torch.where(chi_square < self._limit, evidence, 0.0).nan_to_num(0.0)


def _clashes(wholes: list[DualCluster], pieces: list[DualCluster]) -> Tensor:
    """Which pairs differ on many weights that both know, and so need no test: (wholes, pieces) bool."""
    known = torch.stack([each.spread.norm(dim=1) < 0.05 for each in wholes]).double()
    rows, last = torch.stack([each.row for each in wholes]) * known, slice(-len(pieces), None)
    lengths = (rows.square() @ known[last].T) * (known @ rows[last].square().T)
    return ((rows @ rows[last].T).square() < (1 - ROW_MISS) * lengths) & (
        known @ known[last].T >= ROW_FEATURES
    )
