"""An endpoint as a target. Only its answers are seen, and each is paid for from one budget."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from extractlab.defenses.interface import Defense
from extractlab.defenses.signals import Served
from extractlab.errors import InputError, RunError
from extractlab.targets.endpoint.client import EndpointOracle
from extractlab.targets.endpoint.session import Session
from extractlab.targets.interface import HeldOut, Reference
from extractlab.targets.offers import Client, Offer, Offers
from extractlab.targets.oracle import Answer, Oracle
from extractlab.targets.probabilities import are_logits, normalised


@dataclass(frozen=True)
class EndpointTarget:
    """An endpoint as a `Target`. It holds the connection and the key, so it stays in this process."""

    session: Session
    held_out: HeldOut  # the held-out rows that were answered
    offers: Offers = field(default_factory=Offers)
    overheads: tuple[str, ...] = ()  # the purposes whose rows are reported among an extraction's stages

    @property
    def defense(self) -> None:
        return None

    @property
    def reference_rows(self) -> tuple[int, int]:
        return len(self.session.samples.held_out), len(self.session.samples.random)

    @property
    def serves_logits(self) -> bool:
        scores = self.session.samples.pool.scores
        return scores is not None and are_logits(scores)

    def behind(self, defense: Defense) -> "EndpointTarget":
        raise InputError("An endpoint is attacked as it is, so no defense can be put in front of it.")

    @contextmanager
    def oracle(self, client: Client) -> Iterator[Oracle]:
        """A client's oracle. Without a folder, it counts every row that it is asked, even a stored one."""
        endpoint = self.session.endpoint
        ask: Answer = partial(endpoint.labels, purpose=client.purpose)
        if reads_probabilities := Offer.PROBABILITIES in client.needs:
            ask = partial(self._probabilities, purpose=client.purpose)
        if client.folder is not None:
            yield EndpointOracle(endpoint, client.purpose, ask)
            return
        pool = self.session.samples.pool
        stored = pool.scores if reads_probabilities else None
        yield Oracle(_StoredFirst(pool.x, pool.labels if stored is None else self._read(stored), ask))

    def reference(self, oracle: Oracle | None, precise: bool) -> Reference:
        """The reference, which is as precise as the answers that were bought allow."""
        endpoint, samples = self.session.endpoint, self.session.samples
        scores = samples.held_out.scores
        return Reference(
            held_out=self.held_out,
            labels=samples.held_out.labels,
            random=lambda: [(samples.random.x, samples.random.labels)],
            served_labels=samples.held_out.labels,
            served=None if scores is None else Served.from_probabilities(normalised(self._read(scores))),
            other_queries={purpose: endpoint.budget.counts[purpose] for purpose in self.overheads},
            refusal=endpoint.refusal,
        )

    def _read(self, scores: Tensor) -> Tensor:
        return scores.softmax(dim=1) if self.serves_logits else scores

    def _probabilities(self, x: NDArray[np.float64], purpose: str) -> Tensor:
        endpoint = self.session.endpoint
        scores = [answered.scores for answered in endpoint.answers(x, purpose, scores=True)]
        served = [part for part in scores if part is not None]
        if len(served) < len(scores):
            raise RunError(f"{endpoint.model.name} has stopped serving scores. Use another --out.")
        return self._read(torch.from_numpy(np.concatenate(served)))


class _StoredFirst:
    """Gives the stored `answers` for `rows`, and asks the endpoint about any other row."""

    def __init__(self, rows: Tensor, answers: Tensor, ask: Answer) -> None:
        self._places = {hash(row.double().numpy().tobytes()): place for place, row in enumerate(rows)}
        self._answers, self._ask = answers, ask

    def __call__(self, x: NDArray[np.float64]) -> Tensor:
        places = torch.tensor([self._places.get(hash(row.tobytes()), -1) for row in x])
        if (new := places < 0).all():
            return torch.as_tensor(self._ask(x))
        answers = self._answers[places]
        if new.any():
            answers[new] = torch.as_tensor(self._ask(x[new.numpy()])).to(answers.dtype)
        return answers
