"""Turns the comparison of defenses and the extraction into plain words, claiming no more than was measured.

The headline and the next steps are those of findings that have no price list, as release 0.1.0 stored them.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from extractlab.analysis.boundary_shift import BoundaryShift
from extractlab.analysis.comparison import Comparison, Option, compare
from extractlab.analysis.findings import Findings
from extractlab.analysis.replicates import HARD, SOFT, Replicates, is_student
from extractlab.analysis.wording import (
    NOT_TESTED,
    agreement_phrase,
    describe_copy,
    describe_other_extractions,
    percent,
    points,
)
from extractlab.attacks.cryptanalysis.attack import Cryptanalysis
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.evaluation.copy_record import CopyRecord
from extractlab.evaluation.metrics import CONFIDENT, Agreement
from extractlab.evaluation.result import Result
from extractlab.evaluation.task import Metric

# Below this many evaluation rows, one row is worth more than half a point of accuracy.
FEW_ROWS = 200
WEAK_PENALTY = 0.5  # the share of rows that some strength can flip
WEAK_STUDENT = 0.2  # a student this far below the model says more about itself than about the model
OTHER_METRIC = (
    "This experiment is scored in accuracy, as in its paper. That is not your task's metric, so judge by the "
    "prices above."
)


@dataclass(frozen=True)
class Evidence:
    """An audit's findings, as the verdict and the page read them."""

    findings: Findings

    @cached_property
    def comparison(self) -> Comparison:
        return compare(self.findings.results, self.findings.data.evaluation)

    @property
    def copy(self) -> CopyRecord | None:
        """The record of the label-only extraction, if it was run."""
        return self.findings.copies.get(Cryptanalysis.name)

    @property
    def untested(self) -> str | None:
        """Why the label-only extraction was not run, if it was not."""
        return self.findings.untested.get(Cryptanalysis.name)

    @property
    def modelled(self) -> bool:
        """Whether the model was tested by cryptanalytic extraction."""
        return self.copy is not None and self.copy.modelled

    @property
    def extractions(self) -> dict[str, Result]:
        """The result of each attack that recovers weights, against no defense."""
        results = self.findings.results
        return {each.attack: each for each in results if not is_student(each) and not each.variant}

    @property
    def extraction(self) -> Result | None:
        """The result of the label-only extraction against no defense."""
        return self.extractions.get(Cryptanalysis.name)

    @property
    def shifts(self) -> list[BoundaryShift]:
        student = self.comparison.undefended.best
        noise = self.comparison.noise(student, student)
        shifted = (each for each in self.findings.results if not is_student(each) and each.variant)
        return [BoundaryShift(each, self.extractions[each.attack], noise) for each in shifted]


@dataclass(frozen=True)
class Verdict:
    """What an audit concludes. Each part is a few short paragraphs."""

    headline: str
    warnings: tuple[str, ...]  # reasons to doubt everything below
    obtains: tuple[str, ...]
    stops: tuple[str, ...]
    does_not_stop: tuple[str, ...]
    next_steps: tuple[str, ...]
    ranking: tuple[str, ...] = ()  # of a thorough audit: a line for each way to serve the model
    shifts: tuple[str, ...] = ()  # ... and a paragraph for each that extraction was also run against
    caveats: tuple[str, ...] = ()  # reasons to doubt the comparison of defenses, but not the prices
    accuracy_matters: bool = True  # the comparison of defenses is in accuracy, and the task may not be
    bundle: str = ""  # where the bundle that it recommends is, or why there is none

    @property
    def in_brief(self) -> tuple[str, ...]:
        """The paragraphs for a terminal. The soft student's drop never appears without the best response."""
        effect, ranking = f"{self.stops[0]} {self.does_not_stop[0]}", "\n".join(self.ranking)
        effect = effect if self.accuracy_matters else ""
        parts = (self.obtains[0], effect, ranking, *self.shifts, " ".join(self.next_steps), self.bundle)
        return tuple(filter(None, parts))

    @property
    def sections(self) -> dict[str, tuple[str, ...]]:
        """A page with a price list has no next steps here, and shows its bundle beside the prices."""
        steps = tuple(filter(None, (*self.next_steps, self.bundle)))
        return {
            "What an attacker obtains": self.obtains,
            "What the defense stops": self.stops,
            "What it does not stop": self.does_not_stop,
            **({"What to do next": steps} if self.next_steps else {}),
        }


