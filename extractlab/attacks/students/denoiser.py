"""D-DAE (Chen et al. 2023): learns to undo a known defense on shadow models, then restores the answers."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from extractlab.attacks.interface import Knowledge
from extractlab.attacks.planning import BlindSpot, Coverage
from extractlab.attacks.students.student import QueryPool, Student, TrainingSet
from extractlab.errors import InputError
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.inference import outputs
from extractlab.models.training import Recipe
from extractlab.seeds import derive_seed, generator
from extractlab.targets.offers import Offer
from extractlab.targets.probabilities import normalised

# The victim's confidence is unknown, so each shadow also stands in with its logits scaled.
LOGIT_SCALES = (0.5, 1.0, 2.0)
IMITATED_ROWS = 2000  # for each shadow and scale
RESTORER_STEPS = 1000
LOG_FLOOR = -60.0  # stands for the log of a served 0
GAP_FLOOR = 1e-4  # log-units between two classes that count as a tie


class Denoiser(Student):
    name = "denoiser"
    title = "Student of denoised probabilities"
    needs = (Offer.PROBABILITIES, Offer.KNOWN_DEFENSE)
    adaptive = True

    @classmethod
    def blind_spots(cls, coverage: Coverage) -> Iterator[BlindSpot]:
        if cls.name not in coverage.queries and "probabilities" in coverage.servings:
            yield BlindSpot(
                "Thieves who train to undo a defense. A thorough audit of a model's file adds them."
            )

    def training_sets(self, pool: QueryPool, knowledge: Knowledge, device: str) -> Iterator[TrainingSet]:
        if knowledge.imitate is None:
            raise InputError("The denoiser runs the defense on models of its own. Give it Knowledge.imitate.")
        while True:
            yield _denoised(TrainingSet.of_served(*pool.ask()), knowledge, device)


def _denoised(served: TrainingSet, knowledge: Knowledge, device: str) -> TrainingSet:
    assert knowledge.imitate is not None
    source = generator(knowledge.seed, "denoiser")
    first, second = _shadows(served, knowledge, device, source)
    defended, clean = [], []
    for shadow, proxy in ((first, second), (second, first)):
        for scale in LOGIT_SCALES:
            x = served.rows[torch.randperm(len(served.rows), generator=source)[:IMITATED_ROWS]]
            scaled = nn.Sequential(shadow, _Scale(scale)).eval()
            defended.append(normalised(knowledge.imitate(scaled, proxy, x).to(served.targets)))
            clean.append(outputs(scaled, x).softmax(dim=1))
    restored = _restore(served.targets, torch.cat(defended), torch.cat(clean), knowledge, device, source)
    return TrainingSet(served.rows, restored)


def _shadows(
    served: TrainingSet, knowledge: Knowledge, device: str, source: torch.Generator
) -> list[nn.Module]:
    """Two models, each the other's proxy, trained on the served labels of half of the rows.

    So each has seen some rows and not others, which the victim may have too.
    """
    order = torch.randperm(len(served.rows), generator=source)
    halves = order.tensor_split(2) if len(order) > 1 else (order, order)
    labels = served.targets.argmax(dim=1)
    seeds = (derive_seed(knowledge.seed, "first shadow"), derive_seed(knowledge.seed, "second shadow"))
    return [
        knowledge.student.fit(served.rows[half], labels[half], knowledge.classes, seed, device=device)
        for half, seed in zip(halves, seeds, strict=True)
    ]


def _restore(
    served: Tensor,
    defended: Tensor,
    clean: Tensor,
    knowledge: Knowledge,
    device: str,
    source: torch.Generator,
) -> Tensor:
    """What lay behind `served`, (n, K), by a small MLP that learns `clean` from `defended`, both (m, K).

    It works on classes by rank, because a defense treats all classes alike and a shadow's habits with a
    particular one need not be the victim's.
    """
    order = _ranking(defended, source)
    blueprint = Blueprint("mlp", recipe=Recipe.for_rows(len(defended), RESTORER_STEPS, min_epochs=1))
    features, targets = _features(defended.gather(1, order)), clean.gather(1, order)
    seed = derive_seed(knowledge.seed, "restorer")
    restorer = blueprint.fit(features, targets, knowledge.classes, seed, device=device)
    order = _ranking(served, source)
    restored = outputs(restorer, _features(served.gather(1, order))).softmax(dim=1)
    return torch.empty_like(restored).scatter_(1, order, restored)


def _ranking(served: Tensor, source: torch.Generator) -> Tensor:
    """The classes from most to least probable, (n, K). Ties fall at random, so as to favour no class."""
    shuffled = torch.rand(served.shape, generator=source).argsort(dim=1).to(served.device)
    return shuffled.gather(1, served.gather(1, shuffled).argsort(dim=1, descending=True, stable=True))


def _features(ranked: Tensor) -> Tensor:
    """The restorer's inputs.

    (n, K) -> (n, 3K - 1). The gaps' logarithms show a margin that a defense has pinned at its floor.
    """
    logs = ranked.log().clamp(min=LOG_FLOOR)
    return torch.cat([ranked, logs, (GAP_FLOOR - logs.diff(dim=1)).log()], dim=1)


class _Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, logits: Tensor) -> Tensor:
        return self.factor * logits
