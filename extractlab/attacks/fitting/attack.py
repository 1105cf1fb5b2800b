"""Weight fitting as an `Attack`: on probabilities, on labels, and as an extraction that keeps its copy."""

from collections.abc import Iterator

from extractlab.attacks.budgets import WITHOUT_BUDGET
from extractlab.attacks.fitting.extraction import run_fitting
from extractlab.attacks.fitting.fit import Fit
from extractlab.attacks.fitting.from_labels import LabelFit
from extractlab.attacks.fitting.from_probabilities import ProbabilityFit
from extractlab.attacks.fitting.settings import LabelSettings, ProbabilitySettings
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.interface import Attack, AttackerHas, Budgets, Family, Knowledge, Snapshot, Workspace
from extractlab.targets.offers import Offer, Offers
from extractlab.targets.oracle import Oracle

# Beyond that, no budget of an audit's buys as many numbers as the first layer has weights.
MOST_FEATURES = 1024


def copies(fit: Fit, oracle: Oracle, budgets: Budgets, workspace: Workspace) -> Iterator[Snapshot]:
    """The student at each budget. A fit that has solved the model asks no more."""
    for _ in budgets:
        allowed = WITHOUT_BUDGET if oracle.remaining is None else fit.asked + oracle.remaining
        for count in fit.rounds(allowed):
            if fit.solved:
                break
            fit.learn(count)
            workspace.watch({"queries": oracle.queries, "loss": fit.error})
        yield Snapshot(fit.copy(), stalled=fit.stalled)


class _Fitting(Attack):
    compares_defenses = False
    starts_from = (AttackerHas.NOTHING,)
    incremental = True
    fits_weights = True

    def applies(self, offers: Offers, knowledge: Knowledge) -> str | None:
        wide = f"it has over {MOST_FEATURES:,} features" if knowledge.input_dim > MOST_FEATURES else None
        return offers.why_not(self.needs) or wide


class Fitting(_Fitting):
    name = "fitting"
    title = "Weight fitting"
    needs = (Offer.PROBABILITIES, Offer.CONTINUOUS, Offer.ANY_INPUT)

    def run(
        self, oracle: Oracle, knowledge: Knowledge, budgets: Budgets, workspace: Workspace
    ) -> Iterator[Snapshot]:
        settings = ProbabilitySettings(avoids_boundary=self.evades_guard)
        fit = ProbabilityFit(
            oracle.probabilities, InputSpace.of(knowledge), knowledge.seed, settings, workspace
        )
        return copies(fit, oracle, budgets, workspace)


class WaryFitting(Fitting):
    """It knows the guard, and so takes its clean answers from as far off the boundary as ADS-C allows."""

    name = "fitting_wary"
    title = "Weight fitting, wary of the guard"
    evades_guard = True


class LabelFitting(_Fitting):
    name = "fitting_labels"
    title = "Weight fitting on labels"
    needs = (Offer.CONTINUOUS, Offer.ANY_INPUT)

    def run(
        self, oracle: Oracle, knowledge: Knowledge, budgets: Budgets, workspace: Workspace
    ) -> Iterator[Snapshot]:
        fit = LabelFit(
            oracle.labels,
            knowledge.classes,
            InputSpace.of(knowledge),
            knowledge.seed,
            LabelSettings(),
            workspace.device,
        )
        return copies(fit, oracle, budgets, workspace)


class FittingExtraction(Fitting):
    """What `extract` runs. It ends by itself, checks its copy, and takes any number of features."""

    family = Family.EXTRACTION
    resumes = True

    def applies(self, offers: Offers, knowledge: Knowledge) -> str | None:
        return offers.why_not(self.needs)

    def run(
        self, oracle: Oracle, knowledge: Knowledge, budgets: Budgets, workspace: Workspace
    ) -> Iterator[Snapshot]:
        for _ in budgets:
            found = run_fitting(
                oracle, InputSpace.of(knowledge), knowledge.seed, workspace, knowledge.granted
            )
            yield Snapshot(found.model, found)
