"""Making whole copies, from geometry where it reached the output and from labels where it did not."""

from dataclasses import replace

import torch

from extractlab.attacks.cryptanalysis.candidate import Copy
from extractlab.attacks.cryptanalysis.context import FINAL_CHECK_QUERIES, Context, Stream
from extractlab.attacks.cryptanalysis.fit import BLOCK
from extractlab.attacks.cryptanalysis.geometry import Geometry
from extractlab.attacks.cryptanalysis.growth import grown
from extractlab.attacks.cryptanalysis.network import Network
from extractlab.attacks.cryptanalysis.orient import Orientation
from extractlab.attacks.cryptanalysis.prefix import Prefix
from extractlab.attacks.cryptanalysis.reconstruction import known_marks, reconstruct
from extractlab.attacks.cryptanalysis.result import LayerOrigin
from extractlab.attacks.cryptanalysis.state import Attempt, State
from extractlab.attacks.cryptanalysis.tail import train_tail
from extractlab.attacks.cryptanalysis.verification import Verified, verify
from extractlab.targets.oracle import BudgetSpent

FREE_MARKS = 1200
TRIAL_QUERIES = 21_000  # for the check that ranks one copy against another
FEWEST_STEPS, LABELS_PER_STEP = 500, 12
TAIL_LABELS, TAIL_NUMBERS = 400_000, 60_000_000  # the second bounds the memory for their features
MARK_QUERIES_PER_LABEL = 4
FEWEST_POLISHING = 100_000  # queries; fewer are better spent on labels alone
GROWTH_GAIN = 0.8  # a step of growth that leaves this share of the errors did not help
WRONG_KEPT = 64
SOLID = 0.95  # the coverage from which on a layer is kept under a trained tail


def from_geometry(context: Context, state: State, geometry: Geometry) -> State:
    network, counters = geometry.network(), state.counters
    assert network is not None
    origins = tuple(LayerOrigin(x.layer.switching, x.layer.persistent, 0) for x in geometry.levels)
    state = replace(
        state, counters=replace(counters, attempts=counters.attempts + 1, attempted=geometry.score)
    )
    return _fitted(context, state, network, origins, context.settings.marks_per_parameter, 0)[0]


def by_growth(context: Context, state: State, enough: float) -> State:
    """Add neurons to the best copy and fit it again, for as long as that helps and its agreement is not
    `enough`."""
    duals, attempt, setbacks = state.findings.duals, state.best, 0
    for step in range(1, context.settings.growth_steps + 1):
        assert attempt is not None and state.best is not None
        if (
            (state.best.check.agreement or 0) >= enough
            or setbacks > 1
            or not len(duals)
            or not len(state.marks)
        ):
            break
        if attempt.network.parameters() > BLOCK or not attempt.origins:
            break
        with context.stage("reconstruction"):
            draws = context.draws(Stream.GROWTH, step)
            network, depths = grown(attempt.network, state.marks, duals, draws)
        origins = tuple(
            LayerOrigin(origin.geometric, persistent, origin.trained + depths.count(depth))
            for depth, (origin, persistent) in enumerate(
                zip(attempt.origins, network.persistent, strict=True)
            )
        )
        before = state.best.check.faults()[0]
        # Spare neurons would overfit as few marks as a true network needs.
        state, attempt = _fitted(
            context, state, network, origins, 2 * context.settings.marks_per_parameter, step
        )
        setbacks = 0 if attempt.check.faults()[0] < GROWTH_GAIN * before else setbacks + 1
    return state


def _fitted(
    context: Context,
    state: State,
    network: Network,
    origins: tuple[LayerOrigin, ...],
    density: float,
    step: int,
) -> tuple[State, Attempt]:
    precision, draws = (
        state.terrain.precision,
        context.draws(Stream.RECONSTRUCTION, state.counters.round, step),
    )
    context.progress(f"Fitting {network.parameters():,} weights to the boundary")
    with context.stage("reconstruction", context.check_reserve + _trial_queries(context)):
        free = known_marks(state.findings.segments, precision, FREE_MARKS, draws)
        done = reconstruct(context.view, placed(network, state), free, state.marks, precision, density, draws)
    return _entered(context, replace(state, marks=done.marks), done.copy.network, origins, step + 1)


