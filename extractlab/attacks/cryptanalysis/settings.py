"""The tunable numbers of an extraction, grouped by stage, each with the reason for its value.

`stopping.py` holds the rules that read `StoppingSettings`. Three kinds of number stay beside their code:
limits of the machine (what float64 resolves, batches that fit a cache), the definition of `exact`, and those
of the tools that all stages share (the frame, bisection, normals and error propagation).

A *scale* is a multiple of the data's spread. Lengths are relative to a point's magnitude (see `frame.py`).
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReserveSettings:
    """What the earlier phases leave of a budget: a share for each later one, up to what that can use."""

    final_check_queries: int = 70_000  # 50,000 random inputs, and both sides of 10,000 boundary points
    check_share: float = 0.1  # a copy that was not checked is reported as failed
    # Without geometry, a check only measures the agreement: with this share, or so many if that is more.
    student_check_share: float = 0.03
    student_check_queries: int = 2000
    trial_check_queries: int = 21_000  # enough to rank one copy against another
    copy_queries: int = 1_000_000  # for fitting or training a copy on whatever geometry has found
    copy_share: float = 0.2  # the rest goes to geometry, which alone can make the copy exact


@dataclass(frozen=True)
class StoppingSettings:
    """When to skip geometry, fit a copy, end the rounds, and fall back on growth or training."""

    # A budget under `fewest_normals` full normals cannot reach even the first layer, and gets no survey. To
    # finish, geometry needs the second number of them for each dimension, since its layers are about as wide.
    fewest_normals: int = 120
    normals_to_finish: int = 12
    normal_queries: int = 28  # per dimension: about one bisection to 25 bits
    small_rank: int = 32  # assumed for that estimate, since the subspace is not known yet

    least_gain: float = 0.5  # in the geometry's score, to which a new neuron adds at least 1
    # The share of the segments that geometry must reproduce before its copy is worth the queries of a fit.
    ready_fit: float = 0.95
    stalled_fit: float = 0.8  # the same after a round without gain, when waiting promises little
    mending_fit: float = 0.99  # the same after a copy that missed most of the boundary, even without gain
    patient_duals: float = 4.0  # for each weight. From then on, a round costs more queries than a fit

    max_rounds: int = 48  # bounds the time on a victim that keeps yielding a little
    max_stalls: int = 4  # rounds in a row without gain. Each searches harder than the one before
    max_attempts: int = 4  # fitted copies that fail the check. Each costs a fit and a check
    nearly_right: float = 1e-4  # a copy that is wrong on fewer inputs than this gets half the stalls
    few_misses: float = 0.02  # of its boundary points: such a copy that passes inputs on ends the rounds
    most_duals: int = 400  # per neuron found, beyond which more of them add nothing
    noisy_duals: int = 36  # the same with a noisy oracle, where fitting takes over much sooner

    # Agreements of the best copy, below which it is worth more queries.
    grow_below: float = 0.9995  # it is given more neurons
    tail_below: float = 0.998  # a tail is trained on the complete layers, which seldom does better than this
    poor_below: float = 0.97  # even a student on labels alone may do better
    solid_coverage: float = 0.95  # a tail cannot mend a layer that is known on less of the boundary
    far_smaller: int = 4  # in a subspace so many times smaller than the input, a tail beats a student
    # Fitting a poor start seldom ends well. It is tried only if the start reproduces this share of the
    # segments, or so many queries are left that training will not miss them.
    promising_fit: float = 0.4
    ample_queries: int = 600_000
    clear_gain: float = 0.8  # a change that leaves this share of the errors did not clearly help
    max_setbacks: int = 2  # steps of growth in a row without a clear gain. One may be chance


@dataclass(frozen=True)
class SurveySettings:
    """Measuring the oracle's noise and the boundary's curvature."""

    points: int = 24  # enough for a median and a lowest tenth
    noise_margin: float = 2.0  # over the median, since noise varies from place to place
    # Above this, a normal is too blurred to show which neuron bent it. float32 gives about 3e-7.
    noise_limit: float = 3e-5
    repeats: int = 16  # of each input, so that an oracle that is not deterministic shows it
    # A boundary that sags by this much over a unit step is smooth, not flat with rare bends.
    curvature_limit: float = 1e-4


@dataclass(frozen=True)
class SubspaceSettings:
    """Finding the row space of the first layer."""

    scales: tuple[float, ...] = (1.0, 3.0, 10.0, 30.0)  # a rare neuron shows its direction only far out
    batch: int = 6  # full normals per step: each costs as much as screening hundreds of points
    batch_share: float = 0.125  # of the rank so far, while every normal adds to it. So many may be wasted
    task_numbers: int = 2**17  # in one batch of a task's queries, which then stays in the processor's cache
    gpu_task_numbers: int = 2**24  # the same on a GPU, which waits for Python between small batches
    fewest_lines: int = 32  # bisected by one task, however large the input
    screens: tuple[int, ...] = (48, 768)  # points searched for a missing direction: first few, at last many
    small_dim: int = 40  # up to this size, the saving does not pay for finding the subspace
    # In a box, neurons that are rarely on hide their directions, and the subspace would lose them.
    small_dim_in_box: int = 128
    full_share: float = 0.75  # of the input space. Once it is spanned, the rest is not worth leaving out
    most_inputs: int = 8192  # a normal takes 28 queries for each, so its time grows with their square
    most_rank: int = 400  # the errors of a layer's rows take its width cubed: 512 MB, and a few copies
    # Beyond this rank no copy is refined to the oracle's precision, so the subspace need not be either.
    most_sharpened: int = 100
    # With more inputs than the first number, a normal is measured only to this error in each coordinate. That
    # leaves a copy wrong on about one input in 100,000, unless the subspace is sharpened.
    coarse_from: int = 256
    coarse_error: float = 2.0**-23
    pilots: int = 8  # rough slopes at each point, which show how large the others will be
    leaks: tuple[float, ...] = (1e-2, 1e-4, 1e-6)  # the slopes out of the subspace that are screened for
    # A step out of the subspace crosses almost no bend, so it can be long and its slope precise.
    long_step: float = 0.25
    long_step_in_box: float = 0.02  # stays within the margin that starts keep from the walls


@dataclass(frozen=True)
class RoundSettings:
    """How many walkers a round sends, and from where."""

    near_scales: tuple[float, ...] = (1.0, 3.0)  # where the copy is checked
    far_scales: tuple[float, ...] = (1.0, 3.0, 10.0, 30.0)  # many neurons switch only far from the data
    # A neuron whose rarer side has less than this share of inputs suggests that others are rarer still.
    lopsided: float = 0.25
    steps: int = 12  # bends per walker. A start costs a full normal, but one walk's duals are much alike
    fewest_walkers: int = 32  # per round: fewer waste the oracle's batches
    most_walkers: int = 64  # per task: more share out badly among workers
    task_numbers: int = (
        2**18
    )  # in the probes of a task's normals. A larger victim has fewer walkers to a task
    task_squares: int = (
        2**16
    )  # the same within the subspace, where each of a walker's steps takes its rank squared
    gpu_task_numbers: int = 2**26  # a GPU takes as long for a small batch as for one of this size
    most_tasks: int = 64  # in a round. Beyond, larger tasks are the more efficient
    walkers_per_neuron: float = 0.5  # of the widest layer, in a round
    # New segments per round, as a share of all so far. Reading all the duals again in every round then stays
    # a bounded share of the time.
    growth: float = 0.1
    # Normals start this coarse, since each digit costs a fifth of the queries, and the final fit supplies the
    # rest more cheaply. They get finer by the factor for each sign of faint or rare neurons: a round without
    # gain, a copy that failed, and far starts or a subspace above the rank. Beyond the depth they are finest.
    coarse_error: float = 2.0**-18.5
    refining: float = 6.0
    coarse_rank: int = 48
    coarse_depth: int = 3
    wrong_starts: int = 64  # where a copy missed the boundary. A missing neuron is near, and a few find it
    smallest_task: int = 1000  # queries; less buys no normal
    # A row needs a dual for each weight, up to the first number, and the second number more. Further ones add
    # time but no precision, unless they were measured and the row has an error above the third.
    kept_duals: int = 64
    spare_duals: int = 16
    known_error: float = 1e-4


@dataclass(frozen=True)
class WalkSettings:
    """Walking from bend to bend, and heading for weights that are still unknown."""

    first_stride: float = 0.1  # about the length of a segment in a network of a hundred neurons
    longest_segment: float = 8.0  # a patch that runs further than this is taken to be unbounded
    bend_slope: float = 0.03  # the usual change of one coordinate of the normal at a bend
    flat_margin: float = 6.0  # standard errors by which the boundary may leave a plane and count as flat
    min_bend: float = 30.0  # a bend under this many times the normals' error has no usable direction
    # A normal is first sought behind a layer only if that is known on this share of the boundary, since a
    # wrong guess costs a second search.
    trusted_coverage: float = 0.85

    targeted_steps: int = 8  # after so many, a targeted walker has reached its target or lost it
    # Behind a layer wider than this, a gate is more bends away in proportion, and fewer walkers get there.
    narrow: int = 48
    tries_per_gap: int = 4
    sampled_segments: int = 1000  # enough to judge how often a feature is on
    unknown_error: float = 0.05  # a weight with this error, in a row of gradient 1, has not been seen
    nearest_starts: int = 4  # a start is drawn from so many, so that a hopeless one is not tried every round
    sidestep: float = 1.0  # 45° beside an unexplained dual, to cross its neuron at a new place
    standoff: float = 0.03  # a targeted walker reaches its gate this far from its target's surface
    # It then keeps the gate opening at this rate while it crosses that surface. The unknown weight on the
    # gate cannot turn it away at so low a rate, and the dual still lies well past the gate.
    opening_rate: float = 0.25


@dataclass(frozen=True)
class SignatureSettings:
    """Weighing a dual's constraints, and grouping the duals by neuron."""

    error_margin: float = 2.0  # a dual's estimate of its errors rests on two probes, and is often too low
    # An inferred normal repeats the error of the row that it came from, so it must not outvote measured ones.
    inferred_penalty: float = 10.0
    # A row that is zero on all the features that are on meets any constraint. Its gradient must be this share
    # of a typical one.
    least_gradient: float = 2e-3

    # A match must be e^16, ten million, times likelier than chance: about the number of pairs tried.
    min_evidence: float = 16.0
    max_seeds: int = 1024  # each meets every dual once, so a cap keeps the time linear in the duals
    seed_batch: int = 64  # seeds scored at once. Those that an earlier one's cluster takes are wasted
    partners: int = 6  # per seed, for the costly exact test. Rounds without gain double it, twice at most
    max_growth_steps: int = 16  # bounds the time on a cluster that never settles
    max_merges: int = 4  # passes. Each can only join what the one before has changed
    max_pieces: int = 160  # tentative clusters to merge, which takes time quadratic in their number
    merge_limit: float = 2.0  # times a dual's χ² limit, since both clusters of a merge have errors
    sharp: float = 100.0  # a row whose surface is known to this many of a dual's errors tests it by position
    worth_mending: int = 20  # duals. A smaller false cluster is nearly always a piece of a deeper neuron
    planes_per_solve: int = 48  # further members add only their positions, which is far cheaper

    shared_from: int = 48  # features. A narrower layer is clustered sooner than it could be sent to workers
    clusters_per_task: int = 2  # so that a layer of 128 has work for 64 workers
    claiming: int = 8  # duals. A smaller cluster may be a piece of another, which may then take them
    seeds_per_task: int = 8
    first_seed_tasks: int = 8  # then twice as many each time, since early seeds often find the same neuron


