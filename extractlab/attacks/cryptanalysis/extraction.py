"""The whole attack: look at the oracle, collect duals in rounds, make a copy, check it, and know when to
stop."""

from collections.abc import Callable
from pathlib import Path

from extractlab.attacks.cryptanalysis import attempts, rounds
from extractlab.attacks.cryptanalysis.arrays import identity
from extractlab.attacks.cryptanalysis.boundary import View, random_points
from extractlab.attacks.cryptanalysis.checkpoint import STATE_FILE, load_state, save_state
from extractlab.attacks.cryptanalysis.closing import POOR, close, finish
from extractlab.attacks.cryptanalysis.context import Context, Stream
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.geometry import Geometry
from extractlab.attacks.cryptanalysis.ledger import Ledger
from extractlab.attacks.cryptanalysis.precision import NOISE_LIMIT, Precision, survey
from extractlab.attacks.cryptanalysis.result import Extraction
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings
from extractlab.attacks.cryptanalysis.state import State
from extractlab.attacks.cryptanalysis.subspace import find_subspace
from extractlab.attacks.cryptanalysis.walk import Terrain
from extractlab.executor import Executor
from extractlab.targets.oracle import BudgetSpent, Oracle

SURVEY_POINTS = 24
MAX_ROUNDS = 48
MAX_STALLS = 4
# Duals per neuron found, beyond which more of them add nothing. With noise, fitting takes over much sooner.
MOST_DUALS, NOISY_DUALS = 400, 36
MAX_ATTEMPTS = 3
# The share of the segments that geometry must reproduce before its copy is worth fitting.
READY, ROUGHLY = 0.95, 0.8
NEARLY = 1e-4  # a copy that is wrong on fewer inputs than this is given less patience
# A budget under this many full normals cannot reach even the first layer, and goes to labels alone.
FEWEST_NORMALS = 120
NORMAL_QUERIES = 28  # per dimension
SMALL_RANK = 32  # assumed for that estimate, since the true one is not known yet
OUT_OF_QUERIES = "the query budget ran out"


def run_extraction(
    oracle: Oracle,
    frame: Frame,
    executor: Executor,
    settings: CryptanalysisSettings,
    folder: Path | None,
    progress: Callable[[str], None],
) -> Extraction:
    """Copy the oracle's classifier. `folder` keeps each round, and `oracle` must count those of earlier
    runs."""
    saved = load_state(folder / STATE_FILE, frame) if folder else None
    context = Context(
        View(oracle, frame), executor, settings, Ledger(oracle, saved.costs if saved else ()), progress
    )

    def save(state: State) -> State:
        if folder:
            save_state(folder / STATE_FILE, state, context.ledger.costs())
        return state

    state, obstacle = (saved.state, None) if saved else _explore(context)
    geometry = Geometry()
    if obstacle is None:
        state, geometry, obstacle = _search(context, save(state), save)
    return finish(context, close(context, state, geometry), obstacle, folder)


def _explore(context: Context) -> tuple[State, str | None]:
    """Find the boundary, the oracle's precision and the subspace. Or say what makes geometry hopeless."""
    view, frame = context.view, context.view.frame
    blind = State.initial(
        Terrain(frame, Precision(NOISE_LIMIT), identity(frame.dim, frame.centre)), far=False
    )
    needed = NORMAL_QUERIES * max(FEWEST_NORMALS * min(frame.dim, SMALL_RANK), frame.dim * SMALL_RANK)
    if context.spare(context.copy_reserve, needed) < needed:
        return blind, "the query budget is too small for geometry"
    context.progress("Measuring the oracle's precision and the subspace that it looks at")
    try:
        with context.stage("subspace", context.copy_reserve):
            draws = context.draws(Stream.SURVEY)
            points = random_points(view, frame, SURVEY_POINTS, rounds.NEAR, 1e-9, draws)
            if far := len(points) < SURVEY_POINTS:
                points = random_points(view, frame, SURVEY_POINTS, rounds.FAR, 1e-9, draws)
            if not len(points):
                return blind, "the oracle gave the same label to every input, near and far"
            found = survey(view, points, draws)
            if found.obstacle:
                return blind, found.obstacle
            basis = find_subspace(view, found.precision, context.draws(Stream.SUBSPACE))
    except BudgetSpent:
        return blind, OUT_OF_QUERIES
    return State.initial(Terrain(frame, found.precision, basis), far), None


def _search(
    context: Context, state: State, save: Callable[[State], State]
) -> tuple[State, Geometry, str | None]:
    """Rounds, until a copy is flawless or more of them would not help. The last result says why not."""
    while True:
        geometry = rounds.read(context, state)
        if not state.counters.judged:
            state = rounds.judge(context, state, geometry)
            context.progress(_summary(context, state, geometry))
            if _is_ready(state, geometry):
                state = attempts.from_geometry(context, state, geometry)
            if not context.view.oracle.cut_off:  # or a resumed run would not fit this round's copy in full
                save(state)
        if _is_flawless(state):
            return state, geometry, None
        if limit := _limit(state, geometry):
            return state, geometry, limit
        collected = rounds.collect(context, state, geometry)
        if collected is None:
            return state, geometry, OUT_OF_QUERIES
        state = save(collected)


def _is_flawless(state: State) -> bool:
    return state.best is not None and state.best.check.flawless


def _is_ready(state: State, geometry: Geometry) -> bool:
    counters = state.counters
    fresh = geometry.head is not None and geometry.score > counters.attempted + 0.5
    return fresh and geometry.fit >= (READY if counters.stalls < 2 else ROUGHLY)


def _limit(state: State, geometry: Geometry) -> str | None:
    counters, precision = state.counters, state.terrain.precision
    per_neuron = len(state.findings.duals) / max(16, sum(level.layer.switching for level in geometry.levels))
    if int((~state.retired).sum()) > rounds.room(state, geometry):
        return "the network is too wide for the dual points that fit in memory"
    if not precision.is_float64:
        # In few dimensions a dual says less, and costs less.
        per_neuron *= min(1, state.terrain.basis.shape[1] / SMALL_RANK)
        saturated = per_neuron > (NOISY_DUALS if geometry.fit > ROUGHLY / 2 else 2 * NOISY_DUALS)
        if (
            saturated
            or state.agreement >= POOR
            or counters.stalls >= MAX_STALLS
            or counters.round >= MAX_ROUNDS
        ):
            return f"the oracle resolves its boundary only to {precision.noise:.0e} of the data's spread"
        return None
    nearly = state.agreement > 1 - NEARLY
    patient = counters.stalls < (MAX_STALLS // 2 if nearly else MAX_STALLS)
    if (
        patient
        and counters.attempts < MAX_ATTEMPTS
        and counters.round < MAX_ROUNDS
        and per_neuron < MOST_DUALS
    ):
        return None
    if geometry.head is not None:
        return "some rarely switching neurons were not pinned down"
    layer = len(geometry.whole_levels(attempts.SOLID)) + 1
    if geometry.stuck_level(attempts.SOLID):
        return (
            f"geometry stopped after hidden layer {layer}, which has neurons that were never seen to switch"
        )
    return f"geometry stopped in hidden layer {layer}"


def _summary(context: Context, state: State, geometry: Geometry) -> str:
    widths = [
        f"{x.layer.switching}{f'+{x.layer.persistent}' if x.layer.persistent else ''}"
        for x in geometry.levels
    ]

    return (
        f"Round {state.counters.round}: {context.view.oracle.queries:,} queries, "
        f"{len(state.findings.duals):,} dual points, neurons by layer: {', '.join(widths) or 'none yet'}"
    )
