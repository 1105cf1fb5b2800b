"""The tunable numbers of weight fitting. Errors are in units of the spread of the victim's logits."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class StudentSettings:
    """What every fit has."""

    # With twice the victim's units, descent rarely ends in a local minimum.
    width: int = 64
    overshoot: float = 1.5  # times the units that pruning kept
    most_width: int = 384
    # Times the channels of a granted convolution. With 1.5, most fits ended without one of the victim's.
    channel_overshoot: int = 3
    fewest_for_channels: int = 1000  # answers, from which on each round changes the channels
    fastest_narrowing: float = 0.8  # the share of them that it leaves at least
    # A round keeps up to this share more than are granted, which carry the linear parts of those with the
    # wrong sign. It then splits and mirrors some more, which are shares of the granted number too.
    spare_share: float = 0.25
    split_channel_share: float = 0.125
    # Of the first convolution, and of later ones, whose inputs are positive and keep many channels on.
    mirrored_shares: tuple[float, float] = (0.125, 0.25)
    split_per_root_error: float = 1.2  # how far the halves move apart. The logits change by its square
    most_split: float = 0.2
    # The lasso is for this many features or more, and falls by the root of fewer, which hold less noise.
    lasso_features: int = 64
    # A short round descends as long as if the answers had doubled so often. Lost channels take time to mend.
    fewest_doublings: float = 0.0
    pruning_rows: int = 3000
    most_values: int = 2**28  # of the points that are kept for training: 1 GiB

    # A fit has stalled if its error has not fallen to this share while its queries grew fourfold.
    least_gain: float = 0.7
    fewest_for_stall: int = 20_000  # queries. Before that, a fit may still be finding the first neurons


@dataclass(frozen=True)
class TwoClassSettings(StudentSettings):
    """A fit to two classes through ADS-C."""

    width: int = 40

    # The share of a round that goes to gradients. They find the neurons, and then single answers gain more.
    slope_share_per_error: float = 18.0
    least_slope_share: float = 0.1
    most_slope_share: float = 0.9
    slopeless_after: int = 100  # queries a feature. A model that has shown no gradient by then may be trees
    most_features: int = 2048  # of a model whose gradients are measured. Their basis takes too long beyond it
    bisected_errors: float = 4.0  # how far to either side of the student's boundary a bisection starts

    reach: float = 0.7  # of the draws, so that points between two of them lie as far out as the data
    unguided_share: float = 0.03
    scatter: float = 0.2  # of the single questions around the student's boundary, in errors

    steps_per_doubling: int = 5000  # from `many_queries` on. Before, they grow with this power of the queries
    many_queries: int = 8000
    steps_growth: float = 0.7
    fewest_steps: int = 20
    batch: int = 384
    rate: float = 1e-2
    rate_per_error: float = 0.3
    # Times the root of the error, over the root of the number of answers. With 0.12, one unit was left.
    lasso: float = 0.035
    pruning_per_error: float = 0.05
    slope_weight: float = 2.0  # of a gradient, beside a single answer
    noise_per_error: float = (
        0.2  # of the loss. With more, labels would outweigh the scale that gradients give
    )

    split_units: int = 16  # in each round
    split_share: float = 0.3  # of a unit's effect, which goes to its copies
    split_noise: float = 0.3  # of their weights


@dataclass(frozen=True)
class ProbingSettings:
    """Looking for the subspace that the victim's first layer reads."""

    fewest_features: int = 128  # with fewer, descent on all of them is cheap enough
    most_rank: int = 300
    least_shrinking: float = 2.5  # a subspace is worth its queries if the features are this many times more
    # Of a finite difference, relative to the point's length: for float64, and two for float32.
    steps: tuple[float, ...] = (1e-7, 5e-5, 4e-4)
    most_noise: float = 3e-3  # of a difference's size
    reach: float = 6.0  # of the points, in the data's spreads. At 1, some of MNIST's neurons never switch
    first_directions: int = 16
    fewest_points: int = 16  # of a sketch. With fewer, a neuron may be off at all of them
    sketch_share: float = 0.25  # of the other queries. It is all that a victim without a subspace costs more
    whole_share: float = 1.3  # and with one. By then, the other answers are enough to fit within it
    most_rank_share: float = 0.8  # of the gradients, and of the directions. A higher rank may yet grow
    most_error: float = 0.05  # of the logits, when a point is projected: at worst, or in the end on average
    most_mended: int = 4  # more points, where it is larger
    batch: int = 1024