def from_labels(context: Context, state: State, geometry: Geometry) -> State:
    kept = [level.layer for level in geometry.whole_levels(SOLID)]
    if (stuck := geometry.stuck_level(SOLID)) and not stuck.layer.persistent:
        # Its inputs pass through beside its rows, so that training can make up for what it lacks.
        rows = stuck.layer.rows
        kept.append(Orientation.opened(torch.ones_like(rows[:, 0]), rows.shape[1] - 1).applied(stuck.layer))
    reserve = context.check_reserve + _trial_queries(context)
    features = len(kept[-1].rows) if kept else state.terrain.basis.shape[1]
    most = min(TAIL_LABELS, TAIL_NUMBERS // features)
    # Without a recovered layer the boundary may be noisy, and then it has no points to find.
    queries = context.spare(reserve, most * (1 + MARK_QUERIES_PER_LABEL * bool(kept)))
    polishing = bool(kept) and queries >= FEWEST_POLISHING
    labels = queries // (1 + MARK_QUERIES_PER_LABEL) if polishing else min(most, queries)
    if not labels:
        return state
    context.progress(f"Training the layers above {len(kept)} recovered ones with {queries:,} queries")
    with context.stage("reconstruction", reserve):
        steps = min(context.settings.tail_steps, FEWEST_STEPS + queries // LABELS_PER_STEP)
        prefix, draws = Prefix(tuple(kept), geometry.slope), context.draws(Stream.TAIL, state.counters.round)
        try:
            network = train_tail(
                context.view, state.terrain.basis, prefix, labels, queries - labels, steps, draws
            )
        except BudgetSpent:
            return state
    origins = [
        LayerOrigin(len(rows) - persistent, persistent, 0)
        if depth < len(kept)
        else LayerOrigin(0, 0, len(rows))
        for depth, (rows, persistent) in enumerate(zip(network.layers, network.persistent, strict=False))
    ]
    return _entered(context, state, network, tuple(origins), 0)[0]


def placed(network: Network, state: State) -> Copy:
    return Copy(network, state.terrain.frame, state.terrain.basis)


def check(context: Context, copy: Copy, queries: int, reserve: int, key: tuple[int, ...]) -> Verified:
    """Spend up to `queries` on a check: five in seven on random inputs, the rest beside boundary points."""
    queries = context.spare(reserve, queries)
    with context.stage("verification"):
        draws = context.draws(Stream.CHECK, *key)
        return verify(context.view, copy, queries - 2 * (queries // 7), queries // 7, draws)


def _trial_queries(context: Context) -> int:
    return (
        TRIAL_QUERIES
        if context.view.oracle.max_queries is None
        else min(TRIAL_QUERIES, context.check_reserve // 3)
    )


def _entered(
    context: Context, state: State, network: Network, origins: tuple[LayerOrigin, ...], step: int
) -> tuple[State, Attempt]:
    """Check a copy, and keep it if it is the best so far."""
    key = (state.counters.round, 1, step)
    verified = check(context, placed(network, state), _trial_queries(context), context.check_reserve, key)
    if (
        verified.check.flawless
        and context.spare(context.check_reserve, FINAL_CHECK_QUERIES) == FINAL_CHECK_QUERIES
    ):
        final = check(context, placed(network, state), FINAL_CHECK_QUERIES, context.check_reserve, (*key, 1))
        verified = verified if context.view.oracle.cut_off else final
    best = attempt = Attempt(network, origins, verified.check)
    if state.best is not None and state.best.check.faults() < best.check.faults():
        best = state.best
    return replace(state, best=best, wrong=verified.wrong_points[:WRONG_KEPT]), attempt
