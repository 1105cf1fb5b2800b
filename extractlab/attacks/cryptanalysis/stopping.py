"""Every rule for when an extraction goes on, fits a copy or stops, in the order in which they apply.

1. Geometry is skipped if the boundary is noisy or curved, or if it does not fit into the budget beside a
   student's labels. Those are set aside, so that a geometry that fails cannot cost the student anything.
2. A round's geometry is fitted and checked once it reproduces most of the boundary.
3. The rounds end when a copy passes its check, the queries run out, or `after_round` gives a reason.
4. While the best copy is not good enough, four fallbacks follow: fitting whatever geometry has found,
   growing that copy, the student, and training a tail. Short of queries, the student comes first.

The numbers, with their reasons, are in `StoppingSettings`. Nothing here sends a query.
"""

from dataclasses import dataclass, replace
from enum import Enum

from extractlab.attacks.cryptanalysis.boundary.precision import BoundarySurvey
from extractlab.attacks.cryptanalysis.boundary.subspace import is_rough
from extractlab.attacks.cryptanalysis.context import ExtractionContext
from extractlab.attacks.cryptanalysis.layers.geometry import Geometry
from extractlab.attacks.cryptanalysis.layers.inputs import dual_capacity
from extractlab.attacks.cryptanalysis.reconstruction.network import SubspaceNetwork
from extractlab.attacks.cryptanalysis.settings import CryptanalysisSettings, StoppingSettings
from extractlab.attacks.cryptanalysis.state import CheckedNetwork, ExtractionState


class EndReason(Enum):
    """Why geometry ended without a flawless copy. Checkpoints store the value."""

    SMALL_BUDGET = "small_budget"
    CONSTANT_ORACLE = "constant_oracle"
    NOISY_BOUNDARY = "noisy_boundary"
    CURVED_BOUNDARY = "curved_boundary"
    OUT_OF_QUERIES = "out_of_queries"
    TOO_WIDE = "too_wide"
    TOO_MANY_INPUTS = "too_many_inputs"
    TOO_MANY_NEURONS = "too_many_neurons"
    TOO_MANY_WEIGHTS = "too_many_weights"
    ROUGH_SUBSPACE = "rough_subspace"
    LOW_PRECISION = "low_precision"
    RARE_NEURONS = "rare_neurons"
    PERSISTENT_NEURONS = "persistent_neurons"
    INCOMPLETE_LAYER = "incomplete_layer"


# For these the victim is outside the attack's model, so that no budget would let geometry apply.
UNMODELLED = frozenset({EndReason.NOISY_BOUNDARY, EndReason.CURVED_BOUNDARY})


@dataclass(frozen=True)
class EarlyStop:
    """A reason for ending geometry, and the figure that the user is told with it."""

    reason: EndReason
    layer: int = 0  # the hidden layer at which it stopped, from 1
    noise: float = 0.0  # of the oracle, relative to the data's spread
    limit: int = 0  # the size that the victim exceeds


# Before the first round


def is_budget_too_small(context: ExtractionContext) -> bool:
    """Whether the budget cannot pay for the subspace or for the first layer's normals."""
    rules, dim = context.settings.stopping, context.view.frame.dim
    dimensions = max(rules.fewest_normals * min(dim, rules.small_rank), dim * rules.small_rank)
    return not context.can_spare(context.copy_reserve, rules.normal_queries * dimensions)


def after_survey(found: BoundarySurvey) -> EarlyStop | None:
    """Why the boundary's geometry cannot be read. None if it may be."""
    if found.noisy:
        return EarlyStop(EndReason.NOISY_BOUNDARY)
    return EarlyStop(EndReason.CURVED_BOUNDARY) if found.curved else None


def student_labels(context: ExtractionContext, state: ExtractionState) -> int:
    """How many labels geometry must leave for a student."""
    policy = context.settings.student
    return state.counters.trainable * min(
        policy.most_labels, policy.labels_per_input * context.view.frame.dim
    )


def _suits_student(context: ExtractionContext) -> bool:
    policy = context.settings.student
    return policy.fewest_inputs <= context.view.frame.dim <= policy.most_inputs


def can_finish(context: ExtractionContext) -> bool:
    """Whether the budget pays for the subspace and the layers of a small network, beside the reserves."""
    rules, dim = context.settings.stopping, context.view.frame.dim
    rank, subspace = min(dim, rules.small_rank), dim * (dim > context.settings.subspace.small_dim)
    normals = max(rules.fewest_normals, rules.normals_to_finish * rank) + subspace
    return context.can_spare(context.copy_reserve, rules.normal_queries * rank * normals)


def is_worth_probing(context: ExtractionContext, state: ExtractionState) -> bool:
    """Whether geometry could use queries that it gets only if no student is worth them."""
    sharing = replace(context, student_labels=student_labels(context, state))
    return _suits_student(context) and can_finish(context) and sharing.copy_reserve > context.copy_reserve


