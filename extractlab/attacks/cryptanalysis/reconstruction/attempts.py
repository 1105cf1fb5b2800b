"""Making and checking whole copies: fitted to geometry, grown from such a fit, or trained on labels."""

from contextlib import suppress
from dataclasses import replace

import torch

from extractlab.attacks.cryptanalysis import stopping
from extractlab.attacks.cryptanalysis.context import ExtractionContext, RandomStream
from extractlab.attacks.cryptanalysis.layers.geometry import Geometry
from extractlab.attacks.cryptanalysis.prefix import Prefix
from extractlab.attacks.cryptanalysis.reconstruction.growth import grown
from extractlab.attacks.cryptanalysis.reconstruction.network import CandidateCopy, SubspaceNetwork
from extractlab.attacks.cryptanalysis.reconstruction.refine import points_from_walks, reconstruct
from extractlab.attacks.cryptanalysis.reconstruction.tail import train_tail
from extractlab.attacks.cryptanalysis.reconstruction.verification import CheckOutcome, verify
from extractlab.attacks.cryptanalysis.signs.orientation import Orientation
from extractlab.attacks.cryptanalysis.state import CheckedNetwork, ExtractionState
from extractlab.attacks.fitting.from_labels import LabelFit
from extractlab.attacks.fitting.settings import LabelSettings
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.recovery import LayerOrigin
from extractlab.targets.oracle import BudgetSpent


def from_geometry(context: ExtractionContext, state: ExtractionState, geometry: Geometry) -> ExtractionState:
    """Fit and check the network that `geometry` describes, which must have an output layer."""
    network, counters = geometry.network(), state.counters
    assert network is not None
    origins = tuple(LayerOrigin(x.layer.switching, x.layer.persistent, 0) for x in geometry.hidden_layers)
    state = replace(
        state, counters=replace(counters, attempts=counters.attempts + 1, attempted=geometry.score)
    )
    return _fitted(context, state, network, origins, context.settings.marks_per_parameter, 0)[0]


def by_growth(context: ExtractionContext, state: ExtractionState) -> ExtractionState:
    """Add neurons to the best copy and fit it again, for as long as that helps."""
    duals, attempt, setbacks = state.observations.duals, state.best, 0
    for step in range(1, context.settings.growth_steps + 1):
        assert attempt is not None and state.best is not None
        if stopping.is_growth_over(state, attempt, setbacks, context.settings):
            break
        with context.stage("reconstruction"):
            draws = context.draws(RandomStream.GROWTH, step)
            network, depths = grown(attempt.network, state.fit_points, duals, draws, context.settings.growth)
        origins = tuple(
            LayerOrigin(origin.geometric, persistent, origin.trained + depths.count(depth))
            for depth, (origin, persistent) in enumerate(
                zip(attempt.origins, network.persistent, strict=True)
            )
        )
        before = state.best.check.faults()[0]
        # Spare neurons would overfit as few points as a true network needs.
        state, attempt = _fitted(
            context, state, network, origins, 2 * context.settings.marks_per_parameter, step
        )
        gained = stopping.is_clear_gain(before, attempt.check.faults()[0], context.settings.stopping)
        setbacks = 0 if gained else setbacks + 1
    return state


def _fitted(
    context: ExtractionContext,
    state: ExtractionState,
    network: SubspaceNetwork,
    origins: tuple[LayerOrigin, ...],
    density: float,
    step: int,
) -> tuple[ExtractionState, CheckedNetwork]:
    """Fit `network` to `density` boundary points per parameter, check it, and keep it if it is the best."""
    precision, settings = state.space.precision, context.settings.fit
    draws = context.draws(RandomStream.RECONSTRUCTION, state.counters.round, step)
    context.progress(f"Fitting {network.parameters():,} weights to the boundary")
    with context.stage("reconstruction", context.check_reserve + context.trial_queries):
        free = points_from_walks(state.observations.segments, precision, settings.free_points, draws)
        done = reconstruct(
            context.view, state.placed(network), free, state.fit_points, precision, density, draws, settings
        )
    return _check_and_rank(
        context, replace(state, fit_points=done.fit_points), done.copy.network, origins, step + 1
    )


