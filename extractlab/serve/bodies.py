"""Reads a request's body without ever holding much more than the limit."""

import asyncio
import zlib

from starlette.requests import ClientDisconnect, Request

from extractlab.errors import InputError
from extractlab.serve.errors import RequestError
from extractlab.tensor_coding import whole_number

# An upload that stalls would otherwise keep one of the replica's places for ever.
STALL_SECONDS = 30
# So would one that trickles. A whole body gets this long, or as long as the largest takes at 2 Mbit/s.
UPLOAD_SECONDS, SLOWEST_BYTES_A_SECOND = 60, 2**18
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


async def read_body(request: Request, limit: int) -> bytes:
    """Return the body as it was sent, of up to `limit` bytes.

    A larger stated length is refused at once, and a chunked body when it passes the limit.
    """
    if (whole_number(request.headers.get("content-length", "")) or 0) > limit:
        raise _too_large(limit)
    chunks, size = [], 0
    seconds = max(UPLOAD_SECONDS, limit / SLOWEST_BYTES_A_SECOND)
    try:
        async with asyncio.timeout(seconds) as whole, asyncio.timeout(STALL_SECONDS) as deadline:
            async for chunk in request.stream():
                if (size := size + len(chunk)) > limit:
                    raise _too_large(limit)
                chunks.append(chunk)
                deadline.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
    except TimeoutError:
        if whole.expired():
            raise RequestError(408, f"The body was not whole after {seconds:g} seconds.") from None
        raise RequestError(408, f"No more of the body came for {STALL_SECONDS} seconds.") from None
    except ClientDisconnect:
        raise InputError("The connection closed before the body was whole.") from None
    return b"".join(chunks)


def expand(body: bytes, content_encoding: str | None, limit: int) -> bytes:
    """Undo gzip or deflate. The limit holds for the result too."""
    encoding = (content_encoding or "identity").lower()
    if encoding == "identity":
        return body
    if encoding not in _WINDOW_BITS:
        raise RequestError(415, "Content-Encoding must be gzip or deflate, or absent.")
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        expanded = stream.decompress(body, limit + 1)
    except zlib.error:
        raise InputError(f"The body is not valid {encoding} data.") from None
    if len(expanded) > limit:
        raise _too_large(limit)
    if not stream.eof or stream.unused_data:
        raise InputError(f"The body is not one whole {encoding} stream.")
    return expanded


def _too_large(limit: int) -> RequestError:
    return RequestError(413, f"The body is over the limit of {limit} bytes. Send fewer rows at a time.")
