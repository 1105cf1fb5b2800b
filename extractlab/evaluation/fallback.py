"""Chooses the copy to keep when an extraction of an endpoint ends short of exact.

An attack that was stopped may have less to show than a student of the labels that were bought before it, or
than an earlier run had.
"""

from dataclasses import replace

import torch
from torch import Tensor

from extractlab.attacks.interface import Knowledge
from extractlab.attacks.recovery import Extraction, LayerOrigin, beats_constant
from extractlab.evaluation.copy_record import SavedCopy
from extractlab.evaluation.metrics import agreement_on, predict
from extractlab.models.architectures.blueprint import Blueprint
from extractlab.models.architectures.mlp import STUDENT_HIDDEN
from extractlab.seeds import derive_seed
from extractlab.targets.interface import Reference

# One in so many labelled rows is left out of training, to choose among copies. The scoring rows cannot do
# that: the winner's score on them would be flattered.
VALIDATION_EVERY = 5


def best_copy(
    found: Extraction, earlier: SavedCopy | None, knowledge: Knowledge, reference: Reference
) -> Extraction:
    """`found`, or the rival that does better on the validation rows, with a reason that says which it is."""
    if found.status == "exact":
        return found
    refusal, answered = reference.refusal, knowledge.answered
    x, y = torch.cat([x.double() for x, _ in answered]), torch.cat([y for _, y in answered])
    validation = torch.cat([(torch.arange(len(y)) + 1) % VALIDATION_EVERY == 0 for _, y in answered])
    rivals = {"what the attack had found": found}
    if earlier:
        kept = {name: getattr(earlier.record, name) for name in ("widths", "slope", "layers")}
        rivals["that of an earlier run"] = replace(found, model=earlier.model, **kept)
    if len(y) and (refusal or found.status == "failed"):
        student = _student(found, x[~validation], y[~validation], knowledge.seed)
        rivals[f"a student trained on {int((~validation).sum()):,} labels"] = student
    # With too few rows to choose by, the attack has found nothing either.
    x, y = (x[validation], y[validation]) if validation.any() else (x, y)
    origin = max(rivals, key=lambda name: int((predict(rivals[name].model, x) == y).sum()))
    if rivals[origin] is found and not refusal:
        return found
    score = agreement_on(rivals[origin].model, reference.random())
    assert score is not None
    wrong, commonest = round((1 - score.rate) * score.rows), round(score.majority_share * score.rows)
    cause = f"The attack stopped early, because {refusal}." if refusal else "The attack made no better copy."
    return replace(
        rivals[origin],
        status="approximate" if beats_constant(wrong, score.rows, commonest) else "failed",
        reason=f"{cause} The copy is {origin}, and disagrees on {wrong:,} of {score.rows:,} random inputs."
        + (" Once the endpoint allows more queries, the same command resumes." if refusal else ""),
        agreement=score.rate,
    )


def _student(found: Extraction, x: Tensor, y: Tensor, seed: int) -> Extraction:
    """A student in the form of any other copy: its scaling of the inputs is folded into its first layer."""
    student = Blueprint().fit(x, y, max(2, int(y.max()) + 1), derive_seed(seed, "student"), torch.float64)
    scaling, model = student.requires_grad_(False).eval().children()
    first, state = model.state_dict(), scaling.state_dict()
    first["0.weight"] /= state["scale"]
    first["0.bias"] -= first["0.weight"] @ state["centre"]
    assert isinstance(model, torch.nn.Sequential)
    layers = tuple(LayerOrigin(0, 0, width) for width in STUDENT_HIDDEN)
    return replace(found, model=model, widths=STUDENT_HIDDEN, slope=0.0, layers=layers)
