"""Weight fitting as an `Attack`: on probabilities, on labels, and as an extraction that keeps its copy."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from extractlab.attacks.budgets import WITHOUT_BUDGET, with_half_steps
from extractlab.attacks.fitting.extraction import run_fitting, run_label_fitting
from extractlab.attacks.fitting.fit import Fit
from extractlab.attacks.fitting.from_labels import LabelFit
from extractlab.attacks.fitting.from_probabilities import ProbabilityFit
from extractlab.attacks.fitting.settings import LabelSettings, ProbabilitySettings
from extractlab.attacks.fitting.space import InputSpace
from extractlab.attacks.interface import Attack, Budgets, Family, Knowledge, Snapshot, Workspace
from extractlab.attacks.planning import AttackerHas, BlindSpot, Coverage, Plan, Situation
from extractlab.targets.offers import Offer, Offers
from extractlab.targets.oracle import Oracle

# Beyond that, no budget of an audit's buys as many numbers as the first layer has weights.
MOST_FEATURES = 1024
ADS_C = "ads-c"  # the one defense that it notices and gets through
NEARLY_CLEAN = 0.02  # with over twice as much, the demo's copy stays short of a clone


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
    incremental = True

    def plan(self, situation: Situation) -> Plan:
        """Its curve is long enough to reach a clone, so it has one seed. It has no use for real rows."""
        if situation.has is AttackerHas.DATA:
            return Plan()
        return Plan(self.budgets(situation.allowance.fitting), one_seed=True)

    def applies(self, offers: Offers, knowledge: Knowledge) -> str | None:
        wide = f"it has over {MOST_FEATURES:,} features" if knowledge.input_dim > MOST_FEATURES else None
        return offers.why_not(self.needs) or wide


class Fitting(_Fitting):
    name = "fitting"
    version = 6
    title = "Weight fitting"
    needs = (Offer.PROBABILITIES, Offer.CONTINUOUS, Offer.ANY_INPUT)
    avoids_boundary: ClassVar[bool] = False

    def plan(self, situation: Situation) -> Plan:
        """Only undefended answers are precise enough to show a wide model's subspace."""
        allowance = situation.allowance
        most = allowance.fitting if situation.defense else max(allowance.fitting, allowance.probing)
        return super().plan(replace(situation, allowance=replace(allowance, fitting=most)))

    @classmethod
    def blind_spots(cls, coverage: Coverage) -> Iterator[BlindSpot]:
        if cls.name not in coverage.queries or cls.avoids_boundary:
            return
        yield BlindSpot("Luckier runs of the attack that solves for the weights: it ran once.")
        if "ads-clipped" in coverage.servings:
            yield BlindSpot("Solving for the weights through clipped ADS: our attack finds no clean answers.")
        if "coarse" in coverage.servings:
            yield BlindSpot(
                "Searching for the places where coarse scores jump, which the guard does not see."
            )

    def run(
        self, oracle: Oracle, knowledge: Knowledge, budgets: Budgets, workspace: Workspace
    ) -> Iterator[Snapshot]:
        settings = ProbabilitySettings(nearly_clean=NEARLY_CLEAN, avoids_boundary=self.avoids_boundary)
        fit = ProbabilityFit(
            oracle.probabilities, InputSpace.of(knowledge), knowledge.seed, settings, workspace
        )
        return copies(fit, oracle, budgets, workspace)


class WaryFitting(Fitting):
    """It knows the guard, and so takes its clean answers from as far off the boundary as ADS-C allows."""

    name = "fitting_wary"
    title = "Weight fitting, wary of the guard"
    wary_variant_of = Fitting.name
    avoids_boundary = True

    def plan(self, situation: Situation) -> Plan:
        """Only ADS-C makes it ask near the boundary, and with two classes it cannot keep away."""
        differs = situation.is_metered and situation.defense == ADS_C and situation.classes != 2
        return super().plan(situation) if differs else Plan()


class LabelFitting(_Fitting):
    name = "fitting_labels"
    version = 4
    title = "Weight fitting on labels"
    needs = (Offer.CONTINUOUS, Offer.ANY_INPUT)
    fit_settings: ClassVar[LabelSettings] = LabelSettings()
    reach: ClassVar[float] = 1.0  # of its questions, in the usual distance from the data's centre

    def run(
        self, oracle: Oracle, knowledge: Knowledge, budgets: Budgets, workspace: Workspace
    ) -> Iterator[Snapshot]:
        fit = LabelFit(
            oracle.labels,
            knowledge.classes,
            InputSpace.of(knowledge).stretched(self.reach),
            knowledge.seed,
            self.fit_settings,
            workspace.device,
        )
        return copies(fit, oracle, budgets, workspace)


class WaryLabelFitting(LabelFitting):
    """It knows the guard, and so asks further from the data, and less exactly on its own boundary.

    A ReLU network's margins grow with that distance, and so do the student's errors, but the bands do not.
    """

    name = "fitting_labels_wary"
    title = "Weight fitting on labels, wary of the guard"
    wary_variant_of = LabelFitting.name
    # A half step has half the parts of a whole round, and each part descends as long as usual.
    fit_settings = LabelSettings(scatter=0.6, refined_parts=1, most_parts=3, fewest_doublings=0.25)
    reach = 3.0  # further out, it would take longer to learn the biases

    def plan(self, situation: Situation) -> Plan:
        """Later budgets take half steps. The padding doubles with a whole one, which overstates a price."""
        plan = super().plan(situation) if situation.is_metered else Plan()
        refined_from = self.fit_settings.refined_from * situation.features
        return replace(plan, budgets=with_half_steps(plan.budgets, refined_from))


class _Extracting(_Fitting):
    """A fit as `extract` runs it. It ends by itself, checks its copy, and takes any number of features."""

    family = Family.EXTRACTION
    version = 1
    resumes = True

    def applies(self, offers: Offers, knowledge: Knowledge) -> str | None:
        return offers.why_not(self.needs)

    def run(
        self, oracle: Oracle, knowledge: Knowledge, budgets: Budgets, workspace: Workspace
    ) -> Iterator[Snapshot]:
        extract = run_fitting if self.reads_probabilities() else run_label_fitting
        for _ in budgets:
            found = extract(oracle, InputSpace.of(knowledge), knowledge.seed, workspace, knowledge.granted)
            yield Snapshot(found.model, found)


class FittingExtraction(_Extracting, Fitting):
    """What `extract` runs on probabilities."""


class GrantedLabelExtraction(_Extracting, LabelFitting):
    """What `extract` runs on labels if the architecture is granted. Geometry models no convolutions."""
