"""An extraction sweep's results as curves of agreement against queries: one for each attack and setting."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from extractlab.analysis.replicates import HARD, Replicates, group, is_student
from extractlab.analysis.wording import NOT_TESTED, agreement_phrase, input_names
from extractlab.attacks.registry import LABEL_EXTRACTION
from extractlab.evaluation.metrics import Agreement
from extractlab.evaluation.result import Result, attack_column
from extractlab.rows.interface import Box
from extractlab.targets.local import RANDOM_ROWS

_SHORT_TITLES = {LABEL_EXTRACTION: "Extraction", HARD: "Student"}  # the two that the page explains


@dataclass(frozen=True)
class Curve:
    """One attack at one setting, over rising budgets."""

    name: str
    points: tuple[Replicates, ...]

    @property
    def is_student(self) -> bool:
        return self.points[0].is_student


@dataclass(frozen=True)
class ScoringSet:
    """A set of inputs on which every copy was scored."""

    column: str
    inputs: str
    rows: int
    majority_share: float


@dataclass(frozen=True)
class Curves:
    """All that the page of an extraction sweep shows."""

    lines: tuple[Curve, ...]
    measures: tuple[ScoringSet, ...]  # the random inputs first
    headline: str
    warnings: tuple[str, ...]


def gather_curves(results: Sequence[Result], bounds: Box | None) -> Curves:
    points: dict[str, list[Replicates]] = defaultdict(list)
    varied = {attack: _varied(each) for attack, each in group(results, lambda result: result.attack).items()}
    for (name, _), point in group(
        results, lambda each: (_name(each, varied[each.attack]), each.max_queries)
    ).items():
        points[name].append(point)
    lines = tuple(
        Curve(name, tuple(sorted(own, key=lambda point: point.first.number("max_queries"))))
        for name, own in points.items()
    )
    (held_out, random), first = input_names(bounds), results[0]
    measures = [ScoringSet("random_agreement", random, RANDOM_ROWS, first.number("random_majority_share"))]
    if first.held_out_rows:
        measures.append(ScoringSet("agreement", held_out, first.held_out_rows, first.majority_share))
    warnings, extractions = [], [result for result in results if result.modelled is not None]
    if untested := sum(not result.modelled for result in extractions):
        warnings.append(
            f"In {untested} of {len(extractions)} extractions the boundary was curved or noisy, so the "
            f"model was {NOT_TESTED}. Those copies are only students trained on labels."
        )
    return Curves(lines, tuple(measures), _headline(results, measures), tuple(warnings))


def _varied(attack: Replicates) -> list[str]:
    """The settings in which an attack's results differ. They name its curves."""
    columns = map(attack_column, attack.kind.model_fields)
    return [key for key in columns if len({str(each.settings.get(key)) for each in attack.results}) > 1]


def _name(result: Result, varied: Sequence[str]) -> str:
    title = _SHORT_TITLES.get(result.attack, result.attack_kind.title)
    return ", ".join([title, *(f"{key} {result.settings.get(key)}".lower() for key in varied)])


def _headline(results: Sequence[Result], measures: Sequence[ScoringSet]) -> str:
    """The attacker's best trial: a mean over settings would flatter the victim."""
    best = max(results, key=lambda each: (each.status == "exact", each.random_agreement, -each.queries))
    scores = " and ".join(
        agreement_phrase(Agreement(best.number(each.column), each.majority_share, each.rows), each.inputs)
        for each in measures
    )
    copy = "a student" if is_student(best) or best.modelled is False else "a copy"
    copy = "an exact copy" if best.status == "exact" else copy
    answers = "queries" if best.attack_kind.reads_probabilities() else "labels"
    return f"In the best trial, {best.queries:,} {answers} gave {copy} that agrees on {scores}."
