"""Grouping partial signatures by neuron: find a matching pair of duals, then grow it into a cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import TINY, where
from extractlab.attacks.cryptanalysis.prefix import SURE
from extractlab.attacks.cryptanalysis.settings import SignatureSettings
from extractlab.attacks.cryptanalysis.signatures.constraints import (
    Signatures,
    along_a_normal,
    information_of,
    misfit,
    row_posterior,
)

# Two planes in three shared coordinates always meet, so only coordinates beyond these carry evidence.
FREE_COORDINATES = 3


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


class Clustering:
    """One pass over the signatures of a layer. A dual belongs to at most one cluster."""

    def __init__(
        self,
        signatures: Signatures,
        judge: Callable[[DualCluster], ClusterStatus],
        settings: SignatureSettings,
        mend: bool,
    ) -> None:
        self.settings, self._mend = settings, mend
        self._shortlist, self._partners = Shortlist(signatures), settings.partners
        self._signatures = signatures
        self._judge = judge
        self._positions = signatures.constraints[:, -1].contiguous()
        self._lengths = self._positions.square().sum(1)
        self._free = torch.ones_like(signatures.dual, dtype=torch.bool)
        self._untried = self._free.clone()
        # Three times its degrees of freedom, plus room for a row with weights far above the prior's.
        self._limit = 30 + 3 * signatures.constraints.shape[1]
        self.clusters: list[DualCluster] = []
        self.tentative: list[DualCluster] = []

    def resume(self, groups: Sequence[Tensor]) -> None:
        """Grow the clusters of an earlier round again."""
        for members in groups:
            if len(members := members[self._free[members]]) >= 2:
                self._adopt(members)

    def discover(self, order: Tensor) -> None:
        """Seed clusters from the duals that are still free, taken in the given order."""
        for _ in range(self.settings.max_seeds // self.settings.seed_batch):
            seeds, others = (
                order[(self._free & self._untried)[order]][: self.settings.seed_batch],
                where(self._free),
            )
            if not len(seeds) or len(others) < 2:
                return
            self._untried[seeds] = False
            candidates = self._shortlist.partners(seeds, others, self._partners)
            posterior = row_posterior(self._signatures.constraints[seeds], self._signatures.plane[seeds, 1])
            evidence = self._evidence(posterior.row[:, None], posterior.spread[:, None], candidates)
            evidence[candidates == seeds[:, None]] = 0
            spent = torch.zeros_like(self._free)
            for index in where(evidence.amax(1) > self.settings.min_evidence).tolist():
                ranked = evidence[index].argsort(descending=True)
                matches = candidates[index, ranked[evidence[index, ranked] > self.settings.min_evidence]]
                matches = matches[self._free[matches]]
                if self._free[seeds[index]] and not spent[seeds[index]] and len(matches):
                    spent[self._adopt(torch.stack([seeds[index], matches[0]]))] = True
            self._untried &= ~spent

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
                evidence[chi_square > self.settings.merge_limit * self._limit] = 0
                grown = None
                # One at a time, since two pieces can each fit the whole and not each other.
                matches = others[evidence.argsort(descending=True)][
                    : int((evidence > 2 * self.settings.min_evidence).sum())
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

    def _pieces(self) -> list[DualCluster]:
        """The tentative clusters, largest first, that share no dual with a solid or a larger one."""
        taken = ~self._free
        pieces: list[DualCluster] = []
        for cluster in sorted(self.tentative, key=lambda cluster: -len(cluster.members)):
            if taken[cluster.members].double().mean() < 0.5 and len(pieces) < self.settings.max_pieces:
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
        chi_square = (self._signatures.constraints[cluster.members] @ cluster.row).square().sum(1)
        chi_square = chi_square * self._signatures.sharpening(cluster.row, cluster.members)
        fits = chi_square <= max(self._limit, float(chi_square.max()) / 4)
        return fits & self._is_visible(cluster.row, cluster.members)

    def _file(self, cluster: DualCluster) -> None:
        """Keep the cluster as solid or as tentative, unless it is false."""
        status = self._judge(cluster)
        if (
            status is ClusterStatus.FALSE
            and self._mend
            and len(cluster.members) >= self.settings.worth_mending
        ):
            cluster = self._mended(cluster)
            status = self._judge(cluster)
        if status is ClusterStatus.SOLID:
            self._free[cluster.members] = False
            self.clusters.append(cluster)
        elif status is ClusterStatus.TENTATIVE:
            self.tentative.append(cluster)

    def _mended(self, cluster: DualCluster) -> DualCluster:
        """Solve the cluster again without the few members that no other vouches for.

        One dual of another neuron can slip in on weights that were still unknown, and then sets them wrong.
        """
        leverage = (self._signatures.constraints[cluster.members] @ cluster.spread).square().sum((1, 2))
        kept = leverage.argsort()[: len(leverage) - len(leverage) // 8].sort().values
        return self._solve(cluster.members[kept])

    def _solve(self, members: Tensor) -> DualCluster:
        """Estimate the row that the duals `members` share."""
        signatures = self._signatures
        planes = members
        if len(members) > self.settings.planes_per_solve:
            # Keep the most informative ones, and for each coordinate the one that sees it best.
            best = signatures.information[members].topk(self.settings.planes_per_solve // 2).indices
            widest = signatures.constraints[members, :-1].norm(dim=1).argmax(0)
            planes = members[torch.cat([best, widest]).unique()]
        positions = self._positions[members] * signatures.sharpness[members, None]
        constraints = torch.cat([signatures.constraints[planes, :-1].flatten(0, 1), positions])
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
        possible = self._free & (misses < SURE**2 * (self._lengths * spread.square().sum() + 1))
        duals = where(possible.index_fill_(0, cluster.members, False))
        if not len(duals):
            return duals
        doubt = (self._positions[duals] @ spread).square_().sum(1) + 1
        near = (misses[duals] < SURE**2 * doubt) & self._is_visible(cluster.row, duals)
        duals, doubt = duals[near], doubt[near]
        sharp = doubt < self.settings.sharp**2
        candidates, vague, doubt = duals[sharp], duals[~sharp], doubt[~sharp]
        if len(vague) > 3 * self._partners:
            likeness = self._shortlist.likeness(cluster.row, (spread.norm(dim=1) < 0.5).double())
            likely = likeness[vague].topk(2 * self._partners, largest=False).indices
            vague = vague[torch.cat([likely, doubt.topk(self._partners, largest=False).indices]).unique()]
        candidates = torch.cat([candidates, vague])
        if not len(candidates):
            return candidates
        return candidates[self._evidence(cluster.row, spread, candidates) > self.settings.min_evidence]

    def _is_visible(self, row: Tensor, duals: Tensor) -> Tensor:
        """Whether the row's gradient at each dual is long enough to have made its bend."""
        return (self._signatures.plane[duals] @ row).norm(dim=1) > self._signatures.faint[duals]

    def _evidence(self, row: Tensor, spread: Tensor, candidates: Tensor) -> Tensor:
        """The log Bayes factor for each candidate being of this row rather than of a random one."""
        chi_square, absorbed = misfit(row, spread, self._signatures.constraints[candidates])
        chi_square = chi_square * self._signatures.sharpening(row, candidates).clamp_max(1)
        evidence = self._signatures.information[candidates] - absorbed - chi_square / 2
        return torch.where(chi_square < self._limit, evidence, 0.0).nan_to_num(0.0)


