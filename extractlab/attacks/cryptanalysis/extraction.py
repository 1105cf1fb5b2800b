"""The whole attack: survey the oracle, collect dual points in rounds, make a copy, and check it.

`stopping.py` decides each turn that it takes. Only the fits use several threads: elsewhere their rounding
would send the walkers other ways, and the queries would depend on the number of cores.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from extractlab.attacks.costs import CostCounter
from extractlab.attacks.cryptanalysis import rounds, stopping
from extractlab.attacks.cryptanalysis.boundary.bisection import OracleView, random_points
from extractlab.attacks.cryptanalysis.boundary.precision import OraclePrecision, survey
from extractlab.attacks.cryptanalysis.boundary.subspace import SubspaceSearch
from extractlab.attacks.cryptanalysis.boundary.walk import SearchSpace
from extractlab.attacks.cryptanalysis.checkpoint import STATE_FILE, load_state, save_state
from extractlab.attacks.cryptanalysis.conclusion import conclude
from extractlab.attacks.cryptanalysis.context import ExtractionContext, RandomStream
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.layers.geometry import Geometry
from extractlab.attacks.cryptanalysis.reconstruction import attempts, student
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings
from extractlab.attacks.cryptanalysis.state import ExtractionState
from extractlab.attacks.cryptanalysis.stopping import EarlyStop, EndReason
from extractlab.attacks.recovery import Extraction
from extractlab.executor import Executor
from extractlab.models.training import one_thread
from extractlab.targets.oracle import BudgetSpent, Oracle


def run_extraction(
    oracle: Oracle,
    frame: Frame,
    executor: Executor,
    settings: CryptanalysisSettings,
    folder: Path | None,
    progress: Callable[[str], None],
) -> Extraction:
    """Copy the oracle's classifier from its labels.

    Each round is kept in `folder`, and a later call goes on from there. `oracle` must then count the queries
    of the earlier calls too.
    """
    saved = load_state(folder / STATE_FILE, frame) if folder else None
    costs = CostCounter(oracle, saved.costs if saved else ())
    context = ExtractionContext(OracleView(oracle, frame), executor, settings, costs, progress)

    def save(state: ExtractionState) -> ExtractionState:
        if folder:
            save_state(folder / STATE_FILE, state, costs.totals())
        return state

    state, stop = (saved.state, None) if saved else _survey(context)
    if not saved and stop is None and stopping.is_worth_probing(context, state):
        state = replace(state, counters=replace(state.counters, trainable=student.is_trainable(context)))
    context, geometry = replace(context, student_labels=stopping.student_labels(context, state)), Geometry()
    if not saved and stop is None:
        state, stop = _with_subspace(context, state)
    if stop is None:
        state, geometry, stop = _run_rounds(context, save(state), save)
    else:
        context = replace(context, has_geometry=False)
    return conclude(context, _run_fallbacks(context, state, geometry), stop, folder)


@one_thread()
def _survey(context: ExtractionContext) -> tuple[ExtractionState, EarlyStop | None]:
    """Find the boundary and the oracle's precision. Or say what makes geometry hopeless."""
    view, frame, settings = context.view, context.view.frame, context.settings
    unseen = SearchSpace(frame, OraclePrecision(settings.survey.noise_limit), frame.centre[:, None][:, :0])
    blind = ExtractionState.initial(unseen, far=False)
    if frame.dim > settings.subspace.most_inputs:
        return blind, EarlyStop(EndReason.TOO_MANY_INPUTS, limit=settings.subspace.most_inputs)
    if stopping.is_budget_too_small(context):
        return blind, EarlyStop(EndReason.SMALL_BUDGET)
    context.progress("Measuring the oracle's precision and the subspace that it looks at")
    try:
        with context.stage("subspace", context.copy_reserve):
            draws, count = context.draws(RandomStream.SURVEY), settings.survey.points
            points = random_points(view, frame, count, settings.rounds.near_scales, 1e-9, draws)
            if far := len(points) < count:
                points = random_points(view, frame, count, settings.rounds.far_scales, 1e-9, draws)
            if not len(points):
                return blind, EarlyStop(EndReason.CONSTANT_ORACLE)
            found = survey(view, points, draws, settings.survey)
    except BudgetSpent:
        return blind, EarlyStop(EndReason.OUT_OF_QUERIES)
    return ExtractionState.initial(replace(unseen, precision=found.precision), far), stopping.after_survey(
        found
    )


