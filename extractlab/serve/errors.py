"""The error for a request that the endpoint does not answer. Any InputError is one too, with status 400."""


class RequestError(Exception):
    """An HTTP status and a message for the client, which says nothing of the model or of any key."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


RETRY_AFTER_SECONDS = 1
ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    # Not on 429: a budget renews in hours or never, and clients would keep retrying.
    503: {"Retry-After": str(RETRY_AFTER_SECONDS)},
}
