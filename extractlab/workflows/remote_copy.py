"""A label-only extraction of an endpoint: run, scored on answers that were paid for, and saved."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from extractlab.analysis.copy_record import CopyRecord, recorded
from extractlab.analysis.scoring import Agreement, predict
from extractlab.attacks.cryptanalysis.extraction import attack
from extractlab.attacks.cryptanalysis.frame import Frame
from extractlab.attacks.cryptanalysis.result import Extraction, LayerOrigin, StageCost
from extractlab.attacks.cryptanalysis.settings import Settings
from extractlab.attacks.cryptanalysis.verification import Check
from extractlab.errors import RunError
from extractlab.models.blueprint import Blueprint
from extractlab.models.mlp import STUDENT_HIDDEN
from extractlab.progress import Progress
from extractlab.seeds import derive_seed
from extractlab.targets.endpoint.client import EndpointOracle
from extractlab.targets.endpoint.threads import ThreadCrew
from extractlab.workflows.arguments import checked_box
from extractlab.workflows.copying import (
    ROUNDS_FOLDER,
    Copy,
    CopySettings,
    save_copy,
    saved_copy,
)
from extractlab.workflows.remote import ATTACK, Session

MOST_FEATURES = 8192  # the attack holds matrices of that size squared: half a GiB each
# One in so many training rows is left out of training, to choose among copies. The scoring rows cannot do
# that: the winner's score on them would be flattered.
CHOOSING = 5


def copy_endpoint(
    session: Session,
    examples: Tensor | None,
    settings: CopySettings,
    purposes: Sequence[str],
    folder: Path,
    progress: Progress,
) -> Copy:
    """The attack gets all that is left of the budget. Rows sent for `purposes` are reported as its stages."""
    endpoint = session.endpoint
    if not len(session.random):
        raise RunError(
            f"Nothing was answered, so there is no copy: {endpoint.refusal or 'the query budget ran out'}. "
            "Raise the budget, and the same command resumes."
        )
    earlier = saved_copy(folder)
    if earlier and earlier.record.max_queries == settings.max_queries and not earlier.record.cut_short:
        model, record = earlier.model, earlier.record
    elif earlier and earlier.record.status == "exact":  # no budget buys more
        model, record = earlier.model, replace(earlier.record, max_queries=settings.max_queries)
    else:
        extraction = _best(
            session, _attacked(session, examples, settings, folder, progress), earlier, settings
        )
        model, on_random = extraction.model, _on_random(session, extraction)
        record = replace(
            recorded(extraction, on_random, session.held_out.agreement(model), settings.max_queries),
            bounds=settings.bounds,
            cross_layer=settings.cross_layer,
            cut_short=endpoint.refusal is not None and extraction.status != "exact",
        )
    record = _with_stages(record, {purpose: endpoint.budget.counts[purpose] for purpose in purposes})
    if earlier and model is earlier.model:
        return earlier.revised(record)
    return save_copy(model, record, folder)


def _attacked(
    session: Session, examples: Tensor | None, settings: CopySettings, folder: Path, progress: Progress
) -> Extraction:
    endpoint, dim = session.endpoint, session.endpoint.model.input_dim
    box = settings.bounds and checked_box(settings.bounds, dim)
    frame = Frame.around(dim, None if examples is None else examples.double(), box)
    crew = ThreadCrew(
        partial(endpoint.labels, purpose=ATTACK), settings.workers, endpoint.connection.interrupt
    )
    tuning = Settings(settings.seed, settings.cross_layer)
    with torch.no_grad():
        return attack(
            EndpointOracle(endpoint, ATTACK), frame, crew, tuning, folder / ROUNDS_FOLDER, progress.update
        )


def _best(session: Session, found: Extraction, earlier: Copy | None, settings: CopySettings) -> Extraction:
    """An attack that was stopped may have less to show than a student, or than an earlier run had."""
    refusal = session.endpoint.refusal
    if found.status == "exact":
        return found
    samples = (session.pool, session.spare)
    x, y = torch.cat([each.x.double() for each in samples]), torch.cat([each.labels for each in samples])
    choosing = torch.cat([torch.arange(len(each)) % CHOOSING == CHOOSING - 1 for each in samples])
    rivals = {"what the attack had found": found}
    if earlier:
        kept = {name: getattr(earlier.record, name) for name in ("widths", "slope", "layers")}
        rivals["that of an earlier run"] = replace(found, model=earlier.model, **kept)
    if len(y) and (refusal or found.status == "failed"):
        rivals[f"a student trained on {int((~choosing).sum()):,} labels"] = _student(
            found, x[~choosing], y[~choosing], settings.seed
        )
    # With too few rows to choose by, the attack has found nothing either.
    x, y = (x[choosing], y[choosing]) if choosing.any() else (x, y)
    origin = max(rivals, key=lambda name: int((predict(rivals[name].model, x) == y).sum()))
    if rivals[origin] is found and not refusal:
        return found
    score = _on_random(session, rivals[origin])
    wrong, commonest = round((1 - score.rate) * score.rows), round(score.majority_share * score.rows)
    cause = f"The attack stopped early, because {refusal}." if refusal else "The attack made no better copy."
    return replace(
        rivals[origin],
        status="approximate" if Check(score.rows, wrong, commonest, 0, 0).useful else "failed",
        reason=f"{cause} The copy is {origin}, and disagrees on {wrong:,} of {score.rows:,} random inputs."
        + (" Once the endpoint allows more queries, the same command resumes." if refusal else ""),
        agreement=score.rate,
    )


def _student(found: Extraction, x: Tensor, y: Tensor, seed: int) -> Extraction:
    """In the form of any other copy: its scaling of the inputs is folded into its first layer."""
    student = Blueprint().fit(x, y, max(2, int(y.max()) + 1), derive_seed(seed, "student"), torch.float64)
    scaling, model = student.requires_grad_(False).eval().children()
    first, state = model.state_dict(), scaling.state_dict()
    first["0.weight"] /= state["scale"]
    first["0.bias"] -= first["0.weight"] @ state["centre"]
    assert isinstance(model, torch.nn.Sequential)
    layers = tuple(LayerOrigin(0, 0, width) for width in STUDENT_HIDDEN)
    return replace(found, model=model, widths=STUDENT_HIDDEN, slope=0.0, layers=layers)


def _on_random(session: Session, extraction: Extraction) -> Agreement:
    score = session.random.agreement(extraction.model)
    assert score is not None
    return score


def _with_stages(record: CopyRecord, counts: dict[str, int]) -> CopyRecord:
    stages = (
        *(stage for stage in record.stages if stage.name not in counts),
        *(StageCost(purpose, rows, 0.0) for purpose, rows in counts.items() if rows),
    )
    return replace(record, stages=stages, queries=sum(stage.queries for stage in stages))
