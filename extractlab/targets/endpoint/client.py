"""The oracle that calls an endpoint. Every row that it sends is charged to one budget first."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from extractlab.errors import InputError, RunError
from extractlab.targets.endpoint.budget import Budget, RequestCost
from extractlab.targets.endpoint.http import Connection, Reply
from extractlab.targets.endpoint.metadata import RemoteModel, check_access
from extractlab.targets.endpoint.open_inference import MalformedAnswer, Predictions, decode, encode
from extractlab.targets.oracle import Answer, BudgetSpent, Oracle

# A request costs about as much as 2,000 rows of a small model. Beyond 4 MiB, servers start to refuse them.
BATCH_ROWS, BATCH_VALUES = 4096, 2**19
BATCHES_PER_SECOND = 4  # under a rate limit, so that no one second carries much more than its share
_BAD_INPUT = (400, 422)


class InputsRejected(InputError):
    """The endpoint will not take these inputs."""


class Endpoint:
    """One model behind a connection. Any number of threads may share it."""

    def __init__(self, connection: Connection, model: RemoteModel, budget: Budget) -> None:
        self.connection, self.model, self.budget = connection, model, budget
        self.refusal: str | None = None  # why the server gives no more answers, once it has said so
        limits = [BATCH_ROWS, BATCH_VALUES // model.input_dim, model.most_rows or BATCH_ROWS]
        if connection.rate_limit:
            limits.append(int(min(BATCH_ROWS, connection.rate_limit / BATCHES_PER_SECOND)))
        self._batch = self._first_batch = max(1, min(limits))
        self._largest_answered, self._classes = 0, model.classes

    def answers(
        self, x: NDArray[np.float64], purpose: str, *, scores: bool = False, leftovers: bool = False
    ) -> Iterator[Predictions]:
        """Yield the answers to `x`, (n, d), request by request, until one raises BudgetSpent.

        With `leftovers`, ever smaller requests use up a key's budget that cannot cover a larger one.
        """
        start = 0
        while start < len(x):
            batch = self._batch
            if self.refusal and not (leftovers and batch):
                raise BudgetSpent(self.refusal)
            if answered := self._request(x[start : start + batch], purpose, scores):
                start += len(answered.labels)
                yield answered

    def labels(self, x: NDArray[np.float64], purpose: str) -> NDArray[np.int64]:
        """Return the served label of each row: (n, d) -> (n,), for n from 1."""
        return np.concatenate([answered.labels for answered in self.answers(x, purpose)])

    def _request(self, rows: NDArray[np.float64], purpose: str, scores: bool) -> Predictions | None:
        """Ask about `rows` in one request. Return None if only fewer rows may still be answered."""
        model = self.model
        # A server that is asked for the label alone need not run its defense.
        body, headers = encode(rows, model.input, None if scores else model.label_output, model.binary)
        reply = self.connection.post(
            f"{model.url}/infer", body, headers, RequestCost(self.budget, purpose, len(rows))
        )
        if reply.status != 200:
            self._shrink_batch(reply, len(rows))
            return None
        try:
            answered = decode(reply, len(rows))
            width = None if answered.scores is None else answered.scores.shape[1]
            self._classes = classes = self._classes or width
            if classes and (answered.labels.max() >= classes or width not in (None, classes)):
                raise MalformedAnswer(f"does not fit the {classes:,} classes that it had before")
        except MalformedAnswer as error:
            raise RunError(f"{model.name} cannot be tested: its answer {error}. Check --url.") from None
        self._largest_answered = max(self._largest_answered, len(rows))
        return answered

    def _shrink_batch(self, reply: Reply, rows: int) -> None:
        """Lower the size of a request after `reply` refused `rows`, or raise if that cannot help."""
        said, name = self.connection.explain(reply), self.model.name
        # Some servers say 400 for a batch over their limit.
        too_large = reply.status == 413 or (reply.status in _BAD_INPUT and rows > self._largest_answered)
        if reply.status == 429 and reply.is_temporary:
            self.refusal, self._batch = f"the endpoint's rate limit did not lift in time ({said})", 0
        elif reply.status == 429:
            self.refusal = self.refusal or f"the endpoint's query budget ran out ({said})"
        elif reply.status in _BAD_INPUT and not (too_large and rows > 1):
            self._batch = self._first_batch  # the size was not the cause
            raise InputsRejected(
                f"{name} refused the inputs ({said}). If it takes only a range of values, extract with "
                "--bounds."
            )
        elif not (too_large and rows > 1):
            check_access(self.connection, reply)
            raise RunError(f"{name} did not answer ({said}). Once it does, the same command resumes.")
        self._batch = min(self._batch, rows // 2)


class EndpointOracle(Oracle):
    """An oracle for all that is left of the endpoint's budget. Its count is the budget's for `purpose`.

    It gives labels, unless `answer` asks the endpoint for something else under the same purpose.
    """

    def __init__(self, endpoint: Endpoint, purpose: str, answer: Answer | None = None) -> None:
        self._endpoint, self._purpose = endpoint, purpose
        answer = answer or partial(endpoint.labels, purpose=purpose)
        super().__init__(answer, self.queries + endpoint.budget.remaining)

    @property
    def queries(self) -> int:
        return self._endpoint.budget.counts[self._purpose]

    @property
    def cut_off(self) -> bool:
        return self._endpoint.refusal is not None

    @property
    def remaining(self) -> int:
        return 0 if self.cut_off else min(super().remaining or 0, self._endpoint.budget.remaining)
