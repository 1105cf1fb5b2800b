"""Finds out, with a few rows, how a model wants to be asked and what it gives to whoever names it."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from extractlab.errors import InputError, RunError
from extractlab.targets.endpoint.client import Endpoint
from extractlab.targets.endpoint.http import Reply, check_access
from extractlab.targets.endpoint.protocols.interface import MalformedAnswer
from extractlab.targets.endpoint.protocols.json_outputs import joined
from extractlab.targets.endpoint.reading.agreement import agreement
from extractlab.targets.endpoint.reading.reader import FAIR_AGREEMENT, AnswerReader
from extractlab.targets.endpoint.reading.style import Predictions
from extractlab.targets.meter import PROBING
from extractlab.targets.oracle import BudgetSpent
from extractlab.targets.probabilities import are_logits

ROWS = 16  # enough to show several classes, and whether one column holds labels or scores
BUDGET_SHARE = 0.05  # of a small budget, for one such request
MOST_HIDDEN = 6  # outputs that are asked for by name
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
    usual = tuple(
        dict.fromkeys(name.partition(".")[0] for name in endpoint.outputs(replies[0], len(batches[0])))
    )
    wanted = not (_has_all_scores(answered, reader) or endpoint.model.is_described)
    for name in [name for name in endpoint.model.hidden_outputs if wanted and name not in usual][
        :MOST_HIDDEN
    ]:
        plain = endpoint.dialect
        endpoint.dialect = replace(plain, hidden_output=name, usual_outputs=usual)
        with suppress(RunError, BudgetSpent):
            if (richer := _ask(endpoint, batches))[-1].status == 200:
                found, other = _read(endpoint, batches, richer)
                if _has_all_scores(found, other) and _tell_the_same(answered, reader, found, other):
                    replies, answered, reader = richer, found, other
                    break
                if found.scores is not None and answered.scores is None and other.roles.label:
                    replies, answered, reader = richer, found, other
                    continue
                if unread := (
                    *other.roles.unread,
                    *[name] * (found.scores is not None and not other.roles.label),
                ):
                    assert reader.style is not None
                    reader.style.roles = replace(
                        reader.roles, unread=tuple(dict.fromkeys((*reader.roles.unread, *unread)))
                    )
        endpoint.dialect = plain
    endpoint.dialect = replace(endpoint.dialect, tried_all=True)
    endpoint.reader.style, endpoint.witness = reader.style, batches[0][:1]
    endpoint.reader.changed()
    kept = {row.tobytes() for batch in batches for row in batch}
    places = [place for place, row in enumerate(rows) if row.tobytes() in kept]
    return Greeting(places[: len(answered.labels)], replies[0], answered)


def _has_all_scores(answered: Predictions, reader: AnswerReader) -> bool:
    return answered.scores is not None and not (reader.style and reader.style.confidence)


def _tell_the_same(plain: Predictions, reader: AnswerReader, rich: Predictions, other: AnswerReader) -> bool:
    """Whether scores that came in place of the labels belong to them, and are not, say, an embedding."""
    assert rich.scores is not None
    if other.roles.label is not None:
        return True  # the reader has compared them
    width, names = rich.scores.shape[1], reader.class_names
    if plain.labels.max() >= width or (names and width < len(names)):
        return False
    is_probable = width == len(names or reader.hints.known) and not are_logits(torch.from_numpy(rich.scores))
    return is_probable or agreement(plain.labels, rich.scores) > FAIR_AGREEMENT


def _find_form(endpoint: Endpoint, rows: NDArray[np.float64]) -> tuple[Batches, list[Reply]]:
    """Try each form on all the rows, then on single ones, since the model may refuse a row or any batch."""
    connection, model, said = endpoint.connection, endpoint.model, {}
    dialects = model.dialects(rows)
    whole = [rows[start : start + endpoint.batch] for start in range(0, len(rows), endpoint.batch)]
    for batches in (whole, [rows[:1]], [rows[-1:]])[: 1 if len(rows) == 1 else 3]:
        for dialect in dialects:
            endpoint.dialect = dialect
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
            said[dialect] = f"{f'As {dialect}: ' if len(dialects) > 1 else ''}{connection.explain(reply)}."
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
        return reader.read(joined(parts, list(map(len, batches))), sum(map(len, batches))), reader
    except MalformedAnswer as error:
        raise endpoint.unreadable(error, replies[0]) from None
