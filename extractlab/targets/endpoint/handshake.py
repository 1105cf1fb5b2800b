"""Finds out, with a few rows, how a model wants to be asked and what it gives to whoever names it."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from extractlab.errors import InputError, RunError
from extractlab.targets.endpoint.client import Dialect, Endpoint
from extractlab.targets.endpoint.http import Reply, check_access
from extractlab.targets.endpoint.protocols.interface import MalformedAnswer
from extractlab.targets.endpoint.reading import AnswerReader, Predictions
from extractlab.targets.meter import PROBING
from extractlab.targets.oracle import BudgetSpent

ROWS = 16  # enough to show several classes, and whether one column holds labels or scores
BUDGET_SHARE = 0.05  # of a small budget, for one such request
_UNFIT = (400, 404, 405, 413, 415, 422, 500)  # statuses with which servers refuse the form of a request

Batches = list[NDArray[np.float64]]


@dataclass(frozen=True)
class Greeting:
    """The exchange that settled the dialect."""

    places: list[int]  # of the rows that were answered
    reply: Reply  # the first
    answered: Predictions


def shake_hands(endpoint: Endpoint, rows: NDArray[np.float64], share: float = BUDGET_SHARE) -> Greeting:
    """Set the endpoint's dialect and reader from its answers to the first few `rows`, (n, d)."""
    rows = rows[: max(1, min(ROWS, int(share * endpoint.budget.max_queries)))]
    batches, replies = _find_form(endpoint, rows)
    answered, reader = _read(endpoint, batches, replies)
    wanted = answered.scores is None and not endpoint.model.is_described
    for name in endpoint.model.protocol.hidden_outputs if wanted else ():
        plain, usual = endpoint.dialect, tuple(endpoint.outputs(replies[0], len(batches[0])))
        endpoint.dialect = replace(plain, hidden_output=name, usual_outputs=usual)
        with suppress(RunError, BudgetSpent):
            if (richer := _ask(endpoint, batches))[-1].status == 200:
                found, other = _read(endpoint, batches, richer)
                if found.scores is not None:
                    replies, answered, reader = richer, found, other
                    break
        endpoint.dialect = plain
    endpoint.dialect = replace(endpoint.dialect, tried_all=True)
    endpoint.reader.style, endpoint.reader.names, endpoint.witness = (
        reader.style,
        reader.names,
        batches[0][:1],
    )
    endpoint.reader.changed()
    kept = {row.tobytes() for batch in batches for row in batch}
    places = [place for place, row in enumerate(rows) if row.tobytes() in kept]
    return Greeting(places[: len(answered.labels)], replies[0], answered)


def _find_form(endpoint: Endpoint, rows: NDArray[np.float64]) -> tuple[Batches, list[Reply]]:
    """Try each form on all the rows, then on single ones, since the model may refuse a row or any batch."""
    connection, model, said = endpoint.connection, endpoint.model, {}
    whole = [rows[start : start + endpoint.batch] for start in range(0, len(rows), endpoint.batch)]
    for batches in (whole, [rows[:1]], [rows[-1:]])[: 1 if len(rows) == 1 else 3]:
        for form in model.forms:
            endpoint.dialect = Dialect(form)
            reply = (replies := _ask(endpoint, batches))[-1]
            if reply.status == 200 and batches is whole:
                return whole, replies
            if reply.status == 200:
                pairs = [(row[None], _ask(endpoint, [row[None]])[0]) for row in rows]
                pairs = [pair for pair in pairs if pair[1].status == 200] or [(batches[0], reply)]
                return [row for row, _ in pairs], [reply for _, reply in pairs]
            check_access(connection, reply)
            if reply.status not in _UNFIT:
                raise RunError(f"{model.name} did not answer ({connection.explain(reply)}). Try again later.")
            said[form] = f"{f'As {form}: ' if len(model.forms) > 1 else ''}{connection.explain(reply)}."
    raise InputError(
        f"{model.name} answered no request ({model.protocol.title}). {' '.join(said.values())} "
        "Check that the data has the model's columns and no others, and that --protocol or --request fits."
    )


def _ask(endpoint: Endpoint, batches: Batches) -> list[Reply]:
    """The replies about the batches, up to the first refusal."""
    replies: list[Reply] = []
    for batch in batches:
        replies.append(endpoint.send(batch, PROBING, scores=True, probing=True))
        if replies[-1].status != 200:
            break
    return replies


def _read(endpoint: Endpoint, batches: Batches, replies: list[Reply]) -> tuple[Predictions, AnswerReader]:
    """Read the replies as one answer, with a reader that has settled nothing yet."""
    reader = AnswerReader(endpoint.reader.hints)
    try:
        parts = [endpoint.outputs(reply, len(batch)) for reply, batch in zip(replies, batches, strict=True)]
        shared = [
            name
            for name in parts[0]
            if len({part[name].shape[1:] if name in part else () for part in parts}) == 1
        ]
        joined = {name: np.concatenate([part[name] for part in parts]) for name in shared}
        return reader.read(joined, sum(map(len, batches))), reader
    except MalformedAnswer as error:
        raise endpoint.unreadable(error, replies[0]) from None
