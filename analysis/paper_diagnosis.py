"""Draws the ADS-C paper's Table 1 and Figures 2 to 6, on the teacher and the penalty, from MLflow."""

from paper import diagnosis_charts as charts
from paper.script import Item, run_script
from paper.tables import predicted_costs

ITEMS = (
    Item("table1", lambda study: charts.confidence(study.diagnosis)),
    Item("figure02", lambda study: charts.margins(study.diagnosis)),
    Item("figure03", lambda study: charts.penalty_by_rank(study.diagnosis)),
    Item("figure04", lambda study: charts.margin_blindness(study.diagnosis)),
    Item("figure05", lambda study: charts.regimes(study.diagnosis, study.grid)),
    Item("figure06", lambda study: charts.temperature_shift(study.diagnosis)),
    Item("predicted-cost", lambda study: predicted_costs(study.grid)),
)

if __name__ == "__main__":
    run_script(__doc__, ITEMS)