@dataclass(frozen=True)
class RowSettings:
    """Telling a layer's true rows from what only passes for a neuron."""

    # A true neuron bends the boundary wherever it switches, so it switches inside a segment only when the
    # bend is too faint to see. That is rare in float64, and common with a noisy oracle.
    crossings_per_dual: float = 0.06
    noisy_crossings_per_dual: float = 1.0
    crossing_margin: float = (
        5.0  # standard errors, by which both ends of such a segment must be off the neuron
    )
    overshoot: float = 0.25  # a faint bend is noticed late, so a segment may end this far past its neuron
    grazing: float = 1e-3  # so little past its neuron, relative to the features, a segment is still flat
    noisy_members: int = 4  # with a noisy oracle, fewer duals can match by chance
    # A partly known row can seem to switch where it is unknown, so a tentative cluster must stay flat across
    # one more of the solid rows for every so many of them.
    rows_per_switch: int = 7
    rows_per_solid_switch: int = 24  # in a wide layer, a deeper neuron is nearly flat across a few rows
    many_duals: int = 24  # a cluster this large in few regions is a rare neuron, not a piece of a deeper one
    frequent_duals: int = 8  # from so many on, a cluster is unlikely to be a piece of a deeper neuron
    # A true row's duals lie on both sides of at least this share of the rows that random duals would.
    straddled: float = 0.25
    shared: float = 0.2  # a cluster with this share of its duals in common with a larger one is part of it
    faintest: float = 0.03  # the least that a row is scaled by, so that the next layer still sees it
    # The duals of a true row differ in the other neurons about as much as any duals do. With noise, a deeper
    # neuron can pass for flat across faint neurons, but its duals then differ by less than this share.
    min_diversity: float = 0.3
    known_error: float = 0.02  # a row is known where its error is under this share of its typical value
    most_lenience: float = 8.0  # a faint neuron's row is less precise, and matters less by as much
    sampled_segments: int = 512  # enough to judge where a row is known
    min_coverage: float = 0.5  # a row known on less of the boundary would leave the next layer few duals
    # Imprecise duals of a neuron of the layer below give a row that reads only that feature, to this cosine.
    unit_vector: float = 0.9995
    # Two rows with this cosine are one neuron, and a duplicate row would stall the next layer.
    duplicate: float = 0.9999
    noisy_duplicate: float = 0.99

    slope_scatter: float = 0.01  # of the duals' slopes. They scatter far more while a row is missing
    smallest_slope: float = 1e-4  # anything less is ReLU's zero, measured with an error


