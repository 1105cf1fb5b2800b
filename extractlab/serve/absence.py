"""Makes Serve's proxy answer 503 while an endpoint starts or stops. By itself it would answer 404.

The proxy imports this module, so it imports no PyTorch.
"""

import os

from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from extractlab.serve.errors import RequestError

_PREFIX_VARIABLE = "EXTRACTLAB_SERVED_PREFIX"
_NO_ROUTE = b"for available routes."  # how the proxy's own answer ends


def proxy_environment(prefix: str) -> dict[str, str]:
    """Return the variables that make a proxy answer for an endpoint at `prefix` while that is absent."""
    return {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middleware", _PREFIX_VARIABLE: prefix}


def middleware() -> list[Middleware]:
    return [Middleware(Absence, prefix=os.environ[_PREFIX_VARIABLE])]


class Absence:
    """Replaces the proxy's 404 for a path under `prefix`. An application's own 404 passes."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, f"{prefix.rstrip('/')}/"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held: list[Message] = []  # the start of a 404, until its body shows whose it is

        async def relay(message: Message) -> None:
            if message.get("status") == 404:
                held.append(message)
            elif held and message.get("body", b"").endswith(_NO_ROUTE):
                error = RequestError(503, "The endpoint is starting or stopping. Try again shortly.")
                await JSONResponse({"error": str(error)}, error.status, error.headers)(scope, receive, send)
            else:
                if held:
                    await send(held.pop())
                await send(message)

        is_ours = scope["type"] == "http" and f"{scope['path']}/".startswith(self._prefix)
        await self._app(scope, receive, relay if is_ours else send)
