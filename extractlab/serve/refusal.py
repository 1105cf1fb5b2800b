"""A request that is not answered. Any InputError is one too, with status 400."""


class Refusal(Exception):
    """The message goes to the client, so it says nothing of the model's workings or of any key."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


RETRY_AFTER_SECONDS = 1
REFUSAL_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    # Not on 429: waiting does not refill a budget.
    503: {"Retry-After": str(RETRY_AFTER_SECONDS)},
}