@dataclass(frozen=True)
class SignSettings:
    """Testing signs against the normals, and searching for them."""

    patches: int = 384  # every flip costs time in proportion to them
    # A wide layer gets fewer, as each costs its width squared and says more.
    patch_numbers: int = 2**21
    fewest_patches: int = 96
    # Directions of the Jacobian that are weaker than this share of its strongest, or within this factor of
    # the normal's own error, would only magnify errors.
    weak_share: float = 1e-4
    weak_margin: float = 30.0
    miss_margin: float = 10.0  # standard errors by which a normal may lie outside a span and still be in it
    miss_ceiling: float = 0.05  # a patch that cannot resolve this much says nothing

    # Per patch, a wrong sign costs an energy of about 0.1 to 3. The hottest replica climbs the small ones.
    hottest: float = 0.3
    cooling: float = 3.0  # between neighbouring replicas, near enough for them to exchange states
    flips_per_epoch: int = 8  # few, since the vote that the search starts from has most signs right
    # The variance allowed outside the active rows' span. The loose value gives a smooth energy that leads
    # close to the answer. The tight one rewards normals that are explained exactly, and is as far as rank-one
    # updates hold.
    slack: float = 1e-3
    tight_slack: float = 1e-6


@dataclass(frozen=True)
class PersistentSettings:
    """Cross-layer extraction: the span of the neurons that never switch, and weights that no dual shows."""

    # A layer lacks nothing if it explains this share of the normals. The rest is left to rare neurons.
    complete_share: float = 0.9
    min_patches: int = 24  # with fewer that have room to disagree, a fit proves nothing
    max_rank: int = 10  # beyond it, the layer passes all its inputs through, which needs no fit
    # Signs are searched for at these ranks. At the others a wrong sign costs a rank, taken out afterwards.
    searched_ranks: tuple[int, ...] = (1, 3, 6)
    inside_span: float = 1e-2  # a row this close to the span only makes up there for its wrong sign
    max_iterations: int = 16  # of Gauss–Newton, which bounds the time spent on a rank that is too low
    stalled: float = 0.93  # an iteration that leaves this share of the misfit has converged
    blind: float = 3e-3  # a direction is not pinned down if its error could move a unit normal by this much

    most_missing: float = 0.4  # of the subspace. With more rows missing, their span saves walkers nothing

    tested_duals: int = 96  # per cluster of the next layer, which bounds the size of its eigenproblem
    margin: float = 10.0  # standard errors within which an eigenvalue counts as zero
    isolation: float = 1e4  # between the smallest eigenvalue and the next, or two rows would fit
    unseen: float = 1e-4  # a direction this much weaker than the strongest has not been seen
    spare_rows: int = 3  # any q rows span q dimensions, so a span needs this many more to vouch for it

    sure_weight: float = 2e-3  # the error up to which a weight of the next layer is evidence of a sign
    sign_error: float = 0.05  # of an estimate that is 0 for a right sign, and 1 for a wrong one
    reweightings: int = 6

    unknown_spread: float = 0.02  # of a direction that no dual has seen, in a row of gradient 1
    confident: float = 1.5  # standard errors from zero, from which on a point shows a neuron's state
    sharpness: float = 8.0  # of the logistic loss, per standard error: nearly a hard constraint
    newton_steps: int = 6  # only the side matters, so the weights need not converge


