"""Draws the ADS-C paper's Figures 15 and 16, on the step and the margin floor, from MLflow."""

from paper.diagnosis_charts import calibration, floor_effects
from paper.script import Item, run_script
from paper.student_charts import floors

ITEMS = (
    Item("figure15", lambda study: calibration(study.diagnosis)),
    Item("floor-effects", lambda study: floor_effects(study.diagnosis)),
    Item("figure16", lambda study: floors(study.grid), ("floor",)),
)

if __name__ == "__main__":
    run_script(__doc__, ITEMS)
