"""A sweep's trials as a price list: each budget of an attack and a setting is a point of a curve."""

from collections.abc import Sequence

from extractlab.analysis.price_list import PriceList
from extractlab.analysis.replicates import effective_defense, is_student
from extractlab.attacks.interface import AttackerHas
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.evaluation.curves import Point, Serving
from extractlab.evaluation.goals import Baseline
from extractlab.evaluation.result import Result


def sweep_price_list(
    results: Sequence[Result], baseline: Baseline, rows: int, examples: bool
) -> PriceList | None:
    """None if a trial has no scores, as those of release 0.1.0 have not: the others alone would flatter.

    Students have that many `rows`. If `examples` were given, the attacks that recover weights used them.
    """
    defenses = {effective_defense(each): None for each in results}
    names = {each: Serving.PROBABILITIES if each == UNDEFENDED else each.description for each in defenses}
    keep_label = [name for each, name in names.items() if each.keeps_label and each != UNDEFENDED]
    points: dict[tuple[object, ...], Point] = {}
    for result in results:
        if result.scores is None:
            return None
        defense = effective_defense(result)
        has = AttackerHas.DATA if rows or (examples and not is_student(result)) else AttackerHas.NOTHING
        on_labels = defense.keeps_label and not result.attack_kind.reads_probabilities()
        own = sorted((name, value) for name, value in result.settings.items() if name not in defense.settings)
        for serving in (Serving.LABELS, *keep_label) if on_labels else (names[defense],):
            point = Point(result.attack, has, serving, result.seed, result.queries, result.scores)
            points[point.attack, serving, point.seed, point.queries, str(own)] = point
    tried = {point.serving for point in points.values()}
    servings = tuple(each for each in (*names.values(), Serving.LABELS) if each in tried)
    return (
        PriceList(points=tuple(points.values()), baseline=baseline, servings=servings, rows=rows)
        if points
        else None
    )
