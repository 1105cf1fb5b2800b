"""An endpoint as a target. Only its answers are seen, and each is paid for from one budget."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from extractlab.defenses.interface import Defense
from extractlab.defenses.penalty import Penalty
from extractlab.defenses.pipeline import Pipeline
from extractlab.defenses.signals import Served
from extractlab.errors import RunError
from extractlab.targets.endpoint.client import EndpointOracle
from extractlab.targets.endpoint.session import TRAINING, Session
from extractlab.targets.interface import HeldOut, Reference
from extractlab.targets.offers import Client, Offer, Offers
from extractlab.targets.oracle import Oracle
from extractlab.targets.probabilities import are_logits, finite_logits, normalised


@dataclass(frozen=True)
class EndpointTarget:
    """An endpoint as a `Target`. It holds the connection and the key, so it stays in this process."""

    session: Session
    held_out: HeldOut  # the held-out rows that were answered
    offers: Offers = field(default_factory=Offers)
    overheads: tuple[str, ...] = ()  # the purposes whose rows are reported among an extraction's stages
    penalty: Penalty | None = None  # lets a defense be tried on the endpoint's answers, here
    defense: Defense | None = None  # such a one. The endpoint's own cannot be seen

    @property
    def reference_rows(self) -> tuple[int, int]:
        return len(self.session.samples.held_out), len(self.session.samples.random)

    @property
    def guard_unit(self) -> None:
        return None

    def guard_tally(self, oracle: Oracle) -> None:
        return None

    @property
    def serves_logits(self) -> bool:
        samples = self.session.samples
        scores = samples.pool.scores if len(samples.pool) else samples.random.scores
        return scores is not None and are_logits(scores)

    @property
    def pool_logits(self) -> Tensor:
        """Its answers to the attackers' rows, (n, K), where it serves more than labels."""
        scores = self.session.samples.pool.scores
        assert scores is not None
        return finite_logits(self._read(scores))

    def behind(self, defense: Defense) -> "EndpointTarget":
        """The endpoint as it would be with `defense` on top of whatever it serves."""
        return replace(self, defense=defense)

    @contextmanager
    def oracle(self, client: Client) -> Iterator[Oracle]:
        """A client's oracle. Without a folder, it counts every row that it is asked, even a stored one."""
        endpoint, reads_probabilities = self.session.endpoint, Offer.PROBABILITIES in client.needs
        if client.folder is not None:
            ask = partial(self._probabilities, purpose=client.purpose) if reads_probabilities else None
            yield EndpointOracle(endpoint, client.purpose, ask)
            return
        # An attack without a count of its own asks only about rows that all students share.
        purpose = client.purpose if client.purpose in endpoint.budget.counts else TRAINING
        receipts = self.session.receipts

        def answer(x: NDArray[np.float64]) -> Tensor:
            if not reads_probabilities and (self.defense is None or self.defense.keeps_label):
                return receipts.labels(x, purpose)
            if self.defense is None:
                return self._read(receipts.scores(x, purpose))
            return self._pipeline(self.defense, purpose).serve(torch.from_numpy(x)).probabilities

        try:
            yield Oracle(answer)
        finally:
            receipts.save()

    def reference(self, oracle: Oracle | None, precise: bool) -> Reference:
        """The reference, which is as precise as the answers that were bought allow."""
        endpoint, samples = self.session.endpoint, self.session.samples
        scores, on_random = samples.held_out.scores, samples.random.scores
        return Reference(
            held_out=self.held_out,
            labels=samples.held_out.labels,
            random=lambda: [(samples.random.x, samples.random.labels)],
            served_labels=samples.held_out.labels,
            served=None if scores is None else self._served(self.held_out.x, self._read(scores)),
            random_probabilities=None if on_random is None else normalised(self._read(on_random)),
            other_queries={purpose: endpoint.budget.counts[purpose] for purpose in self.overheads},
            refusal=endpoint.refusal,
        )

    def _pipeline(self, defense: Defense, purpose: str) -> Pipeline:
        """The pipeline of a local model, with the endpoint as its predictor."""

        def logits(x: Tensor) -> Tensor:
            return finite_logits(self._read(self.session.receipts.scores(x.numpy(), purpose)))

        # Its answers reach only the audit's own attackers, so the secret need not be one.
        return Pipeline(logits, defense, self.penalty, b"audit")

    def _served(self, x: Tensor, probabilities: Tensor) -> Served:
        """What clients would get for the rows `x`, (n, d), to which the endpoint answered `probabilities`."""
        if self.defense is None:
            return Served.from_probabilities(normalised(probabilities))
        pipeline = self._pipeline(self.defense, TRAINING)
        return pipeline.answer(pipeline.signals_beside(x, finite_logits(probabilities), self.defense.needs))

    def _read(self, scores: Tensor) -> Tensor:
        return scores.softmax(dim=1) if self.serves_logits else scores

    def _probabilities(self, x: NDArray[np.float64], purpose: str) -> Tensor:
        endpoint = self.session.endpoint
        scores = [answered.scores for answered in endpoint.answers(x, purpose, scores=True)]
        served = [part for part in scores if part is not None]
        if len(served) < len(scores):
            raise RunError(f"{endpoint.model.name} has stopped serving scores. Use another --out.")
        return self._read(torch.from_numpy(np.concatenate(served)))
