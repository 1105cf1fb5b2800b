"""The two tables that any distillation sweep supports: what attackers get, and what honest clients get."""

from extractlab.analysis.comparison import MAX_ACCURACY_COST
from extractlab.analysis.paper.charts import PaperColumn, PaperTable, TableCell
from extractlab.analysis.paper.grid import Grid
from extractlab.analysis.paper.ranking import RankedSetting, Ranking
from extractlab.analysis.paper.tables import COST
from extractlab.analysis.replicates import Estimate
from extractlab.analysis.wording import percent, points
from extractlab.evaluation.metrics import CONFIDENT


def ranking(grid: Grid, ranked: Ranking) -> PaperTable:
    def entries(line: RankedSetting) -> tuple[TableCell, ...]:
        best, cells = line.option.best, line.option.outcomes
        return (
            line.option.name,
            str(line.rank or "not ranked"),
            best.attack + ("*" if best.carried else "") if line.rank else None,
            *(cells[attack].estimate() if attack in cells else None for attack in grid.attacks),
            best.estimate("agreement") if line.rank else None,
            best.cost,
            None if line.helps is None else "yes" if line.helps else "no",
        )

    first = ranked.lines[0].option.served
    accuracy = percent(first.number("victim_accuracy"))
    caption = (
        f"The accuracy of each attacker's student, beside the model's {accuracy}. "
        "Ranks go by the best attacker, and differences within the range over seeds are ties. A setting "
        "helps if that student loses more than honest clients do, by more than that range, and clients lose "
        f"at most {points(MAX_ACCURACY_COST)}. Agreement is the best student's with the model: always giving "
        f"the most common label scores {percent(first.majority_share)}."
    )
    if any(cell.carried for line in ranked.lines for cell in line.option.outcomes.values()):
        caption += (
            " Settings that change no label share one set of hard students (*): the answers are the same."
        )
    columns = (
        PaperColumn("Served with"),
        PaperColumn("Rank"),
        PaperColumn("Best attacker"),
        *(PaperColumn(attack.capitalize(), "percent") for attack in grid.attacks),
        PaperColumn("Agreement", "percent"),
        COST,
        PaperColumn("Helps?"),
    )
    return PaperTable("Settings by their best attacker", caption, columns, tuple(map(entries, ranked.lines)))


def harm(ranked: Ranking) -> PaperTable:
    def entries(line: RankedSetting) -> tuple[TableCell, ...]:
        row = line.option.served
        read: tuple[TableCell, ...] = row.served_kl, row.calibration_error, row.low_confidence_share
        if line.option.labels_only:
            read = (Estimate(None, reason="no probabilities are served"),) * len(read)
        return line.option.name, row.served_accuracy, *read

    return PaperTable(
        "What honest clients get",
        "A setting that keeps every label can still mislead a client who reads the probabilities.",
        (
            PaperColumn("Served with"),
            PaperColumn("Accuracy", "percent"),
            PaperColumn("Served KL (nats)", "number"),
            PaperColumn("Calibration error", "percent"),
            PaperColumn(f"Confidence below {CONFIDENT}", "percent"),
        ),
        tuple(map(entries, sorted(ranked.lines, key=lambda line: line.option.harm))),
    )
