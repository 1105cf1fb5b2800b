"""Turns an audit's numbers into plain words, claiming no more than was measured."""

import math
from dataclasses import dataclass, replace
from statistics import fmean

from extractlab.analysis.comparison import LABELS_ONLY, Comparison, Option, Outcome
from extractlab.analysis.findings import Findings
from extractlab.analysis.results import Row
from extractlab.analysis.scoring import CONFIDENT, Agreement
from extractlab.analysis.wording import (
    NOT_TESTED,
    agreement_phrase,
    describe_copy,
    option_name,
    percent,
    points,
)

# Below this many evaluation rows, one row is worth more than half a point of accuracy.
FEW_ROWS = 200
WEAK_PENALTY = 0.5  # the share of rows that some strength can flip
WEAK_STUDENT = 0.2  # a student this far below the model says more about its own means than about the model


@dataclass(frozen=True)
class Verdict:
    """Each part is a few short paragraphs."""

    headline: str
    warnings: tuple[str, ...]  # reasons to doubt everything below
    obtains: tuple[str, ...]
    stops: tuple[str, ...]
    does_not_stop: tuple[str, ...]
    next_steps: tuple[str, ...]
    ranking: tuple[str, ...] = ()  # of a thorough audit: a line for each way to serve the model
    shifts: tuple[str, ...] = ()  # ... and a paragraph for each that extraction was also run against
    bundle: str = ""  # where the bundle that it recommends is, or why there is none

    @property
    def in_brief(self) -> tuple[str, ...]:
        """For a terminal. The drop of the soft student never appears without the attacker's best response."""
        effect, ranking = f"{self.stops[0]} {self.does_not_stop[0]}", "\n".join(self.ranking)
        parts = (self.obtains[0], effect, ranking, *self.shifts, " ".join(self.next_steps), self.bundle)
        return tuple(filter(None, parts))

    @property
    def sections(self) -> dict[str, tuple[str, ...]]:
        return {
            "What an attacker obtains": self.obtains,
            "What the defense stops": self.stops,
            "What it does not stop": self.does_not_stop,
            "What to do next": tuple(filter(None, (*self.next_steps, self.bundle))),
        }


def judge(findings: Findings) -> Verdict:
    comparison = findings.comparison
    strongest = comparison.settings_of("ads-c")[-1]
    return Verdict(
        headline=_headline(findings),
        warnings=_warnings(findings),
        obtains=(_describe_extraction(findings), _describe_student(comparison)),
        stops=(_effect_on_soft_student(comparison, strongest), _harm(comparison, strongest)),
        does_not_stop=(_best_response(comparison, strongest), _effect_on_extraction(findings)),
        next_steps=(_budget_advice(findings), _recommendation(findings)),
        ranking=_ranking(comparison) if findings.is_thorough else (),
        shifts=tuple(shift.describe() for shift in findings.shifts),
        bundle=findings.bundle,
    )


def _ranking(comparison: Comparison) -> tuple[str, ...]:
    lines = (
        f"{rank:>4}  {option.best.accuracy:>6.1%} {option.best.attack:<9}  "
        f"{option.served.served_accuracy:>6.1%}  {option_name(option)}"
        for rank, option in comparison.ranked()
    )
    return ("Rank  Best student      Served  Setting", *lines)


def _closest_student(findings: Findings) -> Outcome:
    return max(findings.comparison.undefended.outcomes.values(), key=lambda outcome: outcome.agreement)


def _winning_extraction(findings: Findings) -> Row | None:
    """The label-only copy, if it is closer to the model than any student, without the queries it lost."""
    student, row = _closest_student(findings), findings.extraction
    best = row and (row.status == "exact" or row.agreement > max(student.agreement, row.majority_share))
    if not (row and best):
        return None
    return replace(row, queries=findings.copy.needed) if findings.copy else row


def _headline(findings: Findings) -> str:
    best = _best_copy(findings)
    return best if findings.modelled else f"{best} This model was {NOT_TESTED}."


def _best_copy(findings: Findings) -> str:
    student, extraction = _closest_student(findings), _winning_extraction(findings)
    if extraction is None:
        queries, rate = f"{student.rows[0].queries:,} queries", student.agreement
    elif extraction.status == "exact":
        return (
            f"This model can be copied exactly from its labels alone, with {extraction.queries:,} queries. "
            "ADS-C does not prevent it."
        )
    else:
        queries, rate = f"{extraction.queries:,} label-only queries", extraction.agreement
    if rate <= (majority := student.rows[0].majority_share):
        return "No attack tried here beat always giving the most common label. A better attack may."
    return (
        f"{queries} give a copy that agrees with this model on {percent(rate)} of held-out rows "
        f"(most common label: {percent(majority)})."
    )


def _warnings(findings: Findings) -> tuple[str, ...]:
    rows, comparison, warnings = findings.splits.evaluation, findings.comparison, list(findings.warnings)
    if rows < FEW_ROWS:
        warnings.append(
            f"Only {rows} rows were held out, so one row moves an accuracy by {points(1 / rows)}."
        )
    if comparison.undefended.served.victim_accuracy - comparison.undefended.best.accuracy > WEAK_STUDENT:
        warnings.append(
            f"The students are far less accurate than the model, with {findings.splits.pool:,} rows and "
            f"the architecture {findings.student}. An attacker with more rows, or a larger or pretrained "
            "network, may do much better. --student tries another."
        )
    if (reach := fmean(map(math.isfinite, findings.flip_thresholds))) < WEAK_PENALTY:
        warnings.append(
            f"The penalty favours a rival class on only {percent(reach)} of the rows, so ADS-C is weak with "
            "this proxy. Another --proxy may hurt the soft student more. None hinders an attacker on labels."
        )
    return tuple(warnings)