def judge(findings: Findings) -> Verdict:
    evidence = Evidence(findings)
    comparison = evidence.comparison
    strongest = comparison.settings_of(AdsC)[-1]
    priced, on_students = findings.price_list is not None, _doubts_on_students(findings, comparison)
    in_accuracy = findings.price_list is None or findings.price_list.baseline.task.metric is Metric.ACCURACY
    return Verdict(
        headline=_headline(evidence),
        warnings=(*_warnings(findings), *(() if priced else on_students)),
        caveats=(*([] if in_accuracy else [OTHER_METRIC]), *on_students) if priced else (),
        accuracy_matters=in_accuracy,
        obtains=(
            _describe_extractions(evidence),
            " ".join([_describe_student(comparison), *findings.left_out]),
        ),
        stops=(_effect_on_soft_student(comparison, strongest), _harm(comparison, strongest)),
        does_not_stop=(_best_response(comparison, strongest), _effect_on_extraction(evidence)),
        next_steps=() if priced else (_budget_advice(evidence), _recommendation(evidence)),
        ranking=_ranking(comparison) if findings.thorough else (),
        shifts=tuple(shift.describe() for shift in evidence.shifts),
        bundle=findings.bundle,
    )


def _ranking(comparison: Comparison) -> tuple[str, ...]:
    lines = (
        f"{rank:>4}  {option.best.accuracy:>6.1%} {option.best.attack:<9}  "
        f"{option.served_accuracy:>6.1%}  {option.name}"
        for rank, option in comparison.ranked()
    )
    return ("Rank  Best student      Served  Setting", *lines)


def _closest_student(evidence: Evidence) -> Replicates:
    return max(evidence.comparison.undefended.outcomes.values(), key=lambda outcome: outcome.agreement)


def _winning_extraction(evidence: Evidence) -> Result | None:
    """The best extraction, if its copy is closer to the model than any student, less the queries it lost."""
    student, copies = _closest_student(evidence), evidence.findings.copies
    winners = (
        replace(each, queries=copies[name].needed) if name in copies else each
        for name, each in evidence.extractions.items()
        if each.status == "exact" or each.agreement > max(student.agreement, each.majority_share)
    )
    return max(
        winners, key=lambda each: (each.status == "exact", each.agreement, -each.queries), default=None
    )


def _recovers_weights(evidence: Evidence) -> Result | None:
    """The winning extraction, unless its copy is only a student."""
    winner = _winning_extraction(evidence)
    copy = winner and evidence.findings.copies.get(winner.attack)
    return None if copy and not copy.modelled else winner


def _headline(evidence: Evidence) -> str:
    best = _best_copy(evidence)
    return best if evidence.modelled else f"{best} This model was {NOT_TESTED}."


def _best_copy(evidence: Evidence) -> str:
    student, extraction = _closest_student(evidence), _winning_extraction(evidence)
    if extraction is None:
        queries, rate = f"{student.first.queries:,} queries", student.agreement
    elif extraction.attack_kind.reads_probabilities():
        queries, rate = f"{extraction.queries:,} queries", extraction.agreement
        if extraction.status == "exact":
            return f"This model can be copied exactly from its probabilities, with {queries}."
    elif extraction.status == "exact":
        return (
            f"This model can be copied exactly from its labels alone, with {extraction.queries:,} queries. "
            "ADS-C does not prevent it."
        )
    else:
        queries, rate = f"{extraction.queries:,} label-only queries", extraction.agreement
    if rate <= (majority := student.first.majority_share):
        return "No attack tried here beat always giving the most common label. A better attack may."
    return (
        f"{queries} give a copy that agrees with this model on {percent(rate)} of held-out rows "
        f"(most common label: {percent(majority)})."
    )


def _warnings(findings: Findings) -> tuple[str, ...]:
    rows, warnings = findings.data.evaluation, list(findings.warnings)
    if rows < FEW_ROWS:
        warnings.append(
            f"Only {rows} rows were held out, so one row moves an accuracy by {points(1 / rows)}."
        )
    return tuple(warnings)


def _doubts_on_students(findings: Findings, comparison: Comparison) -> tuple[str, ...]:
    student, warnings = comparison.undefended.best, []
    if student.first.number("victim_accuracy") - student.accuracy > WEAK_STUDENT:
        warnings.append(
            f"The students are far less accurate than the model, with {findings.data.pool:,} rows and "
            f"the architecture {findings.student}. An attacker with more rows, or a larger or pretrained "
            "network, may do much better. --student tries another."
        )
    if (flippable := fmean(map(math.isfinite, findings.flip_thresholds))) < WEAK_PENALTY:
        warnings.append(
            f"The penalty favours a rival class on only {percent(flippable)} of the rows, so ADS-C is weak "
            "with this proxy. Another --proxy may hurt the soft student more. None hinders an attacker on "
            "labels."
        )
    return tuple(warnings)


