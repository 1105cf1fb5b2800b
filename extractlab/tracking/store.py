"""Reaches MLflow's store quietly, and gives up on one that does not answer."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from extractlab.errors import RunError
from extractlab.runtime import temporary_environment

DEFAULT_URI = "sqlite:///mlflow.db"
WEIGHTS_VARIABLE = "EXTRACTLAB_LOG_WEIGHTS"
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
# By default MLflow tries a server that is down for four minutes, without a word.
_PATIENCE = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}
_SQLITE = "sqlite:///"
_CAUSE_LENGTH = 300


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_URI


def logs_weights() -> bool:
    """Whether the user has asked for bundles and copies in MLflow, which others can often read."""
    return os.environ.get(WEIGHTS_VARIABLE, "").strip().lower() in ("1", "true", "yes")


def database_file(uri: str) -> Path | None:
    """The file of a SQLite store. Look for it first: MLflow makes an empty store where there is none."""
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]) if uri.startswith(_SQLITE) else None


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


@contextmanager
def quiet_mlflow() -> Iterator[None]:
    """Switch off MLflow's telemetry and chatter for a block.

    MLflow must be imported inside this block, since it reads its telemetry switch on import.
    """
    patience = {name: os.environ.get(name, value) for name, value in _PATIENCE.items()}
    with temporary_environment(QUIET | patience):
        import mlflow  # noqa: F401

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        yield


def store_error(error: Exception, consequence: str) -> RunError:
    """An error that names the innermost cause, which is the plainest, and no password from the URI."""
    cause: BaseException = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    text = f"MLflow at {tracking_uri()} failed: {' '.join(str(cause).split()).rstrip('.')}"
    return RunError(f"{without_credentials(text)[:_CAUSE_LENGTH]}. {consequence}")