def from_labels(context: ExtractionContext, state: ExtractionState, geometry: Geometry) -> ExtractionState:
    """Keep the layers that geometry has completed, train new ones above them, and check the copy."""
    settings, solid = context.settings.tail, context.settings.stopping.solid_coverage
    kept = [hidden.layer for hidden in geometry.complete_layers(solid)]
    if (stuck := geometry.stuck_layer(solid)) and not stuck.layer.persistent:
        # Its inputs pass through beside its rows, so that training can make up for what it lacks.
        rows = stuck.layer.rows
        kept.append(Orientation.opened(torch.ones_like(rows[:, 0]), rows.shape[1] - 1).applied(stuck.layer))
    reserve = context.check_reserve + context.trial_queries
    features = len(kept[-1].rows) if kept else state.space.basis.shape[1]
    most = min(settings.most_labels, settings.most_numbers // features)
    # Without a recovered layer the boundary may be noisy, and then it has no points to find.
    queries = context.spare(reserve, most * (1 + settings.point_queries_per_label * bool(kept)))
    polishing = bool(kept) and queries >= settings.fewest_polishing
    labels = queries // (1 + settings.point_queries_per_label) if polishing else min(most, queries)
    if not labels:
        return state
    context.progress(f"Training the layers above {len(kept)} recovered ones with {queries:,} queries")
    with context.stage("reconstruction", reserve):
        steps = min(context.settings.tail_steps, settings.fewest_steps + queries // settings.labels_per_step)
        prefix = Prefix(tuple(kept), geometry.slope)
        draws = context.draws(RandomStream.TAIL, state.counters.round)
        try:
            network = train_tail(
                context.view, state.space.basis, prefix, labels, queries - labels, steps, draws, settings
            )
        except BudgetSpent:
            return state
    origins = [
        LayerOrigin(len(rows) - persistent, persistent, 0)
        if depth < len(kept)
        else LayerOrigin(0, 0, len(rows))
        for depth, (rows, persistent) in enumerate(zip(network.layers, network.persistent, strict=False))
    ]
    return _check_and_rank(context, state, network, tuple(origins), 0)[0]


def by_weight_fitting(context: ExtractionContext, state: ExtractionState) -> ExtractionState:
    """Fit a whole network to labels with all the queries that are left, and check it."""
    frame, basis, reserve = (
        context.view.frame,
        state.space.basis,
        context.check_reserve + context.trial_queries,
    )
    cpu = frame.to("cpu")
    examples = None if cpu.examples is None else cpu.centre + cpu.scale * cpu.examples
    space = InputSpace.around(
        frame.dim, examples, None if cpu.low is None or cpu.high is None else (cpu.low, cpu.high)
    )
    settings = LabelSettings().within(context.settings.tail_steps // 2)
    fit = LabelFit(context.view.oracle.labels, 0, space, context.settings.seed, settings, str(basis.device))
    with context.stage("reconstruction", reserve), suppress(BudgetSpent):
        for count in fit.rounds(context.spare(reserve, context.settings.tail.most_labels)):
            context.progress(f"Fitting a network to labels: {context.view.oracle.queries:,} queries")
            fit.learn(count)
    if not fit.asked:
        return state
    network = SubspaceNetwork.imported(fit.copy(), frame, basis)
    origins = tuple(LayerOrigin(0, 0, width) for width in fit.network.widths)
    return _check_and_rank(context, state, network, origins, 0)[0]


def check(
    context: ExtractionContext, copy: CandidateCopy, queries: int, reserve: int, key: tuple[int, ...]
) -> CheckOutcome:
    """Spend up to `queries` on a check: five in seven on random inputs, the rest beside boundary points."""
    queries = context.spare(reserve, queries)
    with context.stage("verification"):
        draws = context.draws(RandomStream.CHECK, *key)
        return verify(context.view, copy, queries - 2 * (queries // 7), queries // 7, draws)


def _check_and_rank(
    context: ExtractionContext,
    state: ExtractionState,
    network: SubspaceNetwork,
    origins: tuple[LayerOrigin, ...],
    step: int,
) -> tuple[ExtractionState, CheckedNetwork]:
    """Check a copy, and keep it if it is the best so far."""
    key = (state.counters.round, 1, step)
    verified = check(context, state.placed(network), context.trial_queries, context.check_reserve, key)
    queries = context.settings.reserves.final_check_queries
    if verified.check.flawless and context.can_spare(context.check_reserve, queries):
        final = check(context, state.placed(network), queries, context.check_reserve, (*key, 1))
        verified = verified if context.view.oracle.cut_off else final
    best = attempt = CheckedNetwork(network, origins, verified.check)
    if state.best is not None and state.best.check.faults() < best.check.faults():
        best = state.best
    wrong = verified.wrong_points[: context.settings.rounds.wrong_starts]
    return replace(state, best=best, wrong=wrong), attempt
