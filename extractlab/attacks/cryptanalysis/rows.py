"""The rows of one layer, up to sign: cluster the duals, and throw out what only passes for a neuron."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import unit, where
from extractlab.attacks.cryptanalysis.clustering import Cluster, Clustering, Verdict
from extractlab.attacks.cryptanalysis.prefix import SURE, Layer, with_bias
from extractlab.attacks.cryptanalysis.signatures import Signatures

# A true neuron bends the boundary wherever it switches, so it switches inside a segment only when the bend is
# too faint to see. That is rare in float64, and common with a noisy oracle.
CROSSINGS_PER_DUAL, NOISY_CROSSINGS_PER_DUAL = 0.06, 1.0
OVERSHOOT = 0.25
NOISY_MEMBERS = 4  # with a noisy oracle, fewer duals can match by chance
ROWS_PER_SWITCH = 7
MANY = 24  # duals. A cluster this large in few regions is a rare neuron rather than a piece of a deeper one
FREQUENT = 8  # duals, from which on a cluster is unlikely to be a piece of a deeper neuron
# A true row's duals lie on both sides of at least this share of the rows that random duals would.
STRADDLED = 0.25
SHARED = 0.2  # a cluster that has this share of its duals in common with a larger one is part of it
FAINTEST = 0.03
# The duals of a true row differ in the other neurons about as much as any duals do. With noise, a deeper
# neuron can pass for flat across faint neurons, but its duals then differ by less than this share of that.
MIN_DIVERSITY = 0.3
# A row is known at a point if its error there is under this share of its typical value.
KNOWN = 0.02
MOST_LENIENCE = 8.0  # a faint neuron's row is less precise, and matters less by as much
SAMPLE = 512  # segments on which that is judged
MIN_COVERAGE = 0.5  # the share of the boundary on which a row must be known
# Imprecise duals of a neuron of the layer below give a row that reads that one feature.
UNIT_VECTOR = 0.9995
DUPLICATE, NOISY_DUPLICATE = 0.9999, 0.99  # the cosine above which two rows are one neuron


@dataclass(frozen=True)
class Rows:
    layer: Layer
    members: tuple[Tensor, ...]  # for each row, the numbers of its duals
    strength: (
        Tensor  # (n,) how sharply each bends the boundary, relative to the layer's usual bend; at most 1
    )

    def weighed(self) -> "Rows":
        """Each row scaled by its strength. The next layer reads a faint neuron with small weights, so this
        keeps them near 1 too, and keeps a faint neuron's larger errors from counting for more than they
        matter."""
        rows, spread = (
            self.layer.rows * self.strength[:, None],
            self.layer.spread * self.strength[:, None, None],
        )
        return Rows(Layer(rows, spread), self.members, torch.ones_like(self.strength))

    def first(self, count: int) -> "Rows":
        return Rows(
            Layer(self.layer.rows[:count], self.layer.spread[:count]),
            self.members[:count],
            self.strength[:count],
        )


def find_rows(
    signatures: Signatures,
    ends: Tensor,
    earlier: Sequence[Tensor],
    seeds: Tensor,
    *,
    first: bool,
    noisy: bool,
    partners: int,
    stacked: bool = False,
) -> tuple[Rows, int]:
    """Grow the `earlier` clusters, then try the `seeds`, each among `partners` candidates.

    `ends` holds the features at both ends of the flat segments, (2, s, m). Returns the rows, and how many
    of them are known well enough to build on. The tentative ones follow those, largest first.

    `stacked` says that a layer below passes its inputs through. Rows then keep many unknown weights, on which
    foreign duals and pieces of deeper neurons get in.
    """
    ends = with_bias(ends)
    usual = signatures.half_angle.median()

    def judge(cluster: Cluster) -> Verdict:
        faintness = float((usual / signatures.half_angle[cluster.members].median()).clamp(1, MOST_LENIENCE))
        return _judge(cluster, ends, first, noisy, faintness if noisy else 1.0)

    clustering = Clustering(signatures, judge, partners, mend=stacked)
    clustering.resume([_positions(members, signatures.dual) for members in earlier])
    clustering.discover(seeds)
    clustering.merge()
    solid = _distinct(clustering.clusters, ends[0, : 2 * SAMPLE], noisy)
    solid = _diverse(solid, signatures) if noisy and len(solid) > 8 else solid
    others = torch.stack([cluster.row for cluster in solid]) if len(solid) > 2 else None
    taken = torch.zeros_like(signatures.dual, dtype=torch.bool)
    kept: tuple[list[Cluster], list[Cluster]] = ([], [])
    tentative = sorted(clustering.tentative, key=lambda cluster: -len(cluster.members))
    # A partly known row can seem to switch where it is unknown, so tentative clusters must span more regions.
    needs = (1, 1 + len(solid) // ROWS_PER_SWITCH)
    for group, clusters, need in zip(kept, (solid, tentative), needs, strict=True):
        for cluster in clusters:
            shared = taken[cluster.members]
            if shared.double().mean() < SHARED and (
                others is None
                or _switches(cluster, others, signatures) >= (need if len(cluster.members) < MANY else 1)
            ):
                taken[cluster.members] = True
                group.append(replace(cluster, members=cluster.members[~shared]))
    tentative = _without_pieces(*kept, signatures) if stacked else kept[1]
    return _rows([*kept[0], *tentative], signatures), len(kept[0])


def _without_pieces(solid: list[Cluster], tentative: list[Cluster], signatures: Signatures) -> list[Cluster]:
    """Where few rows are solid, the frequent tentative ones help to tell pieces of deeper neurons too."""
    frequent = [cluster for cluster in (*solid, *tentative) if len(cluster.members) >= FREQUENT]
    if not frequent:
        return tentative
    rows = torch.stack([cluster.row for cluster in frequent])
    on = (signatures.constraints[:, -1] @ rows.T > 0).double().mean(0)

    def is_piece(cluster: Cluster) -> bool:
        count = len(cluster.members)
        by_chance = float((1 - on**count - (1 - on) ** count).sum()) - 1  # less the row itself
        return FREQUENT <= count < MANY and _switches(cluster, rows, signatures) < STRADDLED * by_chance

    return [cluster for cluster in tentative if not is_piece(cluster)]


def _rows(clusters: list[Cluster], signatures: Signatures) -> Rows:
    size = signatures.plane.shape[2]
    rows, spread = (
        signatures.plane.new_zeros(len(clusters), size),
        signatures.plane.new_zeros(len(clusters), size, size),
    )
    for index, cluster in enumerate(clusters):
        # Gradients of length about 1 keep the next layer's prior and its errors on one scale.
        length = (signatures.plane[cluster.members] @ cluster.row).norm(dim=1).mean()
        rows[index], spread[index] = cluster.row / length, cluster.spread / length
    return Rows(
        Layer(rows, spread),
        tuple(signatures.dual[c.members] for c in clusters),
        _strengths(clusters, signatures),
    )


def _strengths(clusters: list[Cluster], signatures: Signatures) -> Tensor:
    angles = signatures.half_angle.new_tensor(
        [float(signatures.half_angle[c.members].median()) for c in clusters]
    )
    return (angles / angles.quantile(0.6)).clamp(FAINTEST, 1) if clusters else angles


def _positions(members: Tensor, numbers: Tensor) -> Tensor:
    """Where the `members` stand in the ascending `numbers`. Those that are absent are left out."""
    found = torch.searchsorted(numbers, members).clamp_max(len(numbers) - 1)
    return found[numbers[found] == members]


def _judge(cluster: Cluster, ends: Tensor, first: bool, noisy: bool, lenience: float) -> Verdict:
    values = ends @ cluster.row
    # A faint bend is noticed late, so a segment may end just past its own neuron.
    changes = where((values[0] * values[1] < 0) & (values[1].abs() > OVERSHOOT * values[0].abs()))
    errors = (ends[:, changes] @ cluster.spread).norm(dim=2)
    crosses = (
        (values[:, changes].abs() > 2 * SURE * errors) & (errors < KNOWN * ends[:, changes].norm(dim=2))
    ).all(0)
    sample = ends[0, :SAMPLE]
    known = (sample @ cluster.spread).norm(dim=1) < KNOWN * lenience * sample.norm(dim=1)
    if crosses.sum() > (NOISY_CROSSINGS_PER_DUAL if noisy else CROSSINGS_PER_DUAL) * len(cluster.members):
        return Verdict.FALSE
    if not first and unit(cluster.row).abs()[:-1].max() > UNIT_VECTOR:
        return Verdict.FALSE
    solid = known.double().mean() >= MIN_COVERAGE and len(cluster.members) >= (NOISY_MEMBERS if noisy else 2)
    return Verdict.SOLID if solid else Verdict.TENTATIVE


def _distinct(clusters: list[Cluster], features: Tensor, noisy: bool) -> list[Cluster]:
    """Of two clusters of one neuron, keep the larger: a duplicate row would stall the next layer."""
    if not clusters:
        return clusters
    values = torch.stack([features @ cluster.row for cluster in clusters])
    errors = torch.stack([(features @ cluster.spread).norm(dim=1) for cluster in clusters])
    known = (errors < KNOWN * (MOST_LENIENCE if noisy else 1) * features.norm(dim=1)).double()
    values = values * known / features.norm(dim=1)
    energy = values.square() @ known.T
    same = (values @ values.T).abs() > (NOISY_DUPLICATE if noisy else DUPLICATE) * (energy * energy.T).sqrt()
    kept: list[int] = []
    for index in sorted(range(len(clusters)), key=lambda index: -len(clusters[index].members)):
        if not same[index, kept].any():
            kept.append(index)
    return [clusters[index] for index in sorted(kept)]


def _diverse(clusters: list[Cluster], signatures: Signatures) -> list[Cluster]:
    """With noise the crossing test is blunt, so deeper neurons are told by their few and similar duals."""
    rows, strengths = torch.stack([cluster.row for cluster in clusters]), _strengths(clusters, signatures)
    counts = rows.new_tensor([len(cluster.members) for cluster in clusters])
    spreads = torch.stack(
        [(signatures.constraints[c.members, -1] @ rows.T > 0).double().var(0) for c in clusters]
    )
    diversity = spreads.fill_diagonal_(0) @ (strengths.square() * counts)
    # A faint neuron's bends often go unseen, so it is excused for having few duals.
    keep = (counts >= MIN_DIVERSITY * counts.quantile(0.7)) | (strengths < MIN_DIVERSITY)
    keep &= diversity >= MIN_DIVERSITY * diversity.quantile(0.7)
    return [cluster for cluster, kept in zip(clusters, keep.tolist(), strict=True) if kept]


def _switches(cluster: Cluster, rows: Tensor, signatures: Signatures) -> int:
    """Across how many of the layer's other `rows` the cluster stays flat.

    Within one linear region of this layer, a deeper neuron looks just like one of this layer.
    """
    values = signatures.constraints[cluster.members, -1] @ rows.T
    return int(((values > 4 * SURE).any(0) & (values < -4 * SURE).any(0)).sum())