def _describe_extraction(findings: Findings) -> str:
    if findings.copy:
        return describe_copy(findings.copy)
    return (
        f"This model was {NOT_TESTED}, which models only fully connected ReLU networks: {findings.untested}. "
        "That is no evidence that it is hard to copy."
    )


def _describe_student(comparison: Comparison) -> str:
    student, row = comparison.undefended.best, comparison.undefended.served
    rows = comparison.undefended.outcomes["hard"].rows[0].queries
    spent = "one query for each" if row.queries == rows else f"{row.queries:,} queries"
    score = Agreement(student.agreement, row.majority_share, comparison.evaluation_rows)
    return (
        f"With {rows:,} unlabelled rows like yours and {spent}, the best student is "
        f"{percent(student.accuracy)} accurate, against the model's {percent(row.victim_accuracy)}. "
        f"It agrees with the model on {agreement_phrase(score, 'held-out rows')}."
    )


def _effect_on_soft_student(comparison: Comparison, option: Option) -> str:
    before, after = comparison.undefended.outcomes["soft"], option.outcomes["soft"]
    change = f"from {percent(before.accuracy)} to {percent(after.accuracy)} accuracy"
    if before.accuracy - after.accuracy <= comparison.noise(before, after):
        return (
            f"ADS-C stops nothing measurable. At strength {option.strength:g}, a student trained on the "
            f"served probabilities goes {change}: no drop beyond the spread over seeds."
        )
    return (
        f"ADS-C hurts an attacker who trains on the probabilities as served: at strength "
        f"{option.strength:g}, that student falls {change}."
    )


def _harm(comparison: Comparison, option: Option) -> str:
    clean, served = comparison.undefended.served, option.served
    return (
        f"It changed {served.labels_changed or 'no'} labels, but clients who read probabilities pay: "
        f"{percent(served.low_confidence_share)} of answers fall below {CONFIDENT} confidence "
        f"({percent(clean.low_confidence_share)} undefended), calibration error goes from "
        f"{clean.calibration_error:.3f} to {served.calibration_error:.3f}, "
        f"and served KL is {served.served_kl:.2f}."
    )


def _best_response(comparison: Comparison, option: Option) -> str:
    undefended, hard = comparison.undefended.best, option.outcomes["hard"]
    lead = "An attacker who ignores the probabilities and trains on the labels"
    if option.best.accuracy > hard.accuracy:
        rival = (
            "Training on the probabilities still does"
            if option.best.attack == "soft"
            else f"The {option.best.attack} attacker, who knows the defense, does"
        )
        return (
            f"{lead} reaches {percent(hard.accuracy)}. {rival} better, "
            f"with {percent(option.best.accuracy)}. Undefended, the best is {percent(undefended.accuracy)}."
        )
    return (
        f"{lead} still reaches {percent(hard.accuracy)} under {option_name(option)}. "
        f"Undefended, the best student reaches {percent(undefended.accuracy)}."
    )


def _effect_on_extraction(findings: Findings) -> str:
    if findings.copy is None or not findings.modelled:
        return (
            f"This model was {NOT_TESTED}. ADS-C never changes a label, so it would not hinder an attack on "
            "labels that can model it."
        )
    text = "ADS-C never changes a label, so label-only extraction runs against it exactly as it did here."
    if findings.copy.status == "exact":
        return text
    return f"{text} That this copy is not exact does not make the model safe: more queries may finish it."


def _recommendation(findings: Findings) -> str:
    comparison = findings.comparison
    option, undefended = comparison.recommended(), comparison.undefended.best
    if option is None:
        return (
            "Nothing tested here helps against the best student at a cost worth paying, so do not rely on "
            "these defenses. If your clients can do without probabilities, labels only gives away least."
        )
    effect = f"the best student falls from {percent(undefended.accuracy)} to {percent(option.best.accuracy)}"
    # No setting here is known to stop the extraction, so if that is the best attack, a budget comes first.
    first = _winning_extraction(findings) and findings.modelled
    serve = "Once that budget rules out extraction, serve" if first else "Serve"
    if option.defense == LABELS_ONLY:
        return (
            f"{serve} labels only: {effect}. "
            "No setting that keeps probabilities does as well at no cost in accuracy."
        )
    served = option.served
    return (
        f"{serve} {option_name(option)}: {effect}. Honest clients lose {points(option.accuracy_cost)} "
        f"of accuracy, with served KL {served.served_kl:.2f}, calibration error "
        f"{served.calibration_error:.3f} and {percent(served.low_confidence_share)} of answers below "
        f"{CONFIDENT} confidence. If they need no probabilities, labels only holds the student to "
        f"{percent(comparison.labels_only.best.accuracy)}."
    )


def _budget_advice(findings: Findings) -> str:
    student_queries = findings.comparison.labels_only.outcomes["hard"].rows[0].queries
    bound = "A better attack may need fewer, above all where probabilities are served."
    if (extraction := _winning_extraction(findings)) and findings.modelled:
        return (
            f"Give clients a query budget far below the {extraction.queries:,} that extraction used. "
            f"{bound} A budget of {student_queries:,} or more does not stop a student."
        )
    return f"Give clients a query budget. A student used only {student_queries:,} queries. {bound}"