@dataclass(frozen=True)
class LayerSettings:
    """Going from one layer to the next."""

    max_depth: int = 24  # bounds the time when false rows keep making layers
    min_segments: int = 32  # fewer cannot test a layer
    max_segments: int = 5000  # more add time, but no certainty
    most_numbers: int = 10**7  # duals times the width. Reading them takes about 30 times that: 2.4 GB
    most_blur: float = 0.15  # radians. A dual whose plane is less sure would match its neighbours too
    # Points are left out where the known layers are this many times less sure than a normal, within limits.
    doubt_margin: float = 100.0
    least_doubt: float = 1e-4
    most_doubt: float = 1e-2

    # Shares of the normals that a layer explains.
    settled_share: float = 0.995  # no more rows are sought
    whole_share: float = 0.98  # it is built on as it is, although passing its inputs through is an option
    # What a layer lacks will be slow to come once its median row has this many duals per weight, and a round
    # adds no more than this share to its frequent rows.
    stable_duals: float = 0.35
    stable_growth: float = 0.15
    expansive: float = 1.5  # with more rows than this many times its inputs, the normals cannot show signs
    last_layer_share: float = 0.4  # with a smaller share of its duals unexplained, a layer may be the last
    wide: int = 48  # rows, beyond which a search for signs or an output layer takes seconds
    # Over more inputs than this, a span takes minutes to fit and passing them through doubles the next's,
    # so an incomplete layer first waits for more duals.
    open_up_to: int = 96
    wide_last_layer_share: float = 0.15  # so that it is not tried on a layer below one of a quarter its width
    # On a corner of the boundary any layer passes for the last, so a copy starts only from one that is known
    # on this share.
    broad_coverage: float = 0.5


