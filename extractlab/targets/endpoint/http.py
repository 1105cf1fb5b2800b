"""HTTP to one server: paced, retried a bounded number of times, and wary of what comes back."""

import json
import math
import re
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from extractlab.errors import RunError
from extractlab.targets.endpoint.address import Address
from extractlab.targets.endpoint.budget import Bill

# Seconds before each retry. Together they outlast a killed replica's restart on a busy machine.
BACKOFF = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 8.0, 8.0)
LONGEST_WAIT = 120.0  # a server that asks for more is not asked again in this run
TIMEOUT = httpx.Timeout(120.0, connect=10.0)
LONGEST_ANSWER = 600.0  # seconds, against a server that sends a byte now and then
LARGEST_ANSWER = 2**28  # bytes
MOST_REDIRECTS = 5
MESSAGE_LENGTH, SHORT_KEY = 300, 8  # characters
# Idle connections are dropped sooner than servers drop them, or a request could be lost in between.
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=2.0)
_UNSENT = (httpx.ConnectError, httpx.ConnectTimeout)


@dataclass(frozen=True)
class Reply:
    status: int
    headers: httpx.Headers
    body: bytes

    @property
    def retry_after(self) -> float | None:
        """In seconds. 0 if the header is there and cannot be read."""
        if (text := self.headers.get("Retry-After")) is None:
            return None
        try:
            seconds = float(text)
        except ValueError:
            try:
                seconds = parsedate_to_datetime(text).timestamp() - time.time()
            except (ValueError, OverflowError):
                return 0.0
        return 0.0 if math.isnan(seconds) else max(0.0, seconds)

    @property
    def is_temporary(self) -> bool:
        return (
            self.status >= 500 or self.status == 408 or (self.status == 429 and self.retry_after is not None)
        )


def json_object(text: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


class Connection:
    """Any number of threads may share it. `rate_limit`, in rows a second, holds over all of them."""

    def __init__(self, address: Address, key: str | None, rate_limit: float | None = None) -> None:
        self.address, self.rate_limit, self._key = address, rate_limit, key
        self._client = httpx.Client(
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=TIMEOUT,
            limits=_LIMITS,
            # Given a transport, httpx takes no proxy from the environment.
            transport=httpx.HTTPTransport(limits=_LIMITS) if address.is_loopback else None,
        )
        self._moved: dict[str, httpx.URL] = {}
        self._lock, self._interrupted = threading.Lock(), threading.Event()
        self._last_turn = self._held_until = time.monotonic()

    def interrupt(self) -> None:
        """Wake every thread that waits, and let none send again."""
        self._interrupted.set()

    def close(self) -> None:
        self._client.close()

    def clean(self, text: str) -> str:
        """A server's words, fit to be shown: one short line without the key or control characters."""
        for key in (self._key, json.dumps(self._key)[1:-1]) if self._key else ():
            # A short key would also be found inside ordinary words.
            pattern = re.escape(key) if len(key) >= SHORT_KEY else rf"(?<!\w){re.escape(key)}(?!\w)"
            text = re.sub(pattern, "[key]", text)
        return "".join(char if char.isprintable() else " " for char in text[:MESSAGE_LENGTH]).strip()

    def explain(self, reply: Reply) -> str:
        said = (json_object(reply.body) or {}).get("error")
        text = self.clean(said if isinstance(said, str) else reply.body.decode(errors="replace"))
        return f"HTTP {reply.status}: {text.rstrip('.')}" if text else f"HTTP {reply.status}"

    def get(self, url: str) -> Reply:
        return self._exchange(url, None, {}, None)

    def post(self, url: str, body: bytes, headers: Mapping[str, str], bill: Bill) -> Reply:
        return self._exchange(url, body, headers, bill)

    def _exchange(self, url: str, body: bytes | None, headers: Mapping[str, str], bill: Bill | None) -> Reply:
        """The first reply that is final, else the last one. RunError if the last attempt brought none."""
        for pause in (*BACKOFF, None):
            self._wait_turn(bill.rows if bill else 0)
            if bill:
                bill.charge()
            try:
                reply = self._follow(url, body, headers)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                unsent = isinstance(error, _UNSENT)
                if bill:
                    (bill.refund if unsent else bill.write_off)()
                # Metadata comes first, and nobody should wait half a minute to learn of a mistyped port.
                if pause is None or (unsent and not bill):
                    cause = self.clean(str(error)) or type(error).__name__
                    raise RunError(
                        f"No answer came from {self.address.server}: {cause.rstrip('.')}. Check --url, and "
                        "that the server runs. The same command resumes."
                    ) from None  # the cause may quote a server that quotes the key
                self._hold(pause)
                continue
            if bill and reply.status != 200:
                (bill.write_off if reply.is_temporary else bill.refund)()
            if not reply.is_temporary or pause is None or (reply.retry_after or 0) > LONGEST_WAIT:
                break
            self._hold(max(pause, reply.retry_after or 0))
        return reply

    def _follow(self, url: str, body: bytes | None, headers: Mapping[str, str]) -> Reply:
        """A redirect to another scheme, host or port comes back as it is."""
        target = self._moved.get(url) or httpx.URL(url)
        for _ in range(MOST_REDIRECTS + 1):
            reply = self._send(target, body, headers)
            if reply.status not in (301, 302, 307, 308) or "Location" not in reply.headers:
                self._moved[url] = target  # so that later rows travel once
                break
            moved = target.join(reply.headers["Location"])
            if (moved.scheme, moved.netloc, moved.userinfo) != (target.scheme, target.netloc, b""):
                break
            target = moved
        return reply

    def _send(self, url: httpx.URL, body: bytes | None, headers: Mapping[str, str]) -> Reply:
        method, deadline = "GET" if body is None else "POST", time.monotonic() + LONGEST_ANSWER
        with self._client.stream(method, url, content=body, headers=headers) as response:
            received = bytearray()
            for chunk in response.iter_raw():  # raw: a compressed answer could unfold to any size
                received += chunk
                if len(received) > LARGEST_ANSWER or time.monotonic() > deadline:
                    raise RunError(f"An answer from {self.address.server} did not end. Check --url.")
            return Reply(response.status_code, response.headers, bytes(received))

    def _hold(self, seconds: float) -> None:
        with self._lock:
            self._held_until = max(self._held_until, time.monotonic() + seconds)

    def _wait_turn(self, rows: int) -> None:
        """Rows wait their share of time before they go, and idle time is not saved up for a burst."""
        share = rows / self.rate_limit if self.rate_limit else 0.0
        while not self._interrupted.is_set():
            with self._lock:
                now = time.monotonic()
                if (wait := max(self._last_turn + share, self._held_until) - now) <= 0:
                    self._last_turn = now
                    return
            self._interrupted.wait(min(wait, LONGEST_WAIT))
        raise RunError("The run was interrupted.")
