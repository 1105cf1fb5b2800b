"""A request's way through one replica: key, body, queue, model, guard and charge."""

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

from extractlab.defenses.guard.buckets import GuardReading
from extractlab.errors import InputError
from extractlab.serve.bodies import expand, read_body
from extractlab.serve.errors import RequestError
from extractlab.serve.keys import KeyTable, Period, sent_key
from extractlab.serve.ledger import Account
from extractlab.serve.model import VERSION, ServedModel
from extractlab.serve.protocol import ParsedRequest
from extractlab.serve.settings import Limits
from extractlab.serve.slots import Slots

RequestParser = Callable[[ServedModel, bytes, Mapping[str, str]], ParsedRequest]
# Calls a method of the shared `UsageTracker` by name. It raises a RequestError if it cannot be reached.
CallTracker = Callable[..., Awaitable[Any]]

# A key in good standing is looked up only this often before its body is read. Its charge is always checked.
TRUST_SECONDS = 1.0
# One key may fill a replica's queue. These places beyond it are left for the other keys.
OTHER_KEYS_PENDING = 8

logger = logging.getLogger("ray.serve")  # the one that Serve writes to a replica's log file


@dataclass(frozen=True)
class EncodedAnswer:
    """A whole answer, which is not sent until its rows are paid for."""

    rows: int
    body: bytes
    headers: Mapping[str, str]
    reading: GuardReading | None = None


class Service:
    """One replica's models, and the steps by which it answers a request."""

    def __init__(
        self,
        models: Sequence[ServedModel],
        call_tracker: CallTracker,
        keys: KeyTable | None,
        limits: Limits,
        guarded: bool = False,
    ) -> None:
        self.models = {model.name: model for model in models}
        self.call_tracker, self.keys, self.limits, self._guarded = call_tracker, keys, limits, guarded
        # Not the event loop, which must stay free for health checks, and only one, as a model may keep state.
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")
        self._uploads = Slots(limits.max_uploads, limits.max_key_uploads if keys else limits.max_uploads)
        self._queue = Slots(limits.max_pending + OTHER_KEYS_PENDING, limits.max_pending)
        self._background: set[asyncio.Task[None]] = set()
        self._refused: set[str] = set()  # keys that have been over budget here
        self._trusted: dict[str, tuple[float, Account]] = {}  # until when each key needs no look-up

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

    async def account(self, request: Request) -> Account | None:
        """Return the account of the request's key as it is now, or None if this endpoint has no keys."""
        if self.keys is None:
            return None
        hashed = sent_key(request.headers)
        if (account := await self.call_tracker("account", hashed, self.keys.get(hashed))) is None:
            raise _unknown_key()
        return account

    async def metrics(self, request: Request) -> bytes:
        """Return the metrics. Only an operator's key gets those that name keys."""
        account = None
        with suppress(RequestError):
            account = await self.account(request)
        return await self.call_tracker("metrics", self.keys if account and account.key.operator else None)

    async def answer(self, request: Request, model: ServedModel, read: RequestParser) -> EncodedAnswer:
        """Answer a request. The charge comes last, so a failure or a dead replica costs nothing."""
        started = time.perf_counter()
        try:
            account = await self._admit(request)
            key = account.key.hash if account else None
            self._queue.check(key)  # before the body, which would be read in vain
            with self._uploads.held(key):
                body = await read_body(request, self.limits.max_body_bytes)
            refused_before = account if key in self._refused else None
            with self._queue.held(key):
                reply = await self._on_model_thread(
                    partial(self._compute, model, read, body, request.headers, refused_before)
                )
            await self._charge(model, reply, time.perf_counter() - started, account)
        except (InputError, RequestError) as error:
            await self._record_in_background(
                "record_status", model.name, error.status if isinstance(error, RequestError) else 400
            )
            raise
        return reply

    async def _admit(self, request: Request) -> Account | None:
        """Return the key's account, or refuse a key that can get no row, before any of its body is read."""
        if self.keys is None:
            return None
        hashed = sent_key(request.headers)
        until, account = self._trusted.get(hashed, (0.0, None))
        if account is not None and time.monotonic() < until and hashed not in self._refused:
            return account
        account = await self.account(request)
        if account is None or account.suspended or not account.remaining:
            raise _refusal(account)
        self._trusted[hashed] = time.monotonic() + TRUST_SECONDS, account
        return account

    def _compute(
        self,
        model: ServedModel,
        read: RequestParser,
        body: bytes,
        headers: Mapping[str, str],
        refused_before: Account | None,
    ) -> EncodedAnswer:
        """Parse and answer. A key that was over budget is checked first, lest it keep the model busy."""
        parsed = read(
            model, expand(body, headers.get("content-encoding"), self.limits.max_body_bytes), headers
        )
        count = len(parsed.rows.x)
        if refused_before is not None and count > refused_before.remaining:
            raise _refusal(refused_before, count)
        outputs, reading = model.answer_and_read(parsed.rows, parsed.probabilities, self._guarded)
        return EncodedAnswer(count, *parsed.write(outputs), reading)

    async def _on_model_thread(self, work: Callable[[], EncodedAnswer]) -> EncodedAnswer:
        """Run `work` when its turn comes."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (InputError, RequestError):
            raise
        except Exception as error:  # a user's model may raise anything, with its tensors in the message
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("A request failed with %s:\n%s", type(error).__name__, frames)
            raise RequestError(500, "The model failed on this request.") from None

    async def _charge(
        self, model: ServedModel, reply: EncodedAnswer, seconds: float, account: Account | None
    ) -> None:
        if account is None:
            await self._record_in_background("record_answer", model.name, reply.rows, seconds)
            return
        key = account.key
        charge = await self.call_tracker("charge", model.name, reply.rows, seconds, key, reply.reading)
        if not (charge.paid and charge.account.remaining):
            self._trusted.pop(key.hash, None)
        if not charge.paid:
            self._refused.add(key.hash)
            raise _refusal(charge.account, reply.rows)

    async def _record_in_background(self, method: str, *arguments: Any) -> None:
        """Send the tracker a call that only affects metrics. The response does not wait for it."""

        async def call() -> None:
            with suppress(RequestError):
                await self.call_tracker(method, *arguments)

        task = asyncio.create_task(call())
        self._background.add(task)  # the loop holds only a weak reference
        task.add_done_callback(self._background.discard)
        await asyncio.sleep(0)


def _unknown_key() -> RequestError:
    return RequestError(401, "The API key is not known here.")


def _refusal(account: Account | None, rows: int | None = None) -> RequestError:
    """Return the error for a key that cannot have `rows` answered. None: the body has not been read."""
    if account is None:
        return _unknown_key()
    if account.suspended:  # the same words whatever tripped, and for the request that tripped it
        return RequestError(403, "This key is suspended. Ask the endpoint's operator to resume it.")
    asked = "" if rows is None else f", and the request has {rows}"
    period = account.key.period
    renewal = "" if period == Period.LIFE else f" It starts afresh each {period}, in UTC."
    return RequestError(429, f"This key's query budget has {account.remaining} rows left{asked}.{renewal}")