@dataclass(frozen=True)
class OutputSettings:
    """Fitting the output layer, which also tests whether a hidden layer is the last."""

    segments: int = 1200  # each gives an equation per dimension, so more add time but little precision
    directions: int = 40  # of a larger subspace, so many are sampled
    most_unknowns: int = 8000  # the equations are solved densely, in 512 MB
    shared_unknowns: int = 1000  # with more, a fit takes about half a second, and goes to a worker
    iterations: int = 10  # of reweighting, which ends sooner once the weights settle
    fit_margin: float = 30.0  # standard errors within which a segment counts as reproduced
    fit_ceiling: float = 0.03  # a hidden layer too few leaves normals further off than this

    # Shares of the segments that an output layer reproduces.
    min_fit: float = 0.75  # the depth is right, and rare neurons account for the rest
    noisy_fit: float = 0.5  # the same with a noisy oracle, when faint neurons are missing below
    good_fit: float = 0.97  # the layer below is taken as it is, without a search for signs or a span
    tried_ranks: int = 4  # rows of rare classes pad a span, so this many of the lowest ranks are tried first
    well_seen: int = 30  # segments, from which on a class's row is evidence about signs
    pass_through_ridge: float = 100.0  # where the segments leave a choice, prefer neurons to persistent units


@dataclass(frozen=True)
class FitSettings:
    """Fitting all weights to boundary points by Levenberg–Marquardt."""

    scales: tuple[float, ...] = (1.0, 1.0, 3.0)  # of the points: mostly where the copy will be used
    free_points: int = 1200  # from the walks. They reach rare neurons, but are less precise than fresh ones
    # With a float64 oracle, up to this many of them for each weight are bisected further, in place of fresh
    # ones. That costs a third as much, but the points of one walk are much alike.
    walked_share: float = 0.55
    least_density: float = 1.2  # points for each weight that must be left, if coarser ones are to be dropped
    steps: int = 14  # per pass: enough for the Cauchy scale to shrink from 1 to rounding
    passes: int = 5  # each buys points where the copy is still wrong. They end sooner when that stops helping
    # Of a network with more than one block of weights, the least sure block is fitted first. The others keep
    # the errors of geometry, which hide any miss under `rough_miss`.
    sure_error: float = 1e-4  # of a weight, in a row of gradient 1
    rough_miss: float = 1e-5
    rough_steps: int = 6  # per pass, since its Cauchy scale need shrink only that far
    # Such a copy is then refined as a whole, if it is this good and no larger. Beyond, that would take hours.
    polished_from: float = 0.999
    most_polished: int = 60_000
    # Beyond `most_dense` parameters, a step takes many times as long.
    large_steps: int = 4
    large_passes: int = 2
    screened: int = 2  # points per parameter that are screened for errors after a pass, at two queries each
    # A point is worth no more digits than the copy can gain in one fit. A copy that misses by more than
    # `coarse_miss` is still only a statistical fit, and gains far fewer.
    max_gain: float = 1e-9
    coarse_gain: float = 1e-2
    coarse_miss: float = 1e-3
    stuck_above: float = 3.0  # so does one that misses by this many times the precision of its last points

    block: int = 4500  # parameters whose normal equations take 160 MB, and about a second to factorise
    # Up to so many, they are factorised all the same, in 2 GB. With barely more points than weights,
    # conjugate gradients take longer without.
    most_dense: int = 10_000
    # Points times weights squared, summed over a fit's factorisations: five minutes of one core. A copy
    # with the victim's neurons needs one or two of them. Any other gains ever less from more.
    most_work: float = 1e13
    gradient_steps: int = 60  # after so many, that factor is stale
    large_gradient_steps: int = 400  # with more parameters, whose preconditioner is only an approximation
    # A step that leaves more than this share of the cost is followed by up to so many shorter ones, each with
    # that share of the iterations, before it is judged.
    good_step: float = 0.4
    straight_below: float = 0.2  # but not if the linearisation foresaw all but this share of its misses
    corrections: int = 3
    correcting_share: float = 0.2
    step_accuracy: float = 1e-3  # the equations are only a linearisation, so more would be wasted
    # The Cauchy scale stays above this share of the residuals. Less would fit half and ignore the rest.
    bulk: float = 0.85
    anchored_below: float = 1e-4  # the miss. Further off, a weight that is held still may be the wrong one
    left_off: float = 1e-3  # a fit ends once fewer of its points are further off than their own errors
    cooling: float = 10.0  # the least that it shrinks by in a step, until it reaches the bulk
    far_miss: float = 3e-5  # above this, every step changes the equations too much to reuse their factors