@dataclass(frozen=True)
class ProbabilitySettings(StudentSettings):
    """The fields are grouped by the step that reads them."""

    # `few_answers` and `first_search` are for up to this many features, and grow in proportion to more.
    usual_features: int = 100

    # Questions
    unsure_share: float = 0.5  # of a round. The rest is random, and measures the error
    missed_above: float = 30.0  # times the median residual: a point around which it asks again
    candidates: int = 4  # for each such question
    # With convolutions, this share of so many first questions is noise that is as strong in every pixel. It
    # then falls as the queries grow. Real pictures are too smooth to tell the kernels apart.
    noise_share: float = 0.5
    noisy_queries: int = 15_000
    # Through ADS-C with a lower floor, it also learns from answers whose true margin is under this, in
    # log-units. They are off by about as much, which a clone can bear and an exact copy cannot.
    nearly_clean: float = 0.0
    avoids_boundary: bool = False  # through ADS-C, it aims just inside the floor, where the guard meters less
    two_classes: TwoClassSettings = field(default_factory=TwoClassSettings)
    # Far out, a smooth activation is all but a ReLU or a step, which hides its weights, so ask nearer.
    reaches: Mapping[str, float] = field(default_factory=lambda: {"tanh": 0.3, "gelu": 0.5, "silu": 0.5})

    # Descent. A round starts from the last one's weights, so its steps go by how much the answers have grown.
    steps_per_doubling: int = 1400
    few_answers: int = 1000  # with fewer, the steps shrink in proportion, since the fit is poor anyway
    fewest_steps: int = 40
    last_doublings: float = 0.0  # as `fewest_doublings`, for the round that ends the budget
    # A victim that needs more answers than this is large. Steps and batches then grow by the first power of
    # their number, and the lasso, which would keep its weaker neurons out, falls by the second.
    many_answers: int = 5000
    steps_growth: float = 0.5
    lasso_fall: float = 1.0
    most_batch_growth: float = 4.0
    least_error: float = 1e-4  # that the rates follow, since float32 gets no closer
    batch: int = 256
    rate: float = 1e-2
    rate_per_error: float = 1.0  # a good fit is shaken less
    lasso: float = 3e-4
    lasso_per_error: float = 0.004  # more than this erases the victim's weakest neurons
    pruning_per_error: float = 0.03  # a unit goes if the others replace it this closely

    # Within a subspace, a new student starts with twice its dimension in units, and then as many.
    probing: ProbingSettings = ProbingSettings()
    subspace_steps: int = 2000
    subspace_descents: int = 5  # at most. They end once one leaves over `subspace_gain` of the error
    subspace_gain: float = 0.9
    subspace_batch: int = 512
    subspace_rate: float = 6e-3
    held_back: float = 0.08  # of the answers, on which that student is measured
    corrected_below: float = 1e-2  # the error from which Newton's method corrects the measured subspace
    correcting_pruning: float = 0.1  # of the error: the tolerance of the pruning before that

    # A smooth unit that bends too sharply early on stays like a ReLU. The limit eases below that error.
    sharpest: float = 7.0
    sharper_below: float = 0.02

    # The search for an architecture
    first_search: int = 1200  # answers
    # It is tried again once the answers have grown by the first factor, or from that many on, by the second.
    search_growths: tuple[float, float] = (1.6, 3.5)
    frequent_searches: int = 5000
    fast_gain: float = 0.5  # an error that falls to this share over two rounds needs no other one
    explained_by_rounding: float = 1.25  # nor does one within this many times the rounding of coarse scores
    most_depth: int = 5
    shape_steps: int = 1600  # of a replica with a layer more, or with convolutions
    fresh_width: int = 128  # the most that such a one starts with
    trial_steps: int = 300  # of a replica that starts from the student's weights
    fresh_steps: int = 700  # of any other
    fresh_lasso: float = 1e-4
    # The shares of the student's error below which a replica takes over.
    better_activation: float = 0.95
    better_shape: float = 0.9
    poor_error: float = 0.02  # below it, only a replica with `shape_steps` can catch up
    shallower_below: float = 0.005  # the error at which a replica with a layer less takes over
    shallower_within: float = 3.0  # or, after the first finish, this many times the student's

    # Finishing, by Newton's method
    finish_below: float = 1e-3
    finish_growth: float = 1.3  # of the answers, before it is tried again
    polished_rows: int = 8000  # of the answers, or four numbers a weight if that is more

    # A copy is exact once it has predicted so many new answers, with no residual above `solved_below`. They
    # lie further out than any before, where a neuron that is missing would show.
    solved_below: float = 1e-9
    confirming_answers: int = 1000
    confirming_reach: float = 2.0

    def for_convolutions(self) -> "ProbabilitySettings":
        """For a student with convolutions. Its time goes by rows and not by steps."""
        return replace(
            self,
            batch=128,
            most_batch_growth=2.0,
            rate=2e-2,
            rate_per_error=0.3,
            lasso=1e-4,  # the full one would leave a third of the dense units
            overshoot=2.0,
            pruning_per_error=0.015,
            fewest_doublings=0.25,
            last_doublings=0.6,
        )

    def for_features(self, features: int) -> "ProbabilitySettings":
        size = max(1.0, features / self.usual_features)
        return replace(
            self, few_answers=round(size * self.few_answers), first_search=round(size * self.first_search)
        )


