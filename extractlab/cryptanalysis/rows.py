"""The rows of one layer, up to sign: cluster the duals, and throw out what only passes for a neuron."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from extractlab.cryptanalysis.arrays import unit, where
from extractlab.cryptanalysis.clustering import Cluster, Clustering
from extractlab.cryptanalysis.prefix import SURE, Layer, with_bias
from extractlab.cryptanalysis.signatures import Signatures

# A true neuron bends the boundary wherever it switches, so it hardly ever switches inside a segment.
MAX_CROSSINGS_PER_DUAL = 0.3
# A row is known at a point if its error there is under this share of its typical value.
KNOWN = 0.02
MIN_COVERAGE = 0.5  # the share of the boundary on which a row must be known
# Imprecise duals of a neuron of the layer below give a row that reads that one feature.
UNIT_VECTOR = 0.9995
DUPLICATE = 0.9999  # the cosine above which two rows are one neuron


@dataclass(frozen=True)
class Rows:
    layer: Layer
    members: tuple[Tensor, ...]  # for each row, the numbers of its duals


def find_rows(
    signatures: Signatures, ends: Tensor, earlier: Sequence[Tensor], *, first: bool, partners: int, seek: bool
) -> Rows | None:
    """Grow the `earlier` clusters, and if `seek`, look for new ones among `partners` candidates per dual.

    `ends` holds the features at both ends of the flat segments, (2, s, m).
    """
    ends = with_bias(ends)
    clustering = Clustering(signatures, lambda cluster: _is_plausible(cluster, ends, first), partners)
    clustering.resume([_positions(members, signatures.dual) for members in earlier])
    if seek:
        clustering.discover()
    clusters = _spanning_regions(_distinct(clustering.clusters, ends[0]), signatures)
    if not clusters:
        return None
    rows = torch.stack([cluster.row for cluster in clusters])
    # Gradients of length about 1 keep the next layer's prior and its errors on one scale.
    lengths = torch.stack([(signatures.plane[c.members] @ c.row).norm(dim=1).mean() for c in clusters])
    spread = torch.stack([cluster.spread for cluster in clusters])
    layer = Layer(rows / lengths[:, None], spread / lengths[:, None, None])
    return Rows(layer, tuple(signatures.dual[cluster.members] for cluster in clusters))


def _positions(members: Tensor, numbers: Tensor) -> Tensor:
    """Where the `members` stand in the ascending `numbers`. Those that are absent are left out."""
    found = torch.searchsorted(numbers, members).clamp_max(len(numbers) - 1)
    return found[numbers[found] == members]


def _is_plausible(cluster: Cluster, ends: Tensor, first: bool) -> bool:
    values, errors = ends @ cluster.row, (ends @ cluster.spread).norm(dim=2)
    known = (errors < KNOWN * ends.norm(dim=2)).all(0)
    crosses = known & (values[0] * values[1] < 0) & (values.abs() > SURE * errors).all(0)
    if known.double().mean() < MIN_COVERAGE or crosses.sum() > MAX_CROSSINGS_PER_DUAL * len(cluster.members):
        return False
    return first or bool(unit(cluster.row).abs()[:-1].max() < UNIT_VECTOR)


def _distinct(clusters: list[Cluster], features: Tensor) -> list[Cluster]:
    """Of two clusters of one neuron, keep the larger: a duplicate row would stall the next layer."""
    if not clusters:
        return clusters
    values = torch.stack([features @ cluster.row for cluster in clusters])
    errors = torch.stack([(features @ cluster.spread).norm(dim=1) for cluster in clusters])
    known = (errors < KNOWN * features.norm(dim=1)).double()
    values = values * known / features.norm(dim=1)
    energy = values.square() @ known.T
    same = (values @ values.T).abs() > DUPLICATE * (energy * energy.T).sqrt()
    kept: list[int] = []
    for index in sorted(range(len(clusters)), key=lambda index: -len(clusters[index].members)):
        if not same[index, kept].any():
            kept.append(index)
    return [clusters[index] for index in sorted(kept)]


def _spanning_regions(clusters: list[Cluster], signatures: Signatures) -> list[Cluster]:
    """Keep the rows that stay flat across a switch of another row.

    Within one linear region of this layer, a deeper neuron looks just like one of this layer.
    """
    if len(clusters) < 3:
        return clusters
    rows = torch.stack([cluster.row for cluster in clusters])
    kept = []
    for index, cluster in enumerate(clusters):
        values = signatures.constraints[cluster.members, -1] @ rows.T
        switches = (values > SURE).any(0) & (values < -SURE).any(0)
        if (where(switches) != index).any():
            kept.append(cluster)
    return kept