def _describe_extractions(evidence: Evidence) -> str:
    if evidence.copy:
        text = describe_copy(evidence.copy)
    else:
        text = (
            f"This model was {NOT_TESTED}, which models only fully connected ReLU networks: "
            f"{evidence.untested}. That is no evidence that it is hard to copy."
        )
    others = describe_other_extractions(evidence.extractions.values(), evidence.findings.untested)
    return " ".join([text, *others])


def _describe_student(comparison: Comparison) -> str:
    student, row = comparison.undefended.best, comparison.undefended.served
    rows = comparison.undefended.outcomes[HARD].first.queries
    spent = "one query for each" if row.queries == rows else f"{row.queries:,} queries"
    score = Agreement(student.agreement, row.majority_share, comparison.evaluation_rows)
    model = row.number("victim_accuracy")
    return (
        f"With {rows:,} unlabelled rows like yours and {spent}, the best student is "
        f"{percent(student.accuracy)} accurate, against the model's {percent(model)}. "
        f"It agrees with the model on {agreement_phrase(score, 'held-out rows')}."
    )


def _effect_on_soft_student(comparison: Comparison, option: Option) -> str:
    before, after = comparison.undefended.outcomes[SOFT], option.outcomes[SOFT]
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
        f"{percent(served.number('low_confidence_share'))} of answers fall below {CONFIDENT} "
        f"confidence ({percent(clean.number('low_confidence_share'))} undefended), calibration error goes "
        f"from {clean.calibration_error:.3f} to {served.calibration_error:.3f}, "
        f"and served KL is {served.served_kl:.2f}."
    )


def _best_response(comparison: Comparison, option: Option) -> str:
    undefended, hard = comparison.undefended.best, option.outcomes[HARD]
    lead = "An attacker who ignores the probabilities and trains on the labels"
    if option.best.accuracy > hard.accuracy:
        informed = ", who knows the defense," if option.best.kind.adaptive else ""
        rival = f"The {option.best.attack} attacker{informed} does"
        if option.best.attack == SOFT:
            rival = "Training on the probabilities still does"
        return (
            f"{lead} reaches {percent(hard.accuracy)}. {rival} better, "
            f"with {percent(option.best.accuracy)}. Undefended, the best is {percent(undefended.accuracy)}."
        )
    return (
        f"{lead} still reaches {percent(hard.accuracy)} under {option.name}. "
        f"Undefended, the best student reaches {percent(undefended.accuracy)}."
    )


def _effect_on_extraction(evidence: Evidence) -> str:
    if evidence.copy is None or not evidence.modelled:
        return (
            f"This model was {NOT_TESTED}. ADS-C never changes a label, so it would not hinder an attack on "
            "labels that can model it."
        )
    text = "ADS-C never changes a label, so label-only extraction runs against it exactly as it did here."
    if evidence.copy.status == "exact":
        return text
    return f"{text} That this copy is not exact does not make the model safe: more queries may finish it."


def _recommendation(evidence: Evidence) -> str:
    comparison = evidence.comparison
    option, undefended = comparison.recommended(), comparison.undefended.best
    if option is None:
        return (
            "Nothing tested here helps against the best student at a cost worth paying, so do not rely on "
            "these defenses. If your clients can do without probabilities, labels only gives away least."
        )
    effect = f"the best student falls from {percent(undefended.accuracy)} to {percent(option.best.accuracy)}"
    # No setting here is known to stop the extraction, so if that is the best attack, a budget comes first.
    serve = "Once that budget rules out extraction, serve" if _recovers_weights(evidence) else "Serve"
    if option.labels_only:
        return (
            f"{serve} labels only: {effect}. "
            "No setting that keeps probabilities does as well at no cost in accuracy."
        )
    served = option.served
    return (
        f"{serve} {option.name}: {effect}. Honest clients lose {points(option.accuracy_cost)} "
        f"of accuracy, with served KL {served.served_kl:.2f}, calibration error "
        f"{served.calibration_error:.3f} and {percent(served.number('low_confidence_share'))} of answers "
        f"below {CONFIDENT} confidence. If they need no probabilities, labels only holds the student to "
        f"{percent(comparison.labels_only.best.accuracy)}."
    )


def _budget_advice(evidence: Evidence) -> str:
    student_queries = evidence.comparison.labels_only.outcomes[HARD].first.queries
    bound = "A better attack may need fewer, above all where probabilities are served."
    if extraction := _recovers_weights(evidence):
        return (
            f"Give clients a query budget far below the {extraction.queries:,} that extraction used. "
            f"{bound} A budget of {student_queries:,} or more does not stop a student."
        )
    return f"Give clients a query budget. A student used only {student_queries:,} queries. {bound}"