@dataclass(frozen=True)
class GrowthSettings:
    """Adding neurons to a fitted copy."""

    candidates: int = 400  # duals tried as a new row, per layer. Scoring one is cheap
    points: int = 6000  # of the boundary, which bounds the time for scoring
    ascent_steps: int = 40  # of Adam. The fit that follows does the rest
    ascent_rate: float = 0.05  # relative to a row's length, so that the steps can turn it right round
    new_neurons: int = 8  # per step. Each step costs a whole fit, but spare neurons overfit
    similar: float = 0.8  # the correlation above which two candidates would do the same job
    # Of a new neuron's outputs: too small to harm, and large enough to give its row a gradient.
    first_weight: float = 1e-3


@dataclass(frozen=True)
class StudentPolicy:
    """When a student is fitted to labels alone, and to how many."""

    most_labels: int = 400_000
    most_numbers: int = 2**31  # in all its questions. It would forget older ones
    labels_per_input: int = 12_500  # that geometry leaves for it, up to the most. Small models need fewer
    most_inputs: int = 100  # with more, a student is slow, and far worse than a tail on recovered layers
    fewest_inputs: int = 17  # with fewer, geometry costs so little that a student only stands in for it
    depth: int = 2  # its hidden layers. Of a deeper victim it makes no better than a fair copy
    finest: float = 5e-6  # its error, at which it ends: it is then wrong on far under one input in 100,000
    # Where its labels could keep geometry from finishing, a small student first shows whether they are worth
    # it: on so many labels for each input, and with so many more to score it.
    probe_labels: int = 80
    probe_checks: int = 500
    hopeless: float = 0.3  # its share of errors. Trained networks give under 0.2, and deep random ones 0.6
    # Two copies are compared on up to so many inputs on which they differ, among the second number.
    disputed: int = 400
    compared: int = 300_000