class Shortlist:
    """A cheap guess at which duals share a neuron, so that the exact test sees only a few pairs.

    It scores a pair by how nearly their planes meet on the coordinates that both see. That is exact where the
    layers below have full rank, and a fair guess elsewhere. It needs only matrix products: a lifted plane is
    zero outside its support, so every masked inner product is a plain one.
    """

    def __init__(self, signatures: Signatures) -> None:
        self._half_angle = signatures.half_angle
        self._mean, self._bend = signatures.lifted.unbind(1)
        self._support = (self._bend != 0).double()
        self._squares = torch.stack([self._mean**2, self._mean * self._bend, self._bend**2])

    def partners(self, seeds: Tensor, others: Tensor, count: int) -> Tensor:
        """The `count` likeliest partners among the `others` for each of the `seeds`: (seeds, count)."""
        # m and b are a plane's mean and bend. Lower case belongs to the seed, upper case to the other.
        mm, mb, bb = self._squares[:, seeds] @ self._support[others].T
        MM, MB, BB = self._support[seeds] @ self._squares[:, others].mT
        ours = torch.stack([self._mean[seeds], self._bend[seeds]])
        (mM, bM), (mB, bB) = ours @ self._mean[others].T, ours @ self._bend[others].T

        # Take the other's plane out of the seed's, one direction after the other.
        ratio = MB / (MM + TINY)
        BB, mB, bB = BB - ratio * MB + TINY, mB - ratio * mM, bB - ratio * bM
        left_mm = mm - mM * mM / (MM + TINY) - mB * mB / BB
        left_mb = mb - mM * bM / (MM + TINY) - mB * bB / BB
        left_bb = bb - bM * bM / (MM + TINY) - bB * bB / BB
        mix = -left_mb / left_mm  # the row bend + mix * mean comes closest
        miss = (left_bb + mix * left_mb) / (bb + mix * (2 * mb + mix * mm))

        spare = (self._support[seeds] @ self._support[others].T - FREE_COORDINATES).clamp_min(0)
        score = (spare * miss.clamp(1e-14, 1).log()).nan_to_num(0.0)
        void = along_a_normal(mix, torch.ones_like(mix), self._half_angle[seeds, None]) | (
            seeds[:, None] == others
        )
        return others[score.masked_fill(void, torch.inf).topk(min(count, len(others)), largest=False).indices]

    def likeness(self, row: Tensor, known: Tensor) -> Tensor:
        """Score every dual against a row that is `known` on some coordinates: (n,), lower for likelier."""
        mm, mb, bb = self._squares @ known
        m, b = self._mean @ (row * known), self._bend @ (row * known)
        inside = (bb * m * m - 2 * mb * m * b + mm * b * b) / (mm * bb - mb * mb)
        miss = 1 - inside / (self._support @ (row * row * known))
        spare = (self._support @ known - FREE_COORDINATES + 1).clamp_min(0)
        return (spare * miss.clamp(1e-14, 1).log()).nan_to_num(0.0)
