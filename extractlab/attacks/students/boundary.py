"""A student that makes up its own questions, on its own decision boundary. It needs no rows at all.

It is weight fitting on labels with a quarter of the work, so it can run with every seed and on any model.
"""

from collections.abc import Iterator

from extractlab.attacks.fitting.attack import copies
from extractlab.attacks.fitting.from_labels import LabelFit
from extractlab.attacks.fitting.settings import LabelSettings
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.interface import Attack, Budgets, Knowledge, Snapshot, Workspace
from extractlab.attacks.planning import Plan, Situation
from extractlab.targets.offers import Offer, Offers
from extractlab.targets.oracle import Oracle

LIGHT = LabelSettings(
    width=40, steps_per_doubling=200, most_steps_per_doubling=300, fewest_steps=15, batch=512
)
MOST_FEATURES = 2**14  # a dense student of larger pictures learns nothing within any budget, and takes long


class Boundary(Attack):
    name = "boundary"
    title = "Boundary learner"
    needs = (Offer.CONTINUOUS, Offer.ANY_INPUT)
    incremental = True

    def plan(self, situation: Situation) -> Plan:
        return Plan(self.budgets(situation.allowance.student))

    def applies(self, offers: Offers, knowledge: Knowledge) -> str | None:
        wide = f"it has over {MOST_FEATURES:,} features" if knowledge.input_dim > MOST_FEATURES else None
        return offers.why_not(self.needs) or wide

    def run(
        self, oracle: Oracle, knowledge: Knowledge, budgets: Budgets, workspace: Workspace
    ) -> Iterator[Snapshot]:
        fit = LabelFit(
            oracle.labels,
            knowledge.classes,
            InputSpace.of(knowledge),
            knowledge.seed,
            LIGHT,
            workspace.device,
        )
        return copies(fit, oracle, budgets, workspace)
