"""Finds out, with a few rows, how a model wants to be asked and what it gives to whoever names it."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from extractlab.errors import InputError, RunError
from extractlab.targets.endpoint.client import Endpoint
from extractlab.targets.endpoint.http import Reply, check_access
from extractlab.targets.endpoint.protocols.interface import Dialect, MalformedAnswer
from extractlab.targets.endpoint.protocols.json_outputs import joined
from extractlab.targets.endpoint.reading.agreement import agreement
from extractlab.targets.endpoint.reading.reader import GOOD_AGREEMENT, AnswerReader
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


@dataclass(frozen=True)
class _Reading:
    """The answers in one dialect, and the reader that they have settled."""

    dialect: Dialect
    reply: Reply  # the first
    answered: Predictions
    reader: AnswerReader

    @property
    def has_all_scores(self) -> bool:
        return self.answered.scores is not None and not (self.reader.style and self.reader.style.confidence)

    def belongs_to(self, plain: "_Reading") -> bool:
        """Whether its scores are those of the `plain` labels, and not, say, an embedding."""
        if (scores := self.answered.scores) is None or self.reader.roles.label is not None:
            return True  # the reader has compared them
        width, labels, names = scores.shape[1], plain.answered.labels, plain.reader.class_names
        if labels.max() >= width or width < len(names or ()):
            return False
        fits = width == len(names or plain.reader.hints.known) and not are_logits(torch.from_numpy(scores))
        return fits or agreement(labels, scores) >= GOOD_AGREEMENT


def shake_hands(endpoint: Endpoint, rows: NDArray[np.float64], share: float = BUDGET_SHARE) -> Greeting:
    """Set the endpoint's dialect and reader from its answers to the first few `rows`, (n, d)."""
    rows = rows[: max(1, min(ROWS, int(share * endpoint.budget.max_queries)))]
    batches, replies = _find_form(endpoint, rows)
    found = _read(endpoint, batches, replies)
    if not (found.has_all_scores or endpoint.model.is_described):
        found = _with_hidden_outputs(endpoint, batches, found)
    endpoint.dialect = replace(found.dialect, tried_all=True)
    endpoint.reader.style, endpoint.witness = found.reader.style, batches[0][:1]
    endpoint.reader.changed()
    kept = {row.tobytes() for batch in batches for row in batch}
    places = [place for place, row in enumerate(rows) if row.tobytes() in kept]
    return Greeting(places[: len(found.answered.labels)], found.reply, found.answered)


def _with_hidden_outputs(endpoint: Endpoint, batches: Batches, plain: _Reading) -> _Reading:
    """Ask for each further output by name, as a thief would, and return the reading that reveals most."""
    model, best, unread = endpoint.model, plain, list[str]()
    sent = endpoint.outputs(plain.reply, len(batches[0]))
    usual = tuple(dict.fromkeys(name if name in model.outputs else name.partition(".")[0] for name in sent))
    for place, name in enumerate(name for name in model.hidden_outputs if name not in usual):
        endpoint.dialect, found = replace(plain.dialect, hidden_output=name, usual_outputs=usual), None
        with suppress(RunError, BudgetSpent):
            if place < MOST_HIDDEN and (replies := _ask(endpoint, batches))[-1].status == 200:
                found = _read(endpoint, batches, replies)
        if found is None:
            unread += [name] * (name in model.outputs)
        elif found.answered.scores is None:
            unread += found.reader.roles.unread
        elif not found.belongs_to(plain):
            unread.append(name)
        elif found.has_all_scores:
            return found
        elif best.answered.scores is None:
            best = found
    style, roles = best.reader.style, best.reader.roles
    assert style is not None
    style.roles = replace(roles, unread=tuple(dict.fromkeys((*roles.unread, *unread))))
    return best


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


def _read(endpoint: Endpoint, batches: Batches, replies: list[Reply]) -> _Reading:
    """Read the replies as one answer, with a reader that has settled nothing yet."""
    reader = AnswerReader(endpoint.reader.hints)
    try:
        parts = [endpoint.outputs(reply, len(batch)) for reply, batch in zip(replies, batches, strict=True)]
        answered = reader.read(joined(parts, list(map(len, batches))), sum(map(len, batches)))
        return _Reading(endpoint.dialect, replies[0], answered, reader)
    except MalformedAnswer as error:
        raise endpoint.unreadable(error, replies[0]) from None
