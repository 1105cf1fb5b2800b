"""The ADS-C paper's derived metrics. Accuracies, damages and costs are fractions.

A curve is read by straight lines between its measured points, and never beyond its ends.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from extractlab.analysis.replicates import Estimate, Replicates
from paper.grid import AccuracyReader, Unanswerable, over_seeds


@dataclass(frozen=True)
class Decomposition:
    """Section 8-C: what plain ADS takes from the student at one strength."""

    total: Estimate
    safe: Estimate  # survives the margin budget, so it costs no label
    collateral: Estimate  # comes from changed labels; negative if ADS-C does more damage than ADS


def interpolate(xs: Sequence[float], ys: Sequence[float], at: float) -> float | None:
    """y where the line through the points, in the order given, first meets x = `at`. None if never."""
    if xs and xs[0] == at:
        return ys[0]
    for (x0, y0), (x1, y1) in pairwise(zip(xs, ys, strict=True)):
        if min(x0, x1) <= at <= max(x0, x1):
            return y0 + (y1 - y0) * ((at - x0) / (x1 - x0))
    return None


def damage(cell: Replicates, baseline: Replicates) -> Estimate:
    """The accuracy that the student of `cell` lacks beside that of `baseline`."""
    return over_seeds(lambda read: read(baseline) - read(cell), [cell, baseline])


def exchange_rate(cell: Replicates, baseline: Replicates) -> Estimate:
    """Student accuracy lost for each unit of served accuracy lost, from `baseline` on. 1 is break-even.

    From no defense this is the trade-off rate, and from ADS-C it is the exchange rate of section 9.
    """
    cost = cell.cost - baseline.cost
    if cost <= 0:
        return Estimate(None, reason="no served accuracy is lost")
    return over_seeds(lambda read: (read(baseline) - read(cell)) / cost, [cell, baseline])


def matched_damage_cost(cell: Replicates, curve: Sequence[Replicates]) -> Estimate:
    """Section 8-B: the served accuracy that `curve` must spend to hold a student as low as `cell` does."""

    def cost(read: AccuracyReader) -> float:
        if not curve:
            raise Unanswerable("plain ADS was not run with this attacker")
        accuracies = [read(each) for each in curve]
        if read(cell) >= accuracies[0] and not curve[0].defense.strength:
            return curve[0].cost  # there is no damage to match
        if read(cell) > accuracies[0]:
            raise Unanswerable("the weakest strength of ADS that was run already does more damage")
        found = interpolate(accuracies, [each.cost for each in curve], read(cell))
        if found is None:
            raise Unanswerable("no strength of ADS that was run does as much damage")
        return found

    return over_seeds(cost, [cell, *curve])


def decompose(unbudgeted: Replicates, budgeted: Replicates, undefended: Replicates) -> Decomposition:
    """Split the damage of ADS, given ADS-C at the same strength against the same attacker."""
    return Decomposition(
        damage(unbudgeted, undefended), damage(budgeted, undefended), damage(unbudgeted, budgeted)
    )


def advantage_at_matched_kl(cell: Replicates, curve: Sequence[Replicates]) -> Estimate:
    """Section 8-D: how much lower `cell` holds the student than `curve` does at the same served KL."""

    def advantage(read: AccuracyReader) -> float:
        kls = [each.mean("served_kl") for each in curve]
        found = interpolate(kls, [read(each) for each in curve], cell.mean("served_kl"))
        if found is None:
            raise Unanswerable("the served KL lies outside the range of the curve that it is compared with")
        return found - read(cell)

    return over_seeds(advantage, [cell, *curve])


def lower_envelope(cells: Sequence[Replicates]) -> list[Replicates]:
    """The cells that hold the student lower than every cheaper one does, by rising cost."""
    envelope: list[Replicates] = []
    for cell in sorted(cells, key=lambda cell: (cell.cost, cell.accuracy)):
        if not envelope or cell.accuracy < envelope[-1].accuracy:
            envelope.append(cell)
    return envelope
