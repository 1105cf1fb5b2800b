"""A student that makes up its own questions, on its own decision boundary.

With rows, it asks about variations of them. Without, it is weight fitting on labels with a quarter of the
work, so it can run with every seed and on any model of plain numbers.
"""

from collections.abc import Iterator

from extractlab.attacks.budgets import WITHOUT_BUDGET
from extractlab.attacks.fitting.attack import copies
from extractlab.attacks.fitting.from_labels import LabelFit
from extractlab.attacks.fitting.settings import LabelSettings
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.interface import Attack, Budgets, Knowledge, Snapshot, Workspace
from extractlab.attacks.planning import AttackerHas, Plan, Situation
from extractlab.attacks.students.near_rows import NearRows, fine_rounds
from extractlab.targets.offers import Offer, Offers
from extractlab.targets.oracle import Oracle

LIGHT = LabelSettings(
    width=40,
    steps_per_doubling=200,
    most_steps_per_doubling=300,
    fewest_steps=15,
    batch=512,
    refining_steps=0,
    nearest_share=0.0,
    uniform_share=0.0,
)
MOST_FEATURES = 2**14  # a dense student of larger pictures learns nothing within any budget, and takes long
USUAL_WITH_DATA = 10_240  # queries. A larger allowance is halved, down to this
FEWEST_ROWS = 3  # that can be varied
MOST_FEATURES_NEAR_ROWS = 256  # of plain numbers. With more, a committee takes many times as long


class Boundary(Attack):
    name = "boundary"
    title = "Boundary learner"
    version = 4
    needs = (Offer.ANY_INPUT,)
    incremental = True

    def plan(self, situation: Situation) -> Plan:
        most = situation.allowance.student
        if situation.has is AttackerHas.DATA:  # each query then takes longer to choose, and teaches more
            most = max(most // 2, min(most, USUAL_WITH_DATA))
        return Plan(self.budgets(most))

    def applies(self, offers: Offers, knowledge: Knowledge) -> str | None:
        wide = f"it has over {MOST_FEATURES:,} features" if knowledge.input_dim > MOST_FEATURES else None
        return (
            offers.why_not(self.needs if _keeps_to_rows(knowledge) else (Offer.CONTINUOUS, *self.needs))
            or wide
        )

    def run(
        self, oracle: Oracle, knowledge: Knowledge, budgets: Budgets, workspace: Workspace
    ) -> Iterator[Snapshot]:
        if _keeps_to_rows(knowledge):
            return _copies_near_rows(oracle, knowledge, budgets, workspace)
        space = InputSpace.of(knowledge)
        fit = LabelFit(oracle.labels, knowledge.classes, space, knowledge.seed, LIGHT, workspace.device)
        return copies(fit, oracle, budgets, workspace)


def _keeps_to_rows(knowledge: Knowledge) -> bool:
    if knowledge.rows is None or len(knowledge.rows) < FEWEST_ROWS:
        return False
    return knowledge.input_dim <= MOST_FEATURES_NEAR_ROWS or not knowledge.inputs.is_continuous


def _copies_near_rows(
    oracle: Oracle, knowledge: Knowledge, budgets: Budgets, workspace: Workspace
) -> Iterator[Snapshot]:
    student = NearRows(oracle.labels, knowledge, workspace.device)
    for _ in budgets:
        allowed = WITHOUT_BUDGET if oracle.remaining is None else student.asked + oracle.remaining
        for count in fine_rounds(student.asked, allowed):
            student.learn(count)
            workspace.watch({"queries": oracle.queries})
        yield Snapshot(student.copy())
