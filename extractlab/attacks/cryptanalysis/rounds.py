"""One round: walk to more dual points, recover the layers from all so far, and record the progress."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis import stopping
from extractlab.attacks.cryptanalysis.boundary.duals import Observations
from extractlab.attacks.cryptanalysis.boundary.known_neurons import KnownNeurons
from extractlab.attacks.cryptanalysis.boundary.subspace import is_rough
from extractlab.attacks.cryptanalysis.boundary.targeting import targeted_starts
from extractlab.attacks.cryptanalysis.boundary.walk import SearchSpace, WalkTask, walk
from extractlab.attacks.cryptanalysis.context import ExtractionContext, RandomStream
from extractlab.attacks.cryptanalysis.cross_layer.missing_rows import with_missing_rows
from extractlab.attacks.cryptanalysis.layers.geometry import Geometry
from extractlab.attacks.cryptanalysis.layers.recovery import RecoveryOptions, recover_layers
from extractlab.attacks.cryptanalysis.prefix import Prefix, with_bias
from extractlab.attacks.cryptanalysis.settings import RoundSettings
from extractlab.attacks.cryptanalysis.signs.search import EpochResult, ReplicaEpoch, SignProblem, anneal
from extractlab.attacks.cryptanalysis.state import ExtractionState
from extractlab.executor import Role
from extractlab.models.training import one_thread


@one_thread()
def collect_duals(
    context: ExtractionContext, state: ExtractionState, geometry: Geometry
) -> ExtractionState | None:
    """Run the next round's walks, and add what they observe. None if the budget has no room for them."""
    with context.stage("dual points"):
        known_neurons = _known_neurons(context, state, geometry)
    tasks, costs = _tasks(context, state, geometry)
    share = context.spare(context.copy_reserve, sum(costs)) / sum(costs)
    # Short of queries, fewer walkers go the whole way, rather than all of them a step or two.
    tasks, limits = [_thinned(task, min(1, 3 * share)) for task in tasks], [int(share * x) for x in costs]
    if share < 0.02 or min(limits) < context.settings.rounds.smallest_task:
        return None
    context.progress(f"Round {state.counters.round + 1}: walking along the boundary in {len(tasks)} tasks")
    with context.stage("dual points", context.copy_reserve):
        shared = (
            _search_space(state, geometry, context.settings.rounds),
            known_neurons,
            context.settings.walk,
        )
        walked = context.workers.ask(walk, shared, tasks, context.view.oracle, limits)
    observations = Observations.join([state.observations, *walked])
    retired = torch.nn.functional.pad(
        _retired(state, geometry, context.settings.rounds), (0, len(observations.duals) - len(state.retired))
    )
    counters = state.counters
    counters = replace(
        counters, round=counters.round + 1, judged=False, effort=counters.stalls + counters.attempts
    )
    return replace(
        state,
        observations=observations,
        retired=retired,
        caches=geometry.caches,
        wrong=state.wrong[torch.arange(len(state.wrong)).flip(0)],  # the next round takes the others first
        counters=counters,
    )


def read_layers(context: ExtractionContext, state: ExtractionState, last: bool = False) -> Geometry:
    """Recover the layers from all duals so far. `last` says that no more will come."""

    def run(problem: SignProblem, replicas: Sequence[ReplicaEpoch]) -> list[EpochResult]:
        with context.stage("signs"):
            return context.executor.map(anneal, problem, replicas, role=Role("sign replica", len(replicas)))

    def progress(text: str) -> None:
        context.progress(f"Round {state.counters.round}: {text}")

    key = context.key(RandomStream.GEOMETRY, state.counters.round)
    effort, noisy = state.counters.effort, state.space.precision.is_noisy
    options = RecoveryOptions(run, context.workers, progress, key, effort, noisy, last)
    with context.stage("signatures"):
        return recover_layers(state.observations, state.retired, state.caches, options, context.settings)


def with_output_layer(context: ExtractionContext, state: ExtractionState, geometry: Geometry) -> Geometry:
    """The last round's geometry, read again if it has no output layer on much of the boundary.

    Every layer is then tried as the last one. The result has no `head` if none comes close.
    """
    broad = context.settings.layers.broad_coverage
    if geometry.head is not None and geometry.hidden_layers[-1].coverage >= broad:
        return geometry
    final = read_layers(context, replace(state, caches=geometry.caches), last=True)
    return final if final.head is not None else final.rough or geometry


@one_thread()
def record_progress(
    context: ExtractionContext, state: ExtractionState, geometry: Geometry
) -> ExtractionState:
    """Count the round as a stall unless it gained, or showed that walkers should start further out."""
    counters = state.counters
    far = counters.far or _is_lopsided(context, state, geometry)
    progress = stopping.is_progress(state, geometry, context.settings.stopping) or far != counters.far
    stalls, record = 0 if progress else counters.stalls + 1, max(counters.record, geometry.score)
    return replace(state, counters=replace(counters, judged=True, far=far, stalls=stalls, record=record))


def _known_neurons(context: ExtractionContext, state: ExtractionState, geometry: Geometry) -> KnownNeurons:
    """What walkers are told. While the first layer lacks rows, they get the span of those."""
    known, settings = geometry.known_neurons(context.settings.walk), context.settings
    if known.complete or len(geometry.hidden_layers) != 1 or not state.space.precision.is_float64:
        return known
    first, segments = (
        geometry.hidden_layers[0].layer,
        state.observations.segments[-settings.layers.max_segments :],
    )
    whole = None if first.persistent else with_missing_rows(first, segments, settings.persistent)
    return known if whole is None else KnownNeurons(Prefix((whole,)), known.tentative, 1)


