"""Sharing the clustering of a wide layer among workers.

A task grows some of the last round's clusters, or tries some seeds, as if nobody else did. The driver then
files what the tasks found in their order, so a neuron that two of them found is kept once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.signatures.clustering import Clustering, ClusteringProblem, DualCluster
from extractlab.attacks.cryptanalysis.workers import Workers
from extractlab.models.training import one_thread


@dataclass(frozen=True)
class ClusteringTask:
    free: Tensor  # (n,) bool: the duals that it may take
    groups: Sequence[Tensor]  # the members of clusters to grow again
    seeds: Tensor


@dataclass(frozen=True)
class FoundClusters:
    solid: list[DualCluster]
    tentative: list[DualCluster]
    untried: Tensor  # (n,) bool


def cluster(
    problem: ClusteringProblem, earlier: Sequence[Tensor], order: Tensor, workers: Workers
) -> Clustering:
    """Grow the `earlier` clusters, try seeds in this `order`, and merge the pieces."""
    clustering, settings, jacobian = Clustering(problem), problem.settings, problem.signatures.jacobian
    if max(jacobian.rank, jacobian.features) <= settings.shared_from:
        clustering.resume(earlier)
        clustering.discover(order)
    else:
        _file(clustering, workers.compute(_run, problem, _resuming(clustering, earlier, order[:0])))
        left, tasks = settings.max_seeds, settings.first_seed_tasks
        while len(seeds := clustering.next_seeds(order, min(left, tasks * settings.seeds_per_task))):
            shares = seeds.split(settings.seeds_per_task)
            wave = [ClusteringTask(clustering.free, (), share.clone()) for share in shares]
            _file(clustering, workers.compute(_run, problem, wave))
            left, tasks = left - len(seeds), 2 * tasks
    clustering.merge()
    return clustering


def _resuming(clustering: Clustering, earlier: Sequence[Tensor], no_seeds: Tensor) -> list[ClusteringTask]:
    """Tasks that grow the clusters again. A large cluster's members are left to its own task."""
    unclaimed, size, tasks = clustering.free.clone(), clustering.settings.clusters_per_task, []
    for members in earlier:
        unclaimed[members] &= len(members) < clustering.settings.claiming
    for start in range(0, len(earlier), size):
        groups = [members.clone() for members in earlier[start : start + size]]
        tasks.append(ClusteringTask(unclaimed.index_fill(0, torch.cat(groups), True), groups, no_seeds))
    return tasks


@one_thread()
def _run(problem: ClusteringProblem, task: ClusteringTask) -> FoundClusters:
    clustering = Clustering(problem, task.free)
    clustering.resume(task.groups)
    clustering.discover(task.seeds)
    clustering.untried[task.seeds] = False
    return FoundClusters(clustering.clusters, clustering.tentative, clustering.untried)


def _file(clustering: Clustering, shares: Sequence[FoundClusters]) -> None:
    """Keep each solid cluster unless an earlier one has half of its duals."""
    for share in shares:
        clustering.untried &= share.untried
        for found in share.solid:
            own = found.members[clustering.free[found.members]]
            if 2 * len(own) > len(found.members):
                clustering.free[own] = False
                clustering.clusters.append(replace(found, members=own))
        clustering.tentative += share.tentative
