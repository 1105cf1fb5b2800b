"""The errors for a request that the endpoint does not answer. Any InputError is one too, with status 400."""

RETRY_AFTER_SECONDS = 1


class RequestError(Exception):
    """An HTTP status and a message for the client, which says nothing of the model or of any key."""

    def __init__(self, status: int, message: str, retry_after: int = RETRY_AFTER_SECONDS) -> None:
        super().__init__(message)
        self.status = status
        # Retry-After is not on 429: a budget renews in hours or never, and clients would keep retrying.
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": str(retry_after)}}
        self.headers = headers.get(status)


class OverBudget(RequestError):
    """A request has more rows than its key was last known to have left."""

    def __init__(self, rows: int) -> None:
        super().__init__(429, f"This key's query budget cannot cover {rows} rows.")
        self.rows = rows