def _search_space(state: ExtractionState, geometry: Geometry, settings: RoundSettings) -> SearchSpace:
    """The space with the precision that this round's normals get."""
    space, counters = state.space, state.counters
    # Under Leaky ReLU no neuron is ever off, so its signs rest on fine differences between normals.
    if geometry.slope or len(geometry.hidden_layers) > settings.coarse_depth:
        return space
    wide = space.basis.shape[1] > settings.coarse_rank
    hardships = counters.stalls + counters.attempts + (counters.far or wide)
    error = max(space.precision.wanted_error, settings.coarse_error / settings.refining**hardships)
    return replace(space, precision=replace(space.precision, wanted_error=error))


def _tasks(
    context: ExtractionContext, state: ExtractionState, geometry: Geometry
) -> tuple[list[WalkTask], list[int]]:
    """The round's walks, and the queries that each may need."""
    counters, settings, walking = state.counters, context.settings.rounds, context.settings.walk
    # The most that one step can cost: a normal sought in each of three spaces, and the searches around it.
    step_cost = 80 * state.space.basis.shape[1] + 400
    # A layer's rows need more duals each, and are more in number, the wider it is.
    widest = geometry.widest
    approach = walking.targeted_steps * max(0, widest - walking.narrow) // walking.narrow
    growth = settings.growth * (1 + counters.stalls / 4) * len(state.observations.segments) / settings.steps
    if stopping.lacks_only_rare_neurons(state, geometry, context.settings.stopping):
        growth = 0  # walkers that start at random would seldom meet them
    walkers = max(settings.fewest_walkers, int(settings.walkers_per_neuron * widest), int(growth))
    room = stopping.max_duals(state, geometry, context.settings)
    walkers = min(walkers, max(2, room // (4 * settings.steps)))
    with context.stage("dual points"):
        chase = state.space.precision.is_float64 and (counters.stalls > 0 or geometry.head is not None)
        draws = context.draws(RandomStream.TARGETING, counters.round)
        targeted = targeted_starts(
            state.observations, geometry, state.space, state.wrong, walkers, chase, draws, walking
        )
    count = min(settings.most_tasks, -(-walkers // _walkers_per_task(context, state)))
    scales = settings.far_scales if counters.far else settings.near_scales
    confined = is_rough(state.space.frame, state.space.basis.shape[1], context.settings.subspace)
    tasks, costs = [], []
    for index, rows in enumerate(torch.arange(len(targeted))[i::count] for i in range(count)):
        own, key = targeted[rows], context.key(RandomStream.WALK, counters.round, index)
        steps = walkers // count * (settings.steps + 1) + len(own) * (walking.targeted_steps + 1)
        tasks.append(WalkTask(key, walkers // count, settings.steps, scales, own, confined, approach))
        costs.append(steps * step_cost // 2)
    return tasks, costs


def _walkers_per_task(context: ExtractionContext, state: ExtractionState) -> int:
    settings, basis = context.settings.rounds, state.space.basis
    if basis.is_cpu and not context.executor.has_gpus:
        sizes = settings.task_numbers // basis.numel(), settings.task_squares // basis.shape[1] ** 2
        return max(1, min(settings.most_walkers, *sizes))
    return max(1, settings.gpu_task_numbers // basis.numel())


def _thinned(task: WalkTask, share: float) -> WalkTask:
    targeted = task.targeted and task.targeted[: int(share * len(task.targeted))]
    return replace(task, walkers=max(min(2, task.walkers), int(share * task.walkers)), targeted=targeted)


def _retired(state: ExtractionState, geometry: Geometry, settings: RoundSettings) -> Tensor:
    """Which duals need not be read again, (duals,) bool: the surplus of rows that have enough."""
    retired = state.retired.clone()
    for hidden in geometry.hidden_layers:
        kept = min(settings.kept_duals, hidden.layer.rows.shape[1]) + settings.spare_duals
        known = torch.linalg.vector_norm(hidden.rows.layer.spread, dim=(1, 2)) < settings.known_error
        for members, is_known in zip(hidden.cache.members, known, strict=False):
            retired[members[kept:]] = state.observations.duals.inferred[members[kept:]] | is_known
    return retired


def _is_lopsided(context: ExtractionContext, state: ExtractionState, geometry: Geometry) -> bool:
    """Whether some well-known neuron is on the same side for most random inputs."""
    points = context.view.frame.reference(1024, context.draws(RandomStream.GEOMETRY)) @ state.space.basis
    layers = geometry.prefix.layers
    for depth, layer in enumerate(layers):
        features = with_bias(Prefix(layers[:depth], geometry.slope).features(points))
        on = (features @ layer.rows[: layer.switching].T > 0).double().mean(0)
        whole = layer.spread[: layer.switching].norm(dim=2).amax(1) < 1e-2
        members = geometry.hidden_layers[depth].rows.members[: layer.switching]
        tested = whole.new_tensor([len(duals) > 2 for duals in members])  # two duals can match by chance
        if ((on - 0.5).abs()[whole & tested] > 0.5 - context.settings.rounds.lopsided).any():
            return True
        if not whole.all():
            break
    return False
