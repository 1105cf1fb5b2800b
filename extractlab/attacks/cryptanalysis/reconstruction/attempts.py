"""Making and checking whole copies: fitted to geometry, grown from such a fit, or trained on labels."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis import stopping
from extractlab.attacks.cryptanalysis.context import ExtractionContext, RandomStream
from extractlab.attacks.cryptanalysis.layers.geometry import Geometry
from extractlab.attacks.cryptanalysis.prefix import Prefix
from extractlab.attacks.cryptanalysis.reconstruction.fit import doubtful_weights
from extractlab.attacks.cryptanalysis.reconstruction.growth import grown
from extractlab.attacks.cryptanalysis.reconstruction.network import CandidateCopy, SubspaceNetwork
from extractlab.attacks.cryptanalysis.reconstruction.refine import Refinement, points_from_walks
from extractlab.attacks.cryptanalysis.reconstruction.tail import train_tail
from extractlab.attacks.cryptanalysis.reconstruction.verification import CheckOutcome, verify
from extractlab.attacks.cryptanalysis.signs.orientation import Orientation
from extractlab.attacks.cryptanalysis.state import CheckedNetwork, ExtractionState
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
    density, settings = context.settings.marks_per_parameter, context.settings.fit
    if network.parameters() <= settings.block:
        return _fitted(context, state, network, origins, density, 0)[0]
    errors = [hidden.errors() for hidden in geometry.hidden_layers]
    state, rough = _fitted(context, state, network, origins, density, 0, errors)
    if (
        stopping.past_polishing(state, network, context.settings)
        or (rough.check.agreement or 0) < settings.polished_from
    ):
        return state
    precise = state.fit_points.error < settings.rough_miss / 1000
    state = replace(state, fit_points=state.fit_points[precise])
    return _fitted(context, state, rough.network, origins, density, context.settings.growth_steps + 1)[0]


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
    errors: Sequence[Tensor] | None = None,
) -> tuple[ExtractionState, CheckedNetwork]:
    """Fit `network` to `density` boundary points per parameter, check it, and keep it if it is the best.

    With the `errors` of the hidden layers' weights, only those that matter most are fitted.
    """
    precision, settings, segments = state.space.precision, context.settings.fit, state.observations.segments
    index = (RandomStream.RECONSTRUCTION, state.counters.round, step)
    draws, chosen = context.draws(*index), None
    with context.stage("reconstruction", context.check_reserve + context.trial_queries):
        free = points_from_walks(segments, precision, settings.free_points, draws)
        if errors is not None:
            chosen = doubtful_weights(
                network, errors, points_from_walks(segments, precision, settings.block, draws), settings
            )
        refinement = Refinement(
            context.view.oracle,
            precision,
            density,
            any(origin.trained for origin in origins),
            chosen,
            context.key(*index),
            settings,
            context.workers,
            context.progress,
        )
        copy, bought = state.placed(network), state.fit_points
        if not len(bought) and len(bought := refinement.sharpened(copy, segments)):
            free = free[:0]
        done = refinement.run(copy, free, bought)
    return check_and_rank(
        context,
        replace(state, fit_points=done.fit_points),
        done.copy.network,
        origins,
        step + 1,
        done.spotless,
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
    return check_and_rank(context, state, network, tuple(origins), 0)[0]


def check(
    context: ExtractionContext, copy: CandidateCopy, queries: int, reserve: int, key: tuple[int, ...]
) -> CheckOutcome:
    """Spend up to `queries` on a check: five in seven on random inputs, the rest beside boundary points."""
    queries = context.spare(reserve, queries)
    with context.stage("verification"):
        key, kept = context.key(RandomStream.CHECK, *key), context.settings.rounds.wrong_starts
        return verify(
            context.view.oracle, copy, queries - 2 * (queries // 7), queries // 7, key, context.workers, kept
        )


def check_and_rank(
    context: ExtractionContext,
    state: ExtractionState,
    network: SubspaceNetwork,
    origins: tuple[LayerOrigin, ...],
    step: int,
    spotless: bool = False,
) -> tuple[ExtractionState, CheckedNetwork]:
    """Check a copy, and keep it if it is the best yet. A `spotless` one needs no small trial first."""
    key, copy = (state.counters.round, 1, step), state.placed(network)
    queries, reserve = context.settings.reserves.final_check_queries, context.check_reserve
    context.progress("Trying a new copy on fresh queries")
    at_once = spotless and context.can_spare(reserve, queries)
    verified = check(context, copy, queries if at_once else context.trial_queries, reserve, key)
    if not at_once and verified.check.flawless and context.can_spare(reserve, queries):
        final = check(context, copy, queries, reserve, (*key, 1))
        verified = verified if context.view.oracle.cut_off else final
    best = attempt = CheckedNetwork(network, origins, verified.check)
    if state.best is not None and state.best.check.faults() < best.check.faults():
        best = state.best
    return replace(state, best=best, wrong=verified.wrong_points), attempt