@one_thread()
def _with_subspace(
    context: ExtractionContext, state: ExtractionState
) -> tuple[ExtractionState, EarlyStop | None]:
    """Find the subspace that the first layer reads, if geometry can go on from there."""
    if not stopping.can_finish(context):
        return state, EarlyStop(EndReason.SMALL_BUDGET)
    settings, draws = context.settings.subspace, context.draws(RandomStream.SUBSPACE)
    search = SubspaceSearch(
        context.view, state.space.precision, draws, settings, context.workers, context.progress
    )
    try:
        with context.stage("subspace", context.copy_reserve):
            basis = search.basis()
    except BudgetSpent:
        return state, EarlyStop(EndReason.OUT_OF_QUERIES)
    if basis is None:
        return state, EarlyStop(EndReason.TOO_MANY_NEURONS, limit=settings.most_rank)
    found = ExtractionState.initial(replace(state.space, basis=basis), far=False)
    return replace(found, counters=state.counters), None


def _run_rounds(
    context: ExtractionContext, state: ExtractionState, save: Callable[[ExtractionState], ExtractionState]
) -> tuple[ExtractionState, Geometry, EarlyStop | None]:
    """Run rounds until a copy is flawless, or else until the `EarlyStop` that is returned."""
    while True:
        geometry = rounds.read_layers(context, state)
        if not state.counters.judged:
            state = rounds.record_progress(context, state, geometry)
            context.progress(_summary(context, state, geometry))
            if stopping.is_ready_to_fit(state, geometry, context.settings):
                state = attempts.from_geometry(context, state, geometry)
            if not context.view.oracle.cut_off:  # or a resumed run would not fit this round's copy in full
                save(state)
        if stopping.has_flawless_copy(state):
            return state, geometry, None
        if stop := stopping.after_round(state, geometry, context.settings):
            return state, geometry, stop
        collected = rounds.collect_duals(context, state, geometry)
        if collected is None:
            return state, geometry, EarlyStop(EndReason.OUT_OF_QUERIES)
        state = save(collected)


def _run_fallbacks(context: ExtractionContext, state: ExtractionState, geometry: Geometry) -> ExtractionState:
    """Make the best copy: one from what the rounds found, or a student."""
    rules, fits_first, learnt = context.settings.stopping, stopping.fits_before_student(context), None
    if fits_first:
        state = _fitted_and_grown(context, state, geometry)
    if stopping.needs_student(context, state, geometry):
        learnt = student.by_weight_fitting(context, state, stopping.has_groundwork(state, geometry, rules))
    to_beat = learnt.agreement if learnt else 0.0
    if not fits_first and to_beat < rules.grow_below:
        state = _fitted_and_grown(context, state, geometry)
    if stopping.needs_tail(state, geometry, to_beat, rules):
        trained = attempts.from_labels(context, state, geometry)
        if stopping.prefers_trained(state.agreement, trained.agreement, rules):
            state = trained
    return learnt if learnt and student.wins(context, learnt, state) else state


def _fitted_and_grown(
    context: ExtractionContext, state: ExtractionState, geometry: Geometry
) -> ExtractionState:
    if not stopping.is_good_enough(state, context.settings.stopping) and geometry.hidden_layers:
        final = rounds.with_output_layer(context, state, geometry)
        if stopping.is_worth_fitting(context, state, final):
            state = attempts.from_geometry(context, state, final)
    return attempts.by_growth(context, state) if stopping.is_worth_growing(context, state) else state


def _summary(context: ExtractionContext, state: ExtractionState, geometry: Geometry) -> str:
    widths = [
        f"{x.layer.switching}{f'+{x.layer.persistent}' if x.layer.persistent else ''}"
        for x in geometry.hidden_layers
    ]
    duals = len(state.observations.duals)
    return (
        f"Round {state.counters.round}: {context.view.oracle.queries:,} queries, "
        f"{duals:,} dual points, neurons by layer: {', '.join(widths) or 'none yet'}"
    )
