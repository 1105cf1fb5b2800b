"""Draws the ADS-C paper's Figures 7 and 11, on temperature and the gated softener, from MLflow."""

from extractlab.analysis.paper.student_charts import fidelity, temperatures
from extractlab.analysis.paper.tables import matched_kl
from extractlab.workflows.paper import Item, run_script

ITEMS = (
    Item("figure07", lambda study: temperatures(study.grid), ("temperature", "main")),
    Item("figure11", lambda study: fidelity(study.grid), ("softener",)),
    Item("matched-kl", lambda study: matched_kl(study.grid), ("softener",)),
)

if __name__ == "__main__":
    run_script(__doc__, ITEMS)