# After each round


def is_progress(state: ExtractionState, geometry: Geometry, rules: StoppingSettings) -> bool:
    """Whether this round's geometry beats that of every round before. A round that does not is a stall."""
    return geometry.score > state.counters.record + rules.least_gain


def is_ready_to_fit(state: ExtractionState, geometry: Geometry, settings: CryptanalysisSettings) -> bool:
    """Whether geometry has an output layer that fits, and has gained since the last fit.

    A large network's fit is slow, and a span in the last hidden layer mostly stands for a rare neuron that is
    still to come. Both wait until a round has found nothing new, or rounds have become dearer than the fit.
    """
    counters, rules, network = state.counters, settings.stopping, geometry.network()
    # If the copy misses most of the boundary, a geometry that reproduces nearly all of it is fitted too.
    is_stuck = state.space.precision.is_float64 and state.best and state.best.check.faults()[1] > 0.5
    mends = is_stuck and geometry.fit >= rules.mending_fit and geometry.score != counters.attempted
    if network is None or not (mends or geometry.score > counters.attempted + rules.least_gain):
        return False
    is_early = len(state.observations.duals) < rules.patient_duals * network.parameters()
    waits = network.parameters() > settings.fit.block or any(network.persistent[-1:])
    if waits and is_early and not counters.stalls:
        return False
    return geometry.fit >= (rules.stalled_fit if counters.stalls else rules.ready_fit)


def has_flawless_copy(state: ExtractionState) -> bool:
    return state.best is not None and state.best.check.flawless


def is_nearly_right(state: ExtractionState, rules: StoppingSettings) -> bool:
    return state.agreement > 1 - rules.nearly_right


def lacks_only_rare_neurons(state: ExtractionState, geometry: Geometry, rules: StoppingSettings) -> bool:
    return is_good_enough(state, rules) or geometry.fit >= rules.ready_fit


def after_round(
    state: ExtractionState, geometry: Geometry, settings: CryptanalysisSettings
) -> EarlyStop | None:
    """Why another round would not help, or None if it may."""
    rules, precision = settings.stopping, state.space.precision
    if int((~state.retired).sum()) > max_duals(state, geometry, settings):
        return EarlyStop(EndReason.TOO_WIDE)
    if not precision.is_float64:
        done = _is_done_with_noise(state, geometry, rules)
        return EarlyStop(EndReason.LOW_PRECISION, noise=precision.noise) if done else None
    large = state.best and state.agreement == 1 and past_polishing(state, state.best.network, settings)
    if large and not geometry.partial_rows:
        return large
    if state.best and state.best.network.passes_inputs_on and _is_all_but_exact(state, rules):
        return EarlyStop(EndReason.RARE_NEURONS)  # further rounds seldom make such a copy exact
    if not _is_done(state, geometry, rules):
        return None
    if large:
        return large
    if geometry.head is not None:
        return EarlyStop(EndReason.RARE_NEURONS)
    layer = len(geometry.complete_layers(rules.solid_coverage)) + 1
    stuck = geometry.stuck_layer(rules.solid_coverage)
    return EarlyStop(EndReason.PERSISTENT_NEURONS if stuck else EndReason.INCOMPLETE_LAYER, layer)


def past_polishing(
    state: ExtractionState, network: SubspaceNetwork, settings: CryptanalysisSettings
) -> EarlyStop | None:
    """Why this copy cannot be refined to the oracle's precision, or None if it can."""
    if network.parameters() > settings.fit.most_polished:
        return EarlyStop(EndReason.TOO_MANY_WEIGHTS, limit=settings.fit.most_polished)
    if is_rough(state.space.frame, state.space.basis.shape[1], settings.subspace):
        return EarlyStop(EndReason.ROUGH_SUBSPACE, limit=settings.subspace.most_sharpened)
    return None


def max_duals(state: ExtractionState, geometry: Geometry, settings: CryptanalysisSettings) -> int:
    """How many duals memory allows, for the widest layer found so far."""
    return dual_capacity(max(state.space.basis.shape[1], geometry.widest), settings)


def _is_all_but_exact(state: ExtractionState, rules: StoppingSettings) -> bool:
    misses_few = state.best is not None and state.best.check.faults()[1] < rules.few_misses
    return state.agreement == 1 or (misses_few and is_nearly_right(state, rules))


