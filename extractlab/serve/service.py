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
from extractlab.serve.errors import RequestError
from extractlab.serve.keys import KeyBudgets, identify
from extractlab.serve.model import VERSION, ServedModel
from extractlab.serve.protocol import ParsedRequest
from extractlab.serve.settings import Limits
from extractlab.serve.usage import Account

RequestParser = Callable[[ServedModel, bytes, Mapping[str, str]], ParsedRequest]
# Calls a method of the shared `UsageTracker` by name. It raises a RequestError if it cannot be reached.
CallTracker = Callable[..., Awaitable[Any]]

logger = logging.getLogger("ray.serve")  # the one that Serve writes to a replica's log file


@dataclass(frozen=True)
class EncodedAnswer:
    """A whole answer, which is not sent until its rows are paid for."""

    rows: int
    body: bytes
    headers: Mapping[str, str]


class Service:
    """One replica's models, and the steps by which it answers a request."""

    def __init__(
        self,
        models: Sequence[ServedModel],
        call_tracker: CallTracker,
        budgets: KeyBudgets | None,
        limits: Limits,
    ) -> None:
        self.models = {model.name: model for model in models}
        self.call_tracker, self.budgets, self.limits = call_tracker, budgets, limits
        # Not the event loop, which must stay free for health checks, and only one, as a model may keep state.
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")
        self._pending = 0
        self._background: set[asyncio.Task[None]] = set()
        self._refused: set[str] = set()  # keys that have been over budget here

    def model(self, name: str | None, version: str = VERSION) -> ServedModel:
        """Return the model called `name`, or without a name the only one."""
        names = ", ".join(self.models)
        if name is None:
            if len(self.models) > 1:
                raise InputError(f"Several models are served: {names}. Add ?model=NAME to the URL.")
            (name,) = self.models
        if name not in self.models:
            raise RequestError(404, f"No model of that name is served. There is: {names}.")
        if version != VERSION:
            raise RequestError(404, f"{name} has only version {VERSION}.")
        return self.models[name]

    def account(self, request: Request) -> Account | None:
        """Return the account of the request's key, or None if this endpoint has no keys."""
        if self.budgets is None:
            return None
        key = identify(request.headers, self.budgets)
        return Account(key, self.budgets[key])

    async def answer(self, request: Request, model: ServedModel, read: RequestParser) -> EncodedAnswer:
        """Answer a request. The charge comes last, so a failure or a dead replica costs nothing."""
        started = time.perf_counter()
        try:
            account = self.account(request)
            remaining = await self._known_remaining(account)
            body = await read_body(request, self.limits.max_body_bytes)
            reply = await self._on_model_thread(
                partial(self._compute, model, read, body, request.headers, remaining)
            )
            await self._charge(model, reply.rows, time.perf_counter() - started, account)
        except (InputError, RequestError) as error:
            await self._record_in_background(
                "record_status", model.name, error.status if isinstance(error, RequestError) else 400
            )
            raise
        return reply

    async def _known_remaining(self, account: Account | None) -> int | None:
        """Return the rows left to a key that was refused before, lest it keep the model busy."""
        if account is None or account.key not in self._refused:
            return None
        return max(0, account.budget - await self.call_tracker("spent", account.key))

    def _compute(
        self,
        model: ServedModel,
        read: RequestParser,
        body: bytes,
        headers: Mapping[str, str],
        remaining: int | None,
    ) -> EncodedAnswer:
        parsed = read(
            model, expand(body, headers.get("content-encoding"), self.limits.max_body_bytes), headers
        )
        count = len(parsed.rows.x)
        if remaining is not None and count > remaining:
            raise _over_budget(count, remaining)
        return EncodedAnswer(count, *parsed.write(model.answer(parsed.rows, parsed.probabilities)))

    async def _on_model_thread(self, work: Callable[[], EncodedAnswer]) -> EncodedAnswer:
        """Run `work` when its turn comes, or refuse it if too many requests wait."""
        if self._pending >= self.limits.max_pending:
            raise RequestError(503, "The server is overloaded. Try again shortly.")
        self._pending += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (InputError, RequestError):
            raise
        except Exception as error:  # a user's model may raise anything, with its tensors in the message
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("A request failed with %s:\n%s", type(error).__name__, frames)
            raise RequestError(500, "The model failed on this request.") from None
        finally:
            self._pending -= 1

    async def _charge(self, model: ServedModel, rows: int, seconds: float, account: Account | None) -> None:
        if account is None:
            await self._record_in_background("record_answer", model.name, rows, seconds, None)
            return
        charge = await self.call_tracker("record_answer", model.name, rows, seconds, account)
        if not charge.paid:
            self._refused.add(account.key)
            raise _over_budget(rows, max(0, account.budget - charge.spent))

    async def _record_in_background(self, method: str, *arguments: Any) -> None:
        """Send the tracker a call that only affects metrics. The response does not wait for it."""

        async def call() -> None:
            with suppress(RequestError):
                await self.call_tracker(method, *arguments)

        task = asyncio.create_task(call())
        self._background.add(task)  # the loop holds only a weak reference
        task.add_done_callback(self._background.discard)
        await asyncio.sleep(0)


def _over_budget(rows: int, left: int) -> RequestError:
    return RequestError(429, f"This key's query budget has {left} rows left, and the request has {rows}.")
