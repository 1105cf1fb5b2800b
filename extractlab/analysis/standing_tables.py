"""The two tables that any distillation sweep supports: what attackers get, and what honest clients get."""

from extractlab.analysis.cells import Estimate, Grid
from extractlab.analysis.comparison import LABELS_ONLY, MAX_ACCURACY_COST
from extractlab.analysis.exhibits import Column, Entry, Table
from extractlab.analysis.paper_tables import COST
from extractlab.analysis.scoring import CONFIDENT
from extractlab.analysis.standings import Standing, Standings
from extractlab.analysis.wording import option_name, percent, points


def ranking(grid: Grid, standings: Standings) -> Table:
    def entries(line: Standing) -> tuple[Entry, ...]:
        best = line.cells[line.option.best.attack]
        return (
            option_name(line.option),
            str(line.rank or "not ranked"),
            best.attack + ("*" if best.carried else "") if line.rank else None,
            *(line.cells[attack].spread() if attack in line.cells else None for attack in grid.attacks),
            best.spread("agreement") if line.rank else None,
            best.cost,
            None if line.helps is None else "yes" if line.helps else "no",
        )

    first = standings.lines[0].option.served
    caption = (
        f"The accuracy of each attacker's student, beside the model's {percent(first.victim_accuracy)}. "
        "Ranks go by the best attacker, and differences within the range over seeds are ties. A setting "
        "helps if that student loses more than honest clients do, by more than that range, and clients lose "
        f"at most {points(MAX_ACCURACY_COST)}. Agreement is the best student's with the model: always giving "
        f"the most common label scores {percent(first.majority_share)}."
    )
    if any(cell.carried for line in standings.lines for cell in line.cells.values()):
        caption += (
            " Settings that change no label share one set of hard students (*): the answers are the same."
        )
    columns = (
        Column("Served with"),
        Column("Rank"),
        Column("Best attacker"),
        *(Column(attack.capitalize(), "percent") for attack in grid.attacks),
        Column("Agreement", "percent"),
        COST,
        Column("Helps?"),
    )
    return Table("Settings by their best attacker", caption, columns, tuple(map(entries, standings.lines)))


def harm(standings: Standings) -> Table:
    def entries(line: Standing) -> tuple[Entry, ...]:
        row = line.option.served
        read: tuple[Entry, ...] = row.served_kl, row.calibration_error, row.low_confidence_share
        if line.option.defense == LABELS_ONLY:
            read = (Estimate(None, reason="no probabilities are served"),) * len(read)
        return option_name(line.option), row.served_accuracy, *read

    return Table(
        "What honest clients get",
        "A setting that keeps every label can still mislead a client who reads the probabilities.",
        (
            Column("Served with"),
            Column("Accuracy", "percent"),
            Column("Served KL (nats)", "number"),
            Column("Calibration error", "percent"),
            Column(f"Confidence below {CONFIDENT}", "percent"),
        ),
        tuple(map(entries, sorted(standings.lines, key=lambda line: line.option.harm))),
    )
