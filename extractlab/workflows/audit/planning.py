"""Which servings an audit prices, and the runs that it lists for them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor
from torch.nn.functional import one_hot

from extractlab.analysis.defense_cost import TaskCost
from extractlab.attacks.interface import Attack
from extractlab.attacks.planning import AttackerHas, Situation
from extractlab.attacks.registry import ATTACKS
from extractlab.defenses.choices import candidates
from extractlab.defenses.guard.calibration import with_metered_floor
from extractlab.defenses.guard.detectors import Guard
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.serving import AS_IT_IS, DECISION, LABELS, Reveals, Serving
from extractlab.evaluation.experiment import Experiment
from extractlab.evaluation.metrics import served_kl
from extractlab.evaluation.runs import Run, Trial
from extractlab.evaluation.scorer import Scorer
from extractlab.targets.offers import Offer
from extractlab.targets.probabilities import finite_logits


@dataclass(frozen=True)
class Menu:
    """The servings on a price list, and what each costs honest clients."""

    servings: tuple[Serving, ...]  # first the model as it is, and then from the least harm
    costs: Mapping[str, TaskCost]  # by name, also of the defenses that were too costly to be priced


def cost_to_clients(scorer: Scorer, served: Tensor) -> TaskCost:
    """What they lose if they get these probabilities, (n, K), for the held-out rows."""
    rows = scorer.reference.held_out
    assert rows.y is not None
    return TaskCost.of(
        scorer.task, scorer.probabilities, served, rows.y, rows.class_names, with_accuracy=True
    )


def choose_servings(experiment: Experiment, thresholds: Tensor | None, guard: Guard | None) -> Menu:
    """`thresholds`, (n,), are the flip thresholds of the attackers' rows. None stands for labels only."""
    if thresholds is None:
        return Menu((LABELS,), {})
    scorer, task = experiment.scorer(), experiment.task
    before, cost_of = scorer.probabilities, partial(cost_to_clients, scorer)
    costs, harms = {}, {}
    for strengths in candidates(thresholds):
        for defense in (with_metered_floor(each, guard) if guard else each for each in strengths):
            served = experiment.behind(defense).reference(None, precise=False).served
            assert served is not None
            costs[defense.name] = cost = cost_of(served.probabilities)
            if not cost.is_large or defense.priced == "always":
                harms[Serving(defense)] = served_kl(served, finite_logits(before))
                break
    bare = {DECISION: task.decisions(before)} if task.threshold else {}
    bare[LABELS] = scorer.reference.labels
    costs |= {each.name: cost_of(one_hot(labels, before.shape[1]).double()) for each, labels in bare.items()}
    return Menu((AS_IT_IS, *sorted(harms, key=harms.__getitem__), *bare), costs)


@dataclass(frozen=True)
class Planner:
    """Asks each attack how it wants to be run."""

    experiment: Experiment
    servings: Sequence[Serving]  # each has curves
    compared: Sequence[Defense]  # each has trials, which are the rows of results.csv
    seeds: tuple[int, ...]
    name_of: Callable[[Attack, Defense, int, int], str]  # a trial's name, from its seed and its budget

    def runs(self, situation: Situation) -> list[Run]:
        """The runs of every attack that applies, the longest first."""
        found = [
            run for attack in self._attacks for run in self._runs_of(attack, situation) if self._applies(run)
        ]
        return sorted(found, key=lambda run: -max(run.budgets, default=0))

    def not_run(self, situation: Situation) -> dict[str, tuple[str, ...]]:
        """The attacks that set no price, by the reason.

        A missing backbone is reported on its own, and a plain attack stands for its wary one too.
        """
        found = defaultdict(list)
        for attack in self._attacks:
            if Offer.BACKBONE in attack.needs or attack.wary_variant_of:
                continue
            if (wanted := self._runs_of(attack, situation)) and not any(map(self._applies, wanted)):
                found[self._why_not(wanted[0]) or ""].append(attack.name)
            elif reason := attack.plan(self._in(situation, attack, AttackerHas.DATA, UNDEFENDED)).no_curve:
                found[reason].append(attack.name)
        return {reason: tuple(names) for reason, names in found.items()}

    def in_order(self, runs: Sequence[Run]) -> list[str]:
        """The names of the trials of `runs`: by defense, then by attack, and then by seed."""
        places = (
            (self.compared.index(trial.defense), list(ATTACKS).index(run.attack.name), trial.seed, trial.name)
            for run in runs
            for trial in run.trials
        )
        return [name for *_, name in sorted(places)]

    @property
    def _attacks(self) -> list[Attack]:
        return [kind() for kind in ATTACKS.values() if kind.suits(self.experiment.knowledge.inputs)]

    def _applies(self, run: Run) -> bool:
        return self._why_not(run) is None

    def _why_not(self, run: Run) -> str | None:
        experiment = self.experiment
        return run.attack.applies(experiment.target.offers, experiment.knowledge_in(run))

    def _runs_of(self, attack: Attack, situation: Situation) -> list[Run]:
        """Its curves, of which those with data also give its trials. Other trials are runs of their own."""
        trials: dict[Serving, list[Trial]] = defaultdict(list)
        for defense in self.compared:
            budget = attack.plan(self._in(situation, attack, AttackerHas.DATA, defense)).compared_at
            same_labels = defense.keeps_label and not attack.reads_probabilities()
            for seed in self.seeds if budget else ():
                trial = Trial(self.name_of(attack, defense, seed, budget or 0), seed, budget, defense)
                trials[LABELS if same_labels else Serving(defense)].append(trial)
        runs = []
        for has in self.experiment.starts:
            for serving in self._read_by(attack):
                plan = attack.plan(self._in(situation, attack, has, serving.defense))
                if plan.budgets:
                    seeds = self.seeds[:1] if plan.one_seed else self.seeds
                    own = trials.pop(serving, []) if has is AttackerHas.DATA and seeds == self.seeds else []
                    runs.append(Run(attack, serving, seeds, plan.budgets, has, tuple(own)))
        return runs + [
            Run(attack, serving, (seed,), trials=tuple(trial for trial in own if trial.seed == seed))
            for serving, own in trials.items()
            for seed in self.seeds
        ]

    def _read_by(self, attack: Attack) -> list[Serving]:
        """The servings that need a run of the attack. One run on labels counts for all that keep them."""
        if attack.reads_probabilities():
            return [each for each in self.servings if each.reveals is Reveals.PROBABILITIES]
        # With a threshold, the label of a defense that changes labels is its own decision at that threshold.
        label = Reveals.PROBABILITIES if self.experiment.task.threshold is None else Reveals.DECISION
        return [
            replace(each, reveals=label) if each.reveals is Reveals.PROBABILITIES else each
            for each in self.servings
            if not each.gives_away(LABELS)
        ]

    def _in(self, situation: Situation, attack: Attack, has: AttackerHas, defense: Defense) -> Situation:
        rows = self.experiment.knowledge_for(attack, has).rows
        name = "" if defense == UNDEFENDED else defense.name
        is_public = has is AttackerHas.NOTHING and self.experiment.public is not None
        count = 0 if rows is None else len(rows)
        knowledge = self.experiment.knowledge
        situation = replace(situation, classes=knowledge.classes, features=knowledge.input_dim)
        return replace(situation, has=has, rows=count, has_public_rows=is_public, defense=name)
