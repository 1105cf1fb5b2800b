"""Draws the ADS-C paper's Figures 12 to 14, on relaxing the guarantee, from MLflow."""

from paper.relaxation_charts import channels, enforcement, sacrifices
from paper.script import Item, run_script
from paper.tables import exchange_rates

ITEMS = (
    Item("figure12", lambda study: enforcement(study.grid), ("enforcement",)),
    Item("figure13", lambda study: channels(study.grid), ("enforcement",)),
    Item("figure14", lambda study: sacrifices(study.grid), ("min-strength", "sacrifice")),
    Item("exchange-rates", lambda study: exchange_rates(study.grid), ("enforcement",)),
)

if __name__ == "__main__":
    run_script(__doc__, ITEMS)
