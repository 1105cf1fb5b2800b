"""Draws the ADS-C paper's Table 2 and Figures 9 and 10, and ranks all settings, from MLflow."""

from extractlab.analysis.distillation.tables import harm, ranking
from paper.script import Item, run_script
from paper.student_charts import decomposition_bars, main_result
from paper.tables import operating_points

ITEMS = (
    Item("table2", lambda study: operating_points(study.grid)),
    Item("figure09", lambda study: main_result(study.grid)),
    Item("figure10", lambda study: decomposition_bars(study.grid)),
    Item("attackers", lambda study: ranking(study.grid, study.ranking)),
    Item("clients", lambda study: harm(study.ranking)),
)

if __name__ == "__main__":
    run_script(__doc__, ITEMS)
