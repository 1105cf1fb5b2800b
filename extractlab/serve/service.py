"""A request's way through one replica: key, body, queue, model, charge."""

import asyncio
import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import Request

from extractlab.errors import InputError
from extractlab.serve.bodies import expand, read_body
from extractlab.serve.books import Account
from extractlab.serve.keys import Budgets, identify
from extractlab.serve.model import VERSION, ServedModel
from extractlab.serve.protocol import Query
from extractlab.serve.refusal import Refusal
from extractlab.serve.settings import Limits

Reader = Callable[[ServedModel, bytes, Mapping[str, str]], Query]
# Calls a method of the shared `Books` by name. It raises a Refusal if they cannot be reached.
CallBooks = Callable[..., Awaitable[Any]]

logger = logging.getLogger("ray.serve")  # the one that Serve writes to a replica's log file


@dataclass(frozen=True)
class Reply:
    """A whole answer, which is not sent until its rows are paid for."""

    rows: int
    body: bytes
    headers: Mapping[str, str]


class Service:
    def __init__(
        self, models: Sequence[ServedModel], books: CallBooks, budgets: Budgets | None, limits: Limits
    ) -> None:
        self.models = {model.name: model for model in models}
        self.books, self.budgets, self.limits = books, budgets, limits
        # Not the event loop, which must stay free for health checks, and only one, as a model may keep state.
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")
        self._pending = 0
        self._telling: set[asyncio.Task[None]] = set()
        self._refused: set[str] = set()  # keys that have been over budget here

    def model(self, name: str | None, version: str = VERSION) -> ServedModel:
        """Without a name, the only one."""
        names = ", ".join(self.models)
        if name is None:
            if len(self.models) > 1:
                raise InputError(f"Several models are served: {names}. Add ?model=NAME to the URL.")
            (name,) = self.models
        if name not in self.models:
            raise Refusal(404, f"No model of that name is served. There is: {names}.")
        if version != VERSION:
            raise Refusal(404, f"{name} has only version {VERSION}.")
        return self.models[name]

    def account(self, request: Request) -> Account | None:
        """None if this endpoint has no keys."""
        if self.budgets is None:
            return None
        key = identify(request.headers, self.budgets)
        return Account(key, self.budgets[key])

    async def answer(self, request: Request, model: ServedModel, read: Reader) -> Reply:
        """The charge comes last, so that a request that fails, or whose replica dies, costs nothing."""
        started = time.perf_counter()
        try:
            account = self.account(request)
            allowed = await self._allowed(account)
            body = await read_body(request, self.limits.max_body_bytes)
            reply = await self._in_turn(partial(self._work, model, read, body, request.headers, allowed))
            await self._settle(model, reply.rows, time.perf_counter() - started, account)
        except (InputError, Refusal) as error:
            await self._tell("count", model.name, error.status if isinstance(error, Refusal) else 400)
            raise
        return reply

    async def _allowed(self, account: Account | None) -> int | None:
        """The rows left to a key that has been refused, so that it cannot keep the model busy for nothing."""
        if account is None or account.key not in self._refused:
            return None
        return max(0, account.budget - await self.books("spent", account.key))

    def _work(
        self, model: ServedModel, read: Reader, body: bytes, headers: Mapping[str, str], allowed: int | None
    ) -> Reply:
        query = read(
            model, expand(body, headers.get("content-encoding"), self.limits.max_body_bytes), headers
        )
        if allowed is not None and len(query.x) > allowed:
            raise _over_budget(len(query.x), allowed)
        return Reply(len(query.x), *query.write(model.answer(query.x, query.probabilities)))

    async def _in_turn(self, work: Callable[[], Reply]) -> Reply:
        if self._pending >= self.limits.max_pending:
            raise Refusal(503, "The server is overloaded. Try again shortly.")
        self._pending += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (InputError, Refusal):
            raise
        except Exception as error:  # a user's model may raise anything, with its tensors in the message
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("A request failed with %s:\n%s", type(error).__name__, frames)
            raise Refusal(500, "The model failed on this request.") from None
        finally:
            self._pending -= 1

    async def _settle(self, model: ServedModel, rows: int, seconds: float, account: Account | None) -> None:
        if account is None:
            await self._tell("settle", model.name, rows, seconds, None)
            return
        charge = await self.books("settle", model.name, rows, seconds, account)
        if not charge.paid:
            self._refused.add(account.key)
            raise _over_budget(rows, max(0, account.budget - charge.spent))

    async def _tell(self, method: str, *arguments: Any) -> None:
        """Only metrics are at stake, so the call leaves before the response, which does not wait for it."""

        async def call() -> None:
            with suppress(Refusal):
                await self.books(method, *arguments)

        task = asyncio.create_task(call())
        self._telling.add(task)  # the loop holds only a weak reference
        task.add_done_callback(self._telling.discard)
        await asyncio.sleep(0)


def _over_budget(rows: int, left: int) -> Refusal:
    return Refusal(429, f"This key's query budget has {left} rows left, and the request has {rows}.")