@dataclass(frozen=True)
class TailSettings:
    """Training new layers above the recovered ones: on labels, and then on boundary points."""

    most_labels: int = 400_000  # the steps could not make use of more
    most_numbers: int = 60_000_000  # bounds the memory for their features, at 240 MB
    # Few labels would be overfitted, so steps grow with them, up to `tail_steps`.
    fewest_steps: int = 500
    labels_per_step: int = 12
    width: int = 96  # a student that is wider than the victim trains more surely
    scales: tuple[float, ...] = (1.0, 1.0, 1.0, 3.0)  # mostly where the copy will be used
    phases: int = 4  # the first asks about random inputs, the others about the student's own boundary
    most_points: int = (
        12_000  # of that boundary per phase. They are slow to find, so beyond it each is reused
    )
    nearby: float = 0.15  # how far from it they lie at first. This halves with each phase, as the errors do
    batch: int = 256  # a step on fewer rows is hardly faster
    rate: float = 1e-2  # of Adam, on standardised features. It halves with each phase

    # A boundary point says how far off the copy still is, and a label does not, so points get most queries.
    point_queries_per_label: int = 4
    fewest_polishing: int = 100_000  # queries; fewer are better spent on labels alone
    point_scales: tuple[float, ...] = (1.0, 1.0, 3.0)  # as for the final fit
    miss: float = 1e-2  # of a copy that was trained on labels: the search for each point starts this wide
    tolerance: float = 5e-4  # of a point: less than the polished copy's miss
    point_queries: int = 10  # about what one costs, from that width to that tolerance
    points_per_step: int = 12  # more steps than that allows would overfit them
    # Per step. Labels only have to keep the logits from shrinking, so they are fewer.
    batch_points: int = 1024
    batch_labels: int = 384
    quadratic: float = 0.03  # in logits. Larger gaps all pull alike, as each costs agreement in proportion
    polish_rate: float = 1e-2  # of SOAP, whose steps are about as long as Adam's
    warmup_steps: int = 100  # SOAP's averages start at zero, and remember about this many steps


@dataclass(frozen=True)
class CryptanalysisSettings:
    """Everything that can be chosen about an extraction. The plain fields are keys of a sweep file."""

    seed: int = 0
    cross_layer: bool = True
    replicas: int = 3  # of the sign search, each at its own temperature
    marks_per_parameter: float = 1.25  # fresh boundary points for the final fit: just over one per unknown
    growth_steps: int = 8  # each adds a few neurons to a copy that is not good enough
    tail_steps: int = 6000  # of training, where geometry stalls. Weight fitting takes half for each doubling

    reserves: ReserveSettings = ReserveSettings()
    stopping: StoppingSettings = StoppingSettings()
    survey: SurveySettings = SurveySettings()
    subspace: SubspaceSettings = SubspaceSettings()
    rounds: RoundSettings = RoundSettings()
    walk: WalkSettings = WalkSettings()
    signatures: SignatureSettings = SignatureSettings()
    rows: RowSettings = RowSettings()
    signs: SignSettings = SignSettings()
    persistent: PersistentSettings = PersistentSettings()
    layers: LayerSettings = LayerSettings()
    output: OutputSettings = OutputSettings()
    fit: FitSettings = FitSettings()
    growth: GrowthSettings = GrowthSettings()
    student: StudentPolicy = StudentPolicy()
    tail: TailSettings = TailSettings()
