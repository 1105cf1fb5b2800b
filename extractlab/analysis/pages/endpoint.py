"""The page of an audit of an endpoint, and what it may say: only answers were seen, and no weights."""

from collections.abc import Sequence
from pathlib import Path

from extractlab.analysis.figures import stage_figure
from extractlab.analysis.findings import Findings
from extractlab.analysis.pages.prices import NO_PRICE_LIST, page_values, summarise
from extractlab.analysis.pages.rendering import Summary, data_uri, write_page
from extractlab.analysis.replicates import Replicates, group
from extractlab.analysis.wording import (
    NOT_TESTED,
    agreement_phrase,
    describe_copy,
    describe_other_extractions,
    percent,
)
from extractlab.attacks.cryptanalysis.attack import Cryptanalysis
from extractlab.evaluation.metrics import Agreement

FEW_ROWS = 100  # with fewer, one row is over a point of every score


def write(findings: Findings, path: Path) -> Summary:
    attackers = list(group(findings.results, lambda result: result.attack).values())
    students = [each for each in attackers if each.is_student]
    best, traffic = max(students, key=lambda each: each.agreement), findings.traffic
    on_students, on_extraction = _students(best, students, findings.left_out), _extractions(findings)
    sent = f"In all, {traffic.queries:,} of the {traffic.max_queries:,} allowed rows were sent."
    if findings.price_list:
        summary = summarise(findings, findings.price_list, _warnings(findings), (on_extraction, sent))
    else:
        warnings = (NO_PRICE_LIST, *_warnings(findings))
        summary = Summary(_headline(findings, attackers), warnings, (on_students, on_extraction, sent))
    copy = findings.copies.get(Cryptanalysis.name)
    write_page(
        "endpoint.html",
        path,
        findings,
        summary,
        **page_values(findings),
        attackers=attackers,
        student=best,
        copy=copy,
        on_students=on_students,
        on_extraction=on_extraction,
        stage_figure=copy and copy.queries and data_uri(stage_figure(copy.stages)),
    )
    return summary


def _queries(attacker: Replicates) -> int:
    return int(attacker.highest("queries"))


def _agreement(attacker: Replicates) -> str:
    first = attacker.first
    score = Agreement(attacker.agreement, first.majority_share, first.held_out_rows or 0)
    return agreement_phrase(score, "held-out rows")


def _headline(findings: Findings, attackers: Sequence[Replicates]) -> str:
    def needed(attacker: Replicates) -> int:
        copy = findings.copies.get(attacker.attack)
        return copy.needed if copy else _queries(attacker)

    if exact := [each for each in attackers if each.exact]:
        best = min(exact, key=needed)
        answers = "answers" if best.kind.reads_probabilities() else "labels"
        return f"This endpoint was copied exactly, from {needed(best):,} {answers}."
    best = max(attackers, key=lambda each: (each.agreement, -_queries(each)))
    return f"With {needed(best):,} queries, a copy agrees with this endpoint on {_agreement(best)}."


def _extractions(findings: Findings) -> str:
    if copy := findings.copies.get(Cryptanalysis.name):
        text = describe_copy(copy)
    else:
        reason = findings.untested[Cryptanalysis.name]
        text = f"This endpoint was {NOT_TESTED}: {reason}. That is no evidence that it is hard to copy."
    return " ".join([text, *describe_other_extractions(findings.results, findings.untested)])


def _students(best: Replicates, students: Sequence[Replicates], left_out: Sequence[str]) -> str:
    sentences = [
        f"The {best.kind.title.lower()} used {_queries(best):,} queries, and on average agrees with the "
        f"endpoint on {_agreement(best)}."
    ]
    rivals = (each for each in students if each is not best)
    if tied := [
        each.kind.title.lower() for each in rivals if each.highest("agreement") >= best.lowest("agreement")
    ]:
        sentences.append(f"Within the spread over seeds, it ties with the {' and the '.join(tied)}.")
    return " ".join([*sentences, *left_out])


def _warnings(findings: Findings) -> tuple[str, ...]:
    result, data, found = findings.results[0], findings.data, list(findings.warnings)
    if refusal := findings.traffic.refusal:
        found.append(
            f"The audit was cut short, because {refusal}. These results show what that many queries "
            "allow. Once the endpoint allows more, the same command resumes."
        )
    skilled = findings.price_list is not None and findings.price_list.baseline.beats_constant
    if (accuracy := result.number("served_accuracy")) <= data.commonest_class and not skilled:
        found.append(
            f"The endpoint is right on {percent(accuracy)} of the held-out rows, no more than "
            "always naming the most common class. Check that the data is scaled and labelled as the "
            "model expects."
        )
    if result.number("held_out_rows") < FEW_ROWS:
        found.append(f"Only {result.held_out_rows} held-out rows were answered, so every score is rough.")
    if not data.from_test:
        found.append(
            "The held-out rows may have trained the model, since the data has no test part. If so, its "
            "accuracy here is too high."
        )
    return tuple(found)
