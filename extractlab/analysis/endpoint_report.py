"""What an audit of an endpoint may say, and its report.html. Only answers were seen, and no weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from extractlab.analysis.copy_record import CopyRecord
from extractlab.analysis.figures import stage_figure
from extractlab.analysis.report import data_uri, write_page
from extractlab.analysis.results import CRYPTANALYTIC, EndpointRow
from extractlab.analysis.scoring import CONFIDENT, Agreement
from extractlab.analysis.wording import NOT_TESTED, agreement_phrase, describe_copy, percent

FEW_ROWS = 100  # with fewer, one row is over a point of every score
ATTACK_NAMES = {
    "soft": "Student of probabilities",
    "hard": "Student of labels",
    "sharpen": "Student of sharpened probabilities",
    "smoothing": "Student of smoothed probabilities",
    CRYPTANALYTIC: "Label-only extraction",
}


@dataclass(frozen=True)
class Attacker:
    """One attack's trials, over its seeds."""

    rows: tuple[EndpointRow, ...]

    @property
    def name(self) -> str:
        return ATTACK_NAMES[self.rows[0].attack]

    @property
    def queries(self) -> int:
        return max(row.queries for row in self.rows)

    @property
    def agreement(self) -> Agreement:
        return Agreement(
            fmean(self.values("agreement")), self.rows[0].majority_share, self.rows[0].held_out_rows
        )

    def values(self, column: str) -> list[float]:
        return [value for row in self.rows if (value := getattr(row, column)) is not None]


@dataclass(frozen=True)
class EndpointFindings:
    url: str
    data_name: str
    from_test: bool  # the held-out rows are the data's own test rows
    commonest_class: float  # its share of the held-out rows' true labels
    student: str
    rows: tuple[EndpointRow, ...]
    copy: CopyRecord | None
    untested: str | None  # why there is no `copy`
    left_out: tuple[str, ...]  # sentences on the students that were not run
    counts: Mapping[str, int]  # the rows sent, by purpose
    max_queries: int
    refusal: str | None  # why the endpoint stopped answering, if it did
    doubts: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def queries(self) -> int:
        return sum(self.counts.values())

    @property
    def attackers(self) -> list[Attacker]:
        attacks = dict.fromkeys(row.attack for row in self.rows)
        return [Attacker(tuple(row for row in self.rows if row.attack == attack)) for attack in attacks]

    @property
    def best_student(self) -> Attacker:
        students = (each for each in self.attackers if each.rows[0].attack != CRYPTANALYTIC)
        return max(students, key=lambda each: each.agreement.rate)

    @property
    def headline(self) -> str:
        if self.copy and self.copy.status == "exact":
            return f"This endpoint was copied exactly, from {self.copy.needed:,} labels."
        best = max(self.attackers, key=lambda each: (each.agreement.rate, -each.queries))
        queries = self.copy.needed if self.copy and best.rows[0].attack == CRYPTANALYTIC else best.queries
        return (
            f"With {queries:,} queries, a copy agrees with this endpoint on "
            f"{agreement_phrase(best.agreement, 'held-out rows')}."
        )

    @property
    def extraction(self) -> str:
        if self.copy:
            return describe_copy(self.copy)
        return (
            f"This endpoint was {NOT_TESTED}: {self.untested}. That is no evidence that it is hard to copy."
        )

    @property
    def students(self) -> str:
        best = self.best_student
        rates = best.values("agreement")
        tied = [
            each.name.lower()
            for each in self.attackers
            if each != best
            and each.rows[0].attack != CRYPTANALYTIC
            and max(each.values("agreement")) >= min(rates)
        ]
        return " ".join(
            [
                f"The {best.name.lower()} used {best.queries:,} queries, and on average agrees with the "
                f"endpoint on {agreement_phrase(best.agreement, 'held-out rows')}.",
                *(
                    [f"Within the spread over seeds, it ties with the {' and the '.join(tied)}."]
                    if tied
                    else []
                ),
                *self.left_out,
            ]
        )

    @property
    def in_brief(self) -> tuple[str, ...]:
        sent = f"In all, {self.queries:,} of the {self.max_queries:,} allowed rows were sent."
        return self.students, self.extraction, sent

    @property
    def warnings(self) -> tuple[str, ...]:
        row, found = self.rows[0], list(self.doubts)
        if self.refusal:
            found.append(
                f"The audit was cut short, because {self.refusal}. These results show what that many queries "
                "allow. Once the endpoint allows more, the same command resumes."
            )
        if row.served_accuracy <= self.commonest_class:
            found.append(
                f"The endpoint is right on {percent(row.served_accuracy)} of the held-out rows, no more than "
                "always naming the most common class. Check that the data is scaled and labelled as the "
                "model expects."
            )
        if row.held_out_rows < FEW_ROWS:
            found.append(f"Only {row.held_out_rows} held-out rows were answered, so every score is rough.")
        if not self.from_test:
            found.append(
                "The held-out rows may have trained the model, since the data has no test part. If so, its "
                "accuracy here is too high."
            )
        return tuple(found)


def write_endpoint_report(findings: EndpointFindings, path: Path) -> None:
    write_page(
        "endpoint.html",
        path,
        headline=findings.headline,
        warnings=findings.warnings,
        findings=findings,
        stage_figure=findings.copy and findings.copy.queries and data_uri(stage_figure(findings.copy.stages)),
        confident=CONFIDENT,
    )
