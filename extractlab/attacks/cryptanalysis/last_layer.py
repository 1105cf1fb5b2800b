"""Trying a hidden layer as the last one. The output layer then also settles its signs and its span."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from extractlab.attacks.cryptanalysis.arrays import Draws, identity
from extractlab.attacks.cryptanalysis.crosslayer import fold
from extractlab.attacks.cryptanalysis.head import Head, fit_head
from extractlab.attacks.cryptanalysis.network import NEVER
from extractlab.attacks.cryptanalysis.orient import Orientation
from extractlab.attacks.cryptanalysis.prefix import with_bias
from extractlab.attacks.cryptanalysis.stratum import Reading, Stratum

SEGMENTS = 1200
MOST_UNKNOWNS = 8000
MIN_FIT = 0.75  # the share of the segments that an output layer must reproduce
GOOD_FIT = 0.97  # ... and from which on the layer is taken as it is
TRIED_RANKS = 4
WELL_SEEN = 30  # segments, from which on a class's row is evidence about signs
PASS_THROUGH_RIDGE = 100.0  # where the segments leave a choice, prefer neurons to persistent units


@dataclass(frozen=True)
class Ending:
    orientation: Orientation
    head: Tensor  # (K, m + 1)
    fit: float  # the share of the known segments that it reproduces
    miss: float  # how far it is off their normals, typically


def find_ending(
    reading: Reading, found: Orientation, classes: int, cross_layer: bool, draws: Draws
) -> Ending:
    """The best output layer on top of these rows. Its `fit` says whether they are the last."""
    pairs = reading.stratum.segments.classes[reading.known]
    counts = pairs.flatten().bincount()
    # The equations are solved densely, so with very many classes the rarest are left to the final fit.
    features = len(reading.rows.members) + reading.rows.layer.rows.shape[1]
    solved = counts.argsort(descending=True, stable=True)[: max(2, MOST_UNKNOWNS // features)]
    order = draws.uniform(len(pairs)).log() * counts[pairs].amin(1)
    affordable = torch.isin(pairs, solved).all(1)
    chosen = reading.known[
        order.masked_fill(~affordable, -torch.inf).topk(max(1, min(SEGMENTS, int(affordable.sum())))).indices
    ]
    head = _head(reading, found, chosen, classes)
    if head.share < GOOD_FIT:
        weights = reading.rows.layer.rows[:, :-1]
        stacked = Orientation(found.signs, identity(weights.shape[1], weights))
        wide = _head(reading, stacked, chosen, classes)
        other, narrow = stacked, wide
        if wide.share >= MIN_FIT:
            folded = _folded(reading, stacked, wide, chosen)
            # Rows of rare classes are imprecise and pad the span, so its strongest directions may be enough.
            for rank in sorted({*range(min(len(folded.span), TRIED_RANKS)), len(folded.span)}):
                cut = replace(folded, span=folded.span[:rank])
                if (trial := _head(reading, cut, chosen, classes)).share >= wide.share - 0.02:
                    other, narrow = cut, trial
                    break
        # Spare features always fit a little more, and cost the rare classes their determination.
        margin = 0.15 if found.explained >= GOOD_FIT and len(other.span) else 0.01
        better = narrow.share > head.share + margin or (head.share < MIN_FIT and narrow.miss < head.miss / 2)
        if better and (cross_layer or not len(other.span)):
            found, head = other, narrow
    orientation = Orientation(found.signs, found.span, True, error=found.error)
    return Ending(orientation, _with_unseen(head), head.share, head.miss)


def linear_head(stratum: Stratum, classes: int) -> tuple[Tensor, float]:
    """An output layer straight on the inputs, and the share of the segments that it reproduces."""
    segments, local = stratum.segments[:SEGMENTS], stratum.at_segments[:SEGMENTS]
    ridge = torch.ones_like(with_bias(local.value)[0])
    if len(segments.classes.unique()) * len(ridge) > MOST_UNKNOWNS:
        return ridge.new_zeros(classes, len(ridge)), 0.0
    head = fit_head(local, segments.normal, segments.error, segments.classes, classes, ridge)
    return _with_unseen(head), head.share


def _with_unseen(head: Head) -> Tensor:
    """The head's rows, with the classes that no segment showed made to lose."""
    rows = head.rows.clone()
    rows[~rows.any(1), -1] = NEVER
    return rows


def _folded(reading: Reading, found: Orientation, head: Head, chosen: Tensor) -> Orientation:
    """Read signs and span from an output layer on stacked features, which needed neither."""
    weights, classes = reading.rows.layer.rows[:, :-1], len(head.rows)
    support = reading.stratum.segments.classes[chosen][head.fits].flatten().bincount(minlength=classes)
    readers = head.rows[support >= min(WELL_SEEN, int(support.topk(2).values[1])), :-1]
    signed, slope = weights * found.signs[:, None], reading.stratum.prefix.slope
    folded = fold(readers - readers.mean(0), signed, slope, max(1e-5, 10 * head.miss))
    return Orientation(found.signs * folded.signs, folded.span, error=head.miss)


def _head(reading: Reading, found: Orientation, chosen: Tensor, classes: int) -> Head:
    layer, segments = found.applied(reading.rows.layer), reading.stratum.segments[chosen]
    local = reading.outputs(layer, found.signs, chosen)
    ridge = torch.ones(len(layer.rows) + 1, dtype=layer.rows.dtype, device=layer.rows.device)
    ridge[layer.switching : -1] = PASS_THROUGH_RIDGE
    error = torch.hypot(segments.error, local.doubt().nan_to_num(1.0, 1.0))
    return fit_head(local, segments.normal, error, segments.classes, classes, ridge)
