"""A sweep's trials as a price list: each budget of an attack and a setting is a point of a curve."""

from collections.abc import Sequence

from extractlab.analysis.price_list import PriceList
from extractlab.analysis.replicates import effective_defense, is_student
from extractlab.attacks.planning import AttackerHas
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.serving import AS_IT_IS, LABELS
from extractlab.evaluation.goals import Baseline
from extractlab.evaluation.result import Result
from extractlab.evaluation.runs import Point


def sweep_price_list(
    results: Sequence[Result], baseline: Baseline, rows: int, examples: bool
) -> PriceList | None:
    """None if a trial was stored without scores, since the others alone would flatter.

    Students have that many `rows`. If `examples` were given, the attacks that recover weights used them.
    """
    defenses = {effective_defense(each): None for each in results}
    names = {each: AS_IT_IS.name if each == UNDEFENDED else each.description for each in defenses}
    keep_label = tuple(name for each, name in names.items() if each.keeps_label)
    points: dict[tuple[object, ...], Point] = {}
    for result in results:
        if result.scores is None:
            return None
        defense = effective_defense(result)
        has = AttackerHas.DATA if rows or (examples and not is_student(result)) else AttackerHas.NOTHING
        on_labels = defense.keeps_label and not result.attack_kind.reads_probabilities()
        own = sorted((name, value) for name, value in result.settings.items() if name not in defense.settings)
        serving, also = (LABELS.name, keep_label) if on_labels else (names[defense], ())
        point = Point(
            result.attack, has, serving, result.seed, result.queries, result.scores, also_against=also
        )
        points[point.attack, serving, point.seed, point.queries, str(own)] = point
    tried = {each for point in points.values() for each in (point.serving, *point.also_against)}
    servings = tuple(each for each in (*names.values(), LABELS.name) if each in tried)
    return (
        PriceList(points=tuple(points.values()), baseline=baseline, servings=servings, rows=rows)
        if points
        else None
    )
