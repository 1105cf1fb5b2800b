"""Draws the ADS-C paper's Figures 7 and 11, on temperature and the gated softener, from MLflow."""

from paper.script import Item, run_script
from paper.student_charts import fidelity, temperatures
from paper.tables import matched_kl

ITEMS = (
    Item("figure07", lambda study: temperatures(study.grid), ("temperature", "main")),
    Item("figure11", lambda study: fidelity(study.grid), ("softener",)),
    Item("matched-kl", lambda study: matched_kl(study.grid), ("softener",)),
)

if __name__ == "__main__":
    run_script(__doc__, ITEMS)