@dataclass(frozen=True)
class LabelSettings(StudentSettings):
    """A fit to labels. Its error is the inverse of the sharpness with which it predicts new ones."""

    unguided_share: float = 0.03  # of a round, to find classes and regions that the student lacks
    bisections: int = 8  # of the student's own boundary, before one step along its normal
    nearest_share: float = 0.7  # of the points on it are instead the nearest to random ones
    uniform_share: float = 0.6  # of the draws within a box. The usual ones lie mostly on its walls
    scatter: float = 0.2  # of the questions around that boundary, in errors. It lets the error be measured

    # Scouting for regions that the student lacks
    lopsided_share: float = 0.75  # of random points in one class. Below it, scouting costs more than it finds
    unsure_share: float = 0.1  # of a round: the random points of the lowest margin
    candidates: int = 20  # for each of them
    unsure_reach: float = 0.6  # of their draws, which brings them nearer to the data
    missed_share: float = 0.1  # of a round, at most: noisy copies of points that it got badly wrong
    missed_above: float = 4.0  # errors by which such a point's label was behind
    around_missed: int = 40  # the most copies of each
    missed_noise: float = 0.2  # in usual draws

    steps_per_doubling: int = 400  # at `usual_labels`, and growing with this power of their number
    usual_labels: int = 5000
    steps_growth: float = 0.7
    most_steps_per_doubling: int = 3200
    fewest_steps: int = 20
    batch: int = 1024  # a label's gradient is noisy, and larger batches gain more than further steps do
    rate: float = 1e-2
    rate_per_error: float = 0.3
    lasso: float = 0.07  # times the root of the error, over the root of the number of labels
    pruning_per_error: float = 0.05
    least_off: float = 0.0  # as in `Descent`
    certain_above: float = 30.0  # errors. A label that is further ahead sits the descent out

    # Refining: once there are enough labels, Gauss-Newton steps follow each descent.
    refining_steps: int = 8  # with 0, it never starts
    refined_from: int = 400  # labels for each feature. Earlier, slimming takes away units that are half found
    # It starts only if the error falls to this within that many labels. Else the victim is
    # of another kind, and slimming would harm the student.
    refined_error: float = 0.1
    latest_refined: int = 100_000
    most_refined: int = 20_000  # weights
    refined_below: float = 10.0  # as `certain_above`
    refining_sharper: float = 3.0  # than the error, which dates from before the newest labels
    prior: float = 0.25  # its strength, times the root of the number of labels, over that of the error
    knee_per_error: float = 100.0  # a poor student gains from a lasso on all its units, and a good one loses
    least_knee: float = 1.5  # times the root of the error: about the length of a unit that fits noise
    # A round is then asked in parts, with new units after each: finding them is what takes most labels.
    refined_parts: int = 2
    most_parts: int = 5  # while the error is above `fine_error` and the labels are under `latest_refined`
    part_labels: int = 1200  # the fewest in each of those parts
    most_in_doubt: int = 100_000  # labels. With more, the student is stuck, and further parts only cost time

    # The descent then only has to find new units.
    refined_steps_share: float = 0.7
    fewest_refined_steps: int = 1000  # for each doubling
    descent_sharper: float = 1.5
    refined_lasso: float = 0.012  # the full one would keep the neurons of the second layer out
    new_length: float = 3.0  # of a new unit's weights, times the root of the error
    fine_error: float = 3e-3  # below it, the rate for each error grows by this power, or no unit would turn
    fine_power: float = 0.4
    # If the error has not fallen to this share while the labels doubled, and the first layer is wider than
    # the input, weak units may be mimicking neurons of the next. They are then pruned with this tolerance.
    usual_gain: float = 0.4
    mimic_per_error: float = 0.3
    most_thinnings: int = 4  # descents with it. If they do not help, the victim needs its weak units

    # Slimming. The tolerances are in errors.
    first_pruning: float = 0.03
    first_steps: int = 6
    unflipping_per_error: float = 0.07
    slimming_rows: int = 5000

    # Probing for places where a refined student is far off
    probing_share: float = 0.08  # of a round
    furthest_probe: float = 30.0  # errors from the boundary. The nearest are one away
    following_share: float = 0.2  # of a round, at most: probes around the points that it got badly wrong

    def for_convolutions(self) -> "LabelSettings":
        """For a granted shape, which has only descent. Its time goes by rows and not by steps."""
        return replace(
            self,
            batch=512,
            spare_share=0.5,
            split_channel_share=0.25,
            mirrored_shares=(0.125, 0.5),
            fewest_doublings=0.25,
            least_off=0.04,
            lasso=0.012,  # the full one would erase a mirrored channel before it has found a bend
            rate=2e-2,
            rate_per_error=1.4,
            pruning_per_error=0.1,
            descent_sharper=2.0,
            certain_above=12.0,
        )

    def within(self, steps: int) -> "LabelSettings":
        """The settings with at most that many steps for each doubling of the labels."""
        most = min(steps, self.most_steps_per_doubling)
        return replace(self, most_steps_per_doubling=most, fewest_steps=min(self.fewest_steps, 1 + most // 4))
