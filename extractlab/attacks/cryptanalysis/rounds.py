"""One round: walk, read the layers from all duals so far, and judge whether that was progress."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.context import Context, Stream
from extractlab.attacks.cryptanalysis.descent import Options, recover
from extractlab.attacks.cryptanalysis.duals import Findings
from extractlab.attacks.cryptanalysis.geometry import Geometry
from extractlab.attacks.cryptanalysis.prefix import Prefix, with_bias
from extractlab.attacks.cryptanalysis.signs import Annealed, Replica, SignProblem, anneal
from extractlab.attacks.cryptanalysis.state import State
from extractlab.attacks.cryptanalysis.steering import aim
from extractlab.attacks.cryptanalysis.stratum import capacity
from extractlab.attacks.cryptanalysis.walk import AIMED_STEPS, WalkTask, walk
from extractlab.executor import Role

WALKER = Role("dual-point worker")
NEAR = (1.0, 3.0)
FAR = (1.0, 3.0, 10.0, 30.0)  # many neurons that never switch near the data switch far out
# A neuron whose rarer side has less than this share of inputs suggests that others are rarer still.
LOPSIDED = 0.25
STEPS = 12
FEWEST_WALKERS, MOST_WALKERS = 32, 64  # per task: fewer waste the oracle's batches, more share out badly
# Per round, as a share of all so far. Reading the duals again and again then stays a bounded share of the
# time.
GROWTH = 0.1
SMALLEST_TASK = 1000  # queries; less buys no normal
KEPT_PER_WEIGHT = 1.0  # duals of a row, beyond which inferred ones add time but no precision


def collect(context: Context, state: State, geometry: Geometry) -> State | None:
    """The next round's walks. None if the budget has no room for them."""
    guide = geometry.guide()
    tasks, costs = _tasks(context, state, geometry)
    share = context.spare(context.copy_reserve, sum(costs)) / sum(costs)
    # Short of queries, fewer walkers go the whole way, rather than all of them a step or two.
    tasks, limits = [_thinned(task, min(1, 3 * share)) for task in tasks], [int(share * x) for x in costs]
    if share < 0.02 or min(limits) < SMALLEST_TASK:
        return None
    with context.stage("dual points", context.copy_reserve):
        walked = context.executor.map(
            walk, (state.terrain, guide), tasks, role=WALKER, oracle=context.view.oracle, max_queries=limits
        )
    device = state.retired.device
    findings = Findings.join([state.findings, *(found.to(device) for found in walked)])
    retired = torch.nn.functional.pad(
        _retired(state, geometry), (0, len(findings.duals) - len(state.retired))
    )
    counters = state.counters
    counters = replace(
        counters, round=counters.round + 1, judged=False, effort=counters.stalls + counters.attempts
    )
    return replace(
        state,
        findings=findings,
        retired=retired,
        memos=geometry.memos,
        wrong=state.wrong[:0],
        counters=counters,
    )


def read(context: Context, state: State, last: bool = False) -> Geometry:
    def run(problem: SignProblem, replicas: Sequence[Replica]) -> list[Annealed]:
        with context.stage("signs"):
            return context.executor.map(anneal, problem, replicas, role=Role("sign replica", len(replicas)))

    settings, counters = context.settings, state.counters
    key = context.key(Stream.GEOMETRY, counters.round)
    options = Options(run, key, settings.replicas, settings.cross_layer, counters.effort, last)
    with context.stage("signatures"):
        return recover(state.findings, state.retired, state.memos, options)


def judge(context: Context, state: State, geometry: Geometry) -> State:
    counters = state.counters
    far = counters.far or _is_lopsided(context, state, geometry)
    progress = geometry.score > counters.record + 0.5 or far != counters.far
    stalls, record = 0 if progress else counters.stalls + 1, max(counters.record, geometry.score)
    return replace(state, counters=replace(counters, judged=True, far=far, stalls=stalls, record=record))


def room(state: State, geometry: Geometry) -> int:
    """How many duals memory allows."""
    return capacity(
        max([state.terrain.basis.shape[1], *(level.layer.switching for level in geometry.levels)])
    )


def _tasks(context: Context, state: State, geometry: Geometry) -> tuple[list[WalkTask], list[int]]:
    counters = state.counters
    # The most that one step can cost: a normal sought in each of three spaces, and the searches around it.
    step_cost = 80 * state.terrain.basis.shape[1] + 400
    # A layer's rows need more duals each, and are more in number, the wider it is.
    widest = max((level.layer.switching for level in geometry.levels), default=0)
    growth = GROWTH * (1 + counters.stalls / 4) * len(state.findings.segments) / STEPS
    walkers = max(FEWEST_WALKERS, widest**2 // (FEWEST_WALKERS + 4), int(growth))
    walkers = min(walkers, max(2, room(state, geometry) // (4 * STEPS)))
    with context.stage("dual points"):
        chase = state.terrain.precision.is_float64 and (counters.stalls > 0 or geometry.head is not None)
        draws = context.draws(Stream.STEERING, counters.round)
        aims = aim(state.findings, geometry, state.terrain, state.wrong, walkers, chase, draws)
    count = -(-walkers // MOST_WALKERS)
    scales = FAR if counters.far else NEAR
    tasks, costs = [], []
    for index in range(count):
        own, key = aims[index::count].to("cpu"), context.key(Stream.WALK, counters.round, index)
        steps = walkers // count * (STEPS + 1) + len(own) * (AIMED_STEPS + 1)
        tasks.append(WalkTask(key, walkers // count, STEPS, scales, own))
        costs.append(steps * step_cost // 2)
    return tasks, costs


def _thinned(task: WalkTask, share: float) -> WalkTask:
    aims = task.aims and task.aims[: int(share * len(task.aims))]
    return replace(task, walkers=max(2, int(share * task.walkers)), aims=aims)


def _retired(state: State, geometry: Geometry) -> Tensor:
    retired = state.retired.clone()
    for level in geometry.levels:
        for members in level.memo.members:
            surplus = members[int(KEPT_PER_WEIGHT * level.layer.rows.shape[1]) + 16 :]
            retired[surplus] = state.findings.duals.inferred[surplus]
    return retired


def _is_lopsided(context: Context, state: State, geometry: Geometry) -> bool:
    points = context.view.frame.reference(1024, context.draws(Stream.GEOMETRY)) @ state.terrain.basis
    layers = geometry.prefix.layers
    for depth, layer in enumerate(layers):
        features = with_bias(Prefix(layers[:depth], geometry.slope).features(points))
        on = (features @ layer.rows[: layer.switching].T > 0).double().mean(0)
        whole = layer.spread[: layer.switching].norm(dim=2).amax(1) < 1e-2
        if ((on - 0.5).abs()[whole] > 0.5 - LOPSIDED).any():
            return True
        if not whole.all():
            break
    return False
