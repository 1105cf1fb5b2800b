"""What a model's answers are, and the logits that they stand for."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from extractlab.errors import InputError
from extractlab.models.options import Outputs

# How far probabilities may sum from 1. It allows for bfloat16, and for APIs that round to two decimals.
SUM_TOLERANCE = 0.03
# Probabilities that come back from under a second softmax have float32's error, or half precision's.
_RECOVERY_TOLERANCE = 2e-3
_CONFIDENT = 0.9
_SCORE_KEYS = ("logits", "log_probs", "probabilities", "probs", "scores", "output", "out")


class LabelsOnlyError(InputError):
    """The refusal of a model that answers with labels where scores are needed."""

    def __init__(self) -> None:
        super().__init__(
            "The model answers with labels, not scores. Give one that returns logits or probabilities, such "
            "as predict_proba. To copy a function that only returns labels, use extractlab.extract."
        )


def named_outputs(answer: object) -> dict[str, object]:
    """The outputs of a model that returns several, by their names or places. Empty if it returns one."""
    if isinstance(answer, tuple) and hasattr(answer, "_asdict"):
        answer = answer._asdict()
    if isinstance(answer, tuple) or (isinstance(answer, list) and _holds_batches(answer)):
        answer = {k: part for k, part in enumerate(answer) if isinstance(part, Tensor | np.ndarray)}
    return {str(key): part for key, part in answer.items()} if isinstance(answer, Mapping) else {}


def usual_output(parts: Mapping[str, object]) -> str:
    """Which of several outputs holds the class scores, by its name or else as the first of real numbers."""
    if named := [key for key in _SCORE_KEYS if key in parts]:
        return named[0]
    if len(parts) > 1 and not all(map(str.isdigit, parts)):
        raise InputError(f"The model returns {', '.join(parts)}. Name the class scores with --scores.")
    return next((key for key, part in parts.items() if scores(part).is_floating_point()), next(iter(parts)))


def scores(answer: object, chosen: str | None = None) -> Tensor:
    """The tensor in whatever a model returned. Of several outputs, it is the `chosen` one."""
    if isinstance(answer, Tensor):
        return answer
    if parts := named_outputs(answer):
        if chosen is not None and chosen not in parts and chosen.isdigit() and int(chosen) < len(parts):
            chosen = list(parts)[int(chosen)]
        if chosen is not None and chosen not in parts:
            raise InputError(f"The model has no output {chosen!r}. Give --scores one of: {', '.join(parts)}.")
        return scores(parts[usual_output(parts) if chosen is None else chosen])
    if hasattr(answer, "logits"):
        return scores(answer.logits)
    array = np.array(answer)
    if array.dtype.kind in "US" or (array.ndim == 1 and isinstance(array[0], str)):
        raise LabelsOnlyError
    return torch.from_numpy(array)


def _holds_batches(answer: list[object]) -> bool:
    """Whether a list holds several outputs for the whole batch, rather than one answer for each row."""
    return any(isinstance(part, Tensor | np.ndarray) and part.ndim > 1 for part in answer)


def infer_outputs(answers: Tensor, stated: Outputs | None) -> Outputs:
    """Whether `answers`, (n, K), are logits or (log-)probabilities. If `stated`, they must allow that."""
    single, values = answers.shape[1] == 1, answers.double()
    whole = bool((values == values.round()).all())
    if single and (not answers.is_floating_point() or (whole and stated is None)):
        raise LabelsOnlyError
    values = values[~values.isnan().any(dim=1)]
    if not len(values):
        raise InputError("The model answers NaN to every row. Check its weights, --mean and --std.")
    fits: dict[Outputs, bool] = {
        "probabilities": _are_probabilities(values),
        "log-probabilities": _are_probabilities(values.exp()),
        "logits": True,
    }
    if stated is None:
        # One column that is never positive is more likely a logit that favours the first class.
        fits["log-probabilities"] &= not single
        return next(outputs for outputs, fit in fits.items() if fit)
    if not fits[stated]:
        raise InputError(
            f"The model's outputs are not {stated}: they run from {values.min():.3g} to {values.max():.3g}, "
            "and do not make a distribution. Leave out --outputs."
        )
    return stated


def _are_probabilities(values: Tensor) -> bool:
    rounding = torch.finfo(torch.float32).eps
    within = bool(((values >= -rounding) & (values <= 1 + SUM_TOLERANCE)).all())
    if values.shape[1] == 1:
        return within and bool((values <= 1 + rounding).all())
    return within and bool(((values.sum(dim=1) - 1).abs() <= SUM_TOLERANCE).all())


def as_logits(answers: Tensor, outputs: Outputs) -> Tensor:
    """Answers as logits, (n, K) -> (n, max(K, 2)) float64. One column is the second of two classes."""
    values = answers.double()
    if values.shape[1] > 1:
        return values.clamp(min=0).log() if outputs == "probabilities" else values
    if outputs == "logits":
        # An infinite margin means that the other class has probability 0.
        certain = values.isposinf()
        pair = [torch.zeros_like(values).masked_fill(certain, -torch.inf), values.masked_fill(certain, 0)]
        return torch.cat(pair, dim=1)
    second = (values if outputs == "probabilities" else values.exp()).clamp(0, 1)
    return torch.cat([1 - second, second], dim=1).log()


def output_notes(answers: Tensor, outputs: Outputs) -> list[str]:
    """What is worth saying about `answers`, (n, K), read as `outputs`."""
    notes = []
    if answers.shape[1] == 1:
        noun = {"logits": "logit", "probabilities": "probability"}.get(outputs, "log-probability")
        notes.append(f"Its one output is read as the {noun} of the second of two classes.")
    elif outputs == "logits" and _are_probabilities(answers.double()):
        notes.append(
            "Its outputs are probabilities, but --outputs says logits. So softmax is applied to them again, "
            "which keeps the labels and flattens the confidences. Leave out --outputs."
        )
    elif outputs == "logits" and _are_probabilities(answers.double().reshape(-1, 1)):
        notes.append(
            "Its outputs lie in [0, 1] but do not sum to 1, as after a sigmoid for each class. They are read "
            "as logits, which keeps the labels. For true confidences, give the model without the sigmoid."
        )
    if outputs != "logits" and _softmax_twice(as_logits(answers, outputs)):
        notes.append(
            "Softmax seems to be applied twice: the outputs are the softmax of probabilities. Labels are "
            "unaffected, but confidences are flattened. Remove one softmax, unless the API serves these."
        )
    return notes


def _softmax_twice(logits: Tensor) -> bool:
    """Whether `logits`, (n, K), are probabilities p plus a constant, as those of softmax(p) would be."""
    inner = logits - logits.mean(dim=1, keepdim=True) + 1 / logits.shape[1]
    return bool((inner >= -_RECOVERY_TOLERANCE).all() and inner.max() > _CONFIDENT)
