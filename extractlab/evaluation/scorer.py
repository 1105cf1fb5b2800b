"""Scores a copy: for the goals of a price list, and in full for results.csv."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from extractlab.attacks.interface import Copy
from extractlab.evaluation.goals import CONFIDENCE, Baseline, ClassAgreement, CopyScores
from extractlab.evaluation.metrics import (
    CONFIDENT,
    Agreement,
    agreement,
    calibration_error,
    class_scores,
    logits_of,
    predict,
    served_kl,
    share,
)
from extractlab.evaluation.task import Metric, Task
from extractlab.seeds import generator
from extractlab.targets.interface import Labelled, Reference

# Most copies are far from a clone, which a few random inputs show. The others are scored on all.
SCREENING_ROWS, SCREENING_AGREEMENT = 1000, 0.98
RESAMPLES = 200  # for the interval of the model's score


@dataclass(frozen=True)
class Scorer:
    """Scores copies against the undefended model, or an endpoint, in one task."""

    reference: Reference
    task: Task

    def __call__(self, model: Copy) -> CopyScores:
        held_out, on_random = self.reference.held_out, self._on_random(model)
        if not len(held_out.x):
            return CopyScores(None, None, on_random)
        probabilities = self._softmax(logits_of(model, held_out.x))
        copied, decisions = self.task.decisions(probabilities), self._decisions
        missed = ~torch.isin(decisions, copied)
        return CopyScores(
            None if held_out.y is None else self.task.score(probabilities, held_out.y),
            ClassAgreement.of(copied, decisions),
            on_random,
            tuple(
                each.name for each in class_scores(copied[missed], decisions[missed], held_out.class_names)
            ),
        )

    def columns(self, model: Copy, on_random: Agreement | None) -> dict[str, Any]:
        """The fields of a `Result` that measure a copy, and what honest clients get beside it."""
        reference, held_out, on_rows = self.reference, self.reference.held_out, None
        fields: dict[str, Any] = {}
        if len(held_out.x):
            labels = predict(model, held_out.x)
            on_rows = agreement(labels, reference.labels)
            worst = min(
                class_scores(labels, reference.labels, held_out.class_names), key=lambda each: each.rate
            )
            fields |= {"worst_class": worst.name, "worst_class_agreement": worst.rate}
            if held_out.y is not None:
                fields |= {"student_accuracy": share(labels == held_out.y), **self._service(held_out.y)}
        main = on_rows or on_random
        assert main is not None
        return fields | {
            "agreement": main.rate,
            "majority_share": main.majority_share,
            "held_out_rows": len(held_out.x),
            "random_agreement": on_random.rate if on_random else None,
            "random_majority_share": on_random.majority_share if on_random else None,
            "random_rows": on_random.rows if on_random else 0,
            "labels_changed": reference.labels_changed,
            "predicted_cost": reference.predicted_cost,
        }

    def _service(self, y: Tensor) -> dict[str, float]:
        """What honest clients get, as far as that can be known."""
        reference, right = self.reference, self.reference.served_labels == y
        found = {"served_accuracy": share(right)}
        if (served := reference.served) is not None:
            confidence = served.probabilities.amax(dim=1)
            found["calibration_error"] = calibration_error(confidence, right)
            found["low_confidence_share"] = share(confidence < CONFIDENT)
            if reference.clean_logits is not None:
                found["victim_accuracy"] = share(reference.labels == y)
                found["served_kl"] = served_kl(served, reference.clean_logits)
        return found

    def baseline(self) -> Baseline:
        y, task = self.reference.held_out.y, self.task
        if y is None or not len(y):
            return Baseline(task, None, None)
        draws = torch.randint(len(y), (RESAMPLES, len(y)), generator=generator(0, "bootstrap"))
        scores = [
            each for rows in draws if (each := task.score(self.probabilities[rows], y[rows])) is not None
        ]
        ends = torch.tensor([1 - CONFIDENCE, 1 + CONFIDENCE], dtype=torch.float64) / 2
        interval = torch.tensor(scores, dtype=torch.float64).quantile(ends).tolist() if scores else None
        counts = y.bincount()
        return Baseline(
            task,
            task.score(self.probabilities, y),
            task.constant_score(y),
            (interval[0], interval[1]) if interval else None,
            len(y) if task.metric is Metric.ACCURACY else int(counts[counts > 0].min()),
        )

    @cached_property
    def probabilities(self) -> Tensor:
        """The model's own, (n, K), on the held-out rows. An endpoint of labels is always sure."""
        reference = self.reference
        if reference.clean_logits is not None:
            return reference.clean_logits.softmax(dim=1)
        if reference.served is not None:
            return reference.served.probabilities
        return one_hot(reference.labels, max(2, int(reference.labels.max()) + 1)).double()

    @cached_property
    def _decisions(self) -> Tensor:
        if self.task.threshold is None or self.task.is_served:
            return self.reference.labels
        return self.task.decisions(self.probabilities)

    @staticmethod
    def _softmax(logits: Tensor) -> Tensor:
        """A copy from labels has no output for a class that it never saw."""
        return pad(logits.double().softmax(dim=1), (0, max(0, 2 - logits.shape[1])))

    def _on_random(self, model: Copy) -> ClassAgreement | None:
        copied, decisions = torch.zeros(2, 0, dtype=torch.int64)
        for x, wanted in self._random_batches():
            copied = torch.cat([copied, self.task.decisions(self._softmax(logits_of(model, x)))])
            decisions = torch.cat([decisions, wanted])
            if ClassAgreement.of(copied, decisions).rate < SCREENING_AGREEMENT:
                break
        return ClassAgreement.of(copied, decisions) if len(decisions) else None

    def _random_batches(self) -> Iterator[Labelled]:
        """The random inputs with the model's decisions, of which the first batch is for screening."""
        for place, (x, labels) in enumerate(self.reference.random()):
            parts = (slice(None),) if place else (slice(SCREENING_ROWS), slice(SCREENING_ROWS, None))
            for part in parts:
                if len(labels[part]) and len(decided := self._decided(x, labels, part)):
                    yield x[part], decided

    def _decided(self, x: Tensor, labels: Tensor, part: slice) -> Tensor:
        """The decisions on a `part` of the rows. There are none if they take scores that were not kept."""
        if self.task.threshold is None or self.task.is_served:
            return labels[part]
        if (victim := self.reference.victim) is not None:
            return self.task.decisions(victim.logits(x[part]).softmax(dim=1))
        served = self.reference.random_probabilities
        return labels[:0] if served is None else self.task.decisions(served[part])
