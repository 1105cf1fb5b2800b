"""Another package's additions to extractlab: two attacks and two defenses.

Its pyproject.toml would list them as entry points:

    [project.entry-points."extractlab.attacks"]
    centroids = "toys:Centroids"
"""

import torch
from torch import nn

from extractlab.attacks.interface import Attack, Family, Snapshot
from extractlab.attacks.recovery import Extraction, StageCost
from extractlab.defenses.hashing import uniforms
from extractlab.defenses.interface import Defense
from extractlab.defenses.signals import Served
from extractlab.rows.numbers import NUMBERS
from extractlab.targets.offers import Offer


def rows_to_ask(knowledge, count):
    if knowledge.rows is not None:
        return knowledge.rows[:count].double()
    source = torch.Generator().manual_seed(knowledge.seed)
    return NUMBERS.sample(count, knowledge.input_dim, knowledge.examples, source, knowledge.bounds)


class Centroids(Attack):
    """Gives each input the label whose rows have the nearest mean."""

    name = "centroids"
    title = "Nearest centroid"

    def run(self, oracle, knowledge, budgets, workspace):
        rows, labels = rows_to_ask(knowledge, budgets[-1]), torch.zeros(0, dtype=torch.int64)
        for budget in budgets:
            labels = torch.cat([labels, oracle.labels(rows[len(labels) : budget])])
            members = nn.functional.one_hot(labels, knowledge.classes).double()
            centres = members.T @ rows[: len(labels)] / members.sum(dim=0).clamp(min=1)[:, None]
            yield Snapshot(lambda x, centres=centres: -torch.cdist(x, centres))


class LinearFit(Attack):
    """Solves for the weights of a linear model, from the log-probabilities of a few random inputs."""

    name = "solver"
    title = "Linear fit"
    family = Family.EXTRACTION
    needs = (Offer.PROBABILITIES, Offer.ANY_INPUT)

    def run(self, oracle, knowledge, budgets, workspace):
        source = torch.Generator().manual_seed(knowledge.seed)
        rows = NUMBERS.sample(40, knowledge.input_dim, knowledge.examples, source)
        logs = torch.zeros(0, knowledge.classes, dtype=torch.float64)
        for budget in budgets:
            if len(x := rows[:budget]) > len(logs):
                logs = torch.cat([logs, oracle.probabilities(x[len(logs) :]).clamp(min=1e-300).log()])
            weights = torch.linalg.lstsq(nn.functional.pad(x, (0, 1), value=1), logs).solution
            model = nn.Sequential(nn.Linear(x.shape[1], logs.shape[1], dtype=torch.float64))
            model.load_state_dict({"0.weight": weights[:-1].T, "0.bias": weights[-1]})
            stages = (StageCost("solving", len(x), 0.0),)
            # The scorer withdraws the claim if it finds a wrong label.
            yield Snapshot(model, Extraction(model, len(x), "exact", "", None, stages, widths=(), slope=0.0))


class Blend(Defense):
    """Mixes the probabilities with a uniform vector."""

    name = "blend"
    title = "Blending"
    keeps_top_class = True
    usual_strengths = (0.5,)

    power: float = 1.0

    def serve(self, signals):
        clean = signals.logits.softmax(dim=1) ** self.power
        return Served.from_weights(clean + self.strength / clean.shape[1])


class Haze(Defense):
    """Lowers each negligible probability at random, and differently for each client."""

    name = "haze"
    title = "Haze"
    needs = frozenset({"client_keys"})
    keeps_top_class = True
    usual_strengths = (20.0,)

    def serve(self, signals):
        logs = signals.logits.log_softmax(dim=1)
        draws = uniforms(signals.require("client_keys"), "haze", logs.shape[1])
        return Served.from_logs((logs - self.strength * draws * (logs < -8)).log_softmax(dim=1))
