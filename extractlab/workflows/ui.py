"""`extractlab ui`: finds the store that commands write to, and a page that shows it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from extractlab.errors import InputError
from extractlab.runtime.address import shared_address
from extractlab.runtime.dashboard import PORT_VARIABLE, check_free, dashboards
from extractlab.tracking.runs import EXPERIMENT
from extractlab.tracking.server import Server, mlflow_server
from extractlab.tracking.store import database_file, store_error, tracking_uri, without_credentials


@dataclass(frozen=True)
class WebPage:
    """The page that shows the MLflow store."""

    url: str
    store: str  # with no password
    server: Server | None  # None if the store is a server already


def dashboard_line() -> str:
    if found := dashboards():
        return ", ".join(found)
    if shared_address():
        return "none on this machine. `ray dashboard CLUSTER.yaml` brings a head's to http://127.0.0.1:8265"
    return f"none is running. {PORT_VARIABLE}=8265 before a command gives its Ray one."


@contextmanager
def mlflow_page(port: int) -> Iterator[WebPage]:
    uri = tracking_uri()
    shown = without_credentials(uri)
    if uri.startswith(("http://", "https://")):
        try:
            page = _experiment_page(uri.rstrip("/"))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise store_error(error, "Start the server, or correct or unset MLFLOW_TRACKING_URI.") from error
        yield WebPage(shown.rstrip("/") + page, shown, None)
        return
    if file := database_file(uri):
        shown = str(_database(file.absolute()))
    check_free(port, "Give another --port, or 0 for a free one.")
    with mlflow_server(uri, port) as server:
        yield WebPage(server.url + _experiment_page(server.url), shown, server)


def _database(path: Path) -> Path:
    """Refuse a file that is not MLflow's database.

    MLflow would make an empty store where there is none, and put its tables into any other database.
    """
    fix = "Run this where the audit, sweep or extraction was run, or set MLFLOW_TRACKING_URI."
    if not path.is_file():
        raise InputError(f"There is no MLflow store at {path}. {fix}")
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            database.execute("SELECT count(*) FROM experiments")
    except sqlite3.Error as error:
        raise InputError(f"{path} is not an MLflow store ({error}). {fix}") from error
    return path


def _experiment_page(url: str) -> str:
    """Where the server lists extractlab's runs. Its front page will do if it has none, or wants a login."""
    answer = httpx.get(
        f"{url}/api/2.0/mlflow/experiments/get-by-name",
        params={"experiment_name": EXPERIMENT},
        timeout=30,
        trust_env=httpx.URL(url).host not in ("127.0.0.1", "localhost"),  # a proxy cannot reach these
    )
    with suppress(ValueError, KeyError, TypeError):
        number = int(answer.json()["experiment"]["experiment_id"])
        return f"/#/experiments/{number}/runs?workflowType=machine_learning"  # or its menus are for GenAI
    return "/"