def _is_done(state: ExtractionState, geometry: Geometry, rules: StoppingSettings) -> bool:
    """Whether the rounds against a float64 oracle have reached one of their limits."""
    counters, nearly_right = state.counters, is_nearly_right(state, rules)
    return (
        counters.stalls >= (rules.max_stalls // 2 if nearly_right else rules.max_stalls)
        or counters.attempts >= rules.max_attempts
        or counters.round >= rules.max_rounds
        or _duals_per_neuron(state, geometry) >= rules.most_duals
    )


def _is_done_with_noise(state: ExtractionState, geometry: Geometry, rules: StoppingSettings) -> bool:
    """Whether the rounds against a coarser oracle have. Its copy cannot be exact, so a fair one ends them."""
    # In few dimensions a dual says less, and costs less.
    duals = _duals_per_neuron(state, geometry) * min(1, state.space.basis.shape[1] / rules.small_rank)
    return (
        duals > (rules.noisy_duals if geometry.fit > rules.stalled_fit / 2 else 2 * rules.noisy_duals)
        or state.agreement >= rules.poor_below
        or state.counters.stalls >= rules.max_stalls
        or state.counters.round >= rules.max_rounds
    )


def _duals_per_neuron(state: ExtractionState, geometry: Geometry) -> float:
    """All duals over the neurons found, which count as at least 16 so that a slow start ends nothing."""
    return len(state.observations.duals) / max(
        16, sum(hidden.layer.switching for hidden in geometry.hidden_layers)
    )


# After the last round


def is_good_enough(state: ExtractionState, rules: StoppingSettings) -> bool:
    return state.agreement >= rules.grow_below


def has_groundwork(state: ExtractionState, geometry: Geometry, rules: StoppingSettings) -> bool:
    """Whether a tail has an advantage over a student: a layer to stand on, or a far smaller subspace."""
    dim, rank = state.space.basis.shape
    has_layer = geometry.complete_layers(rules.solid_coverage) or geometry.stuck_layer(rules.solid_coverage)
    return bool(has_layer) or 0 < rules.far_smaller * rank <= dim


def fits_before_student(context: ExtractionContext) -> bool:
    """Whether fitting what geometry has found would leave the student its labels, and may spare them."""
    reserve = context.check_reserve + context.student_labels
    return context.can_spare(reserve, context.settings.stopping.ample_queries)


def needs_student(context: ExtractionContext, state: ExtractionState, geometry: Geometry) -> bool:
    """Whether a student on labels alone may beat the best copy, and a tail."""
    rules, small = context.settings.stopping, context.view.frame.dim <= context.settings.student.most_inputs
    if small and state.counters.trainable:
        close = _suits_student(context) and len(geometry.hidden_layers) <= context.settings.student.depth
        if close and context.view.oracle.max_queries is None:
            return not is_nearly_right(state, rules)
        return state.agreement < (1 if close else rules.grow_below)
    return state.agreement < rules.poor_below and not has_groundwork(state, geometry, rules)


def is_worth_fitting(context: ExtractionContext, state: ExtractionState, geometry: Geometry) -> bool:
    """Whether to fit a geometry that was never ready, at the cost of queries that training could use."""
    promising = geometry.fit >= context.settings.stopping.promising_fit or _has_ample_queries(context)
    return geometry.head is not None and geometry.score != state.counters.attempted and promising


def is_worth_growing(context: ExtractionContext, state: ExtractionState) -> bool:
    """Whether to start adding neurons to the best copy."""
    promising = state.agreement >= context.settings.stopping.poor_below or _has_ample_queries(context)
    return state.best is not None and not context.view.oracle.cut_off and promising


def is_growth_over(
    state: ExtractionState, grown: CheckedNetwork, setbacks: int, settings: CryptanalysisSettings
) -> bool:
    """Whether to add no more neurons to `grown`, after so many steps in a row without a clear gain."""
    return (
        is_good_enough(state, settings.stopping)
        or setbacks >= settings.stopping.max_setbacks
        or not (
            len(state.observations.duals) and len(state.fit_points) and grown.origins
        )  # nothing to grow from
        or grown.network.parameters() > settings.fit.block  # each fit would take many times as long
    )


def is_clear_gain(errors_before: float, errors_after: float, rules: StoppingSettings) -> bool:
    return errors_after < rules.clear_gain * errors_before


def needs_tail(state: ExtractionState, geometry: Geometry, student: float, rules: StoppingSettings) -> bool:
    """Whether a tail may beat the best copy, and the `student`'s agreement. It does best on whole layers."""
    below = rules.tail_below if geometry.complete_layers(rules.solid_coverage) else rules.poor_below
    return max(state.agreement, student) < below and has_groundwork(state, geometry, rules)


def prefers_trained(fitted: float, trained: float, rules: StoppingSettings) -> bool:
    """Whether a trained copy may replace a fitted one, given the agreement of each.

    A fitted copy has more of the victim's rows, so if it is good, the trained one must be clearly better.
    """
    return fitted < rules.poor_below or is_clear_gain(1 - fitted, 1 - trained, rules)


def _has_ample_queries(context: ExtractionContext) -> bool:
    return context.can_spare(context.check_reserve, context.settings.stopping.ample_queries)
