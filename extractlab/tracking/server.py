"""An MLflow server on loopback, in its lightest form, that cannot outlive this process."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, NoReturn

import httpx
import psutil

from extractlab.runtime.address import LOOPBACK
from extractlab.tracking.store import QUIET, store_error

# The shell leads a process group of its own, and ends that group once the server ends or the pipe from this
# process closes. The pipe closes after SIGKILL too.
_TETHER = '("$@"; kill 0) </dev/null & read _; kill 0'
# Its job runner would add a dozen processes, and gigabytes.
_LIGHT = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
START_SECONDS, STOP_SECONDS = 300, 10


@dataclass(frozen=True)
class Server:
    """An MLflow server that this process has started."""

    url: str
    shell: subprocess.Popen[bytes]
    log: IO[bytes]

    def wait(self) -> NoReturn:
        """Wait for the server, which ends only by a fault."""
        self.shell.wait()
        self.fail()

    def fail(self) -> NoReturn:
        self.log.seek(0)
        *_, last = ["The server ended.", *self.log.read().decode(errors="replace").strip().splitlines()]
        raise store_error(OSError(last), "Check the store, and MLFLOW_TRACKING_URI.")


@contextmanager
def mlflow_server(store: str, port: int) -> Iterator[Server]:
    """Start an MLflow server, and yield it once it answers. Port 0 takes a free one."""
    with socket.create_server((LOOPBACK, port)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        f"--host={LOOPBACK}",
        f"--port={port}",
        "--workers=1",
    ]
    # The store is no argument: it may hold a password, and every user can read arguments.
    environment = {**os.environ, **QUIET, **_LIGHT, "MLFLOW_BACKEND_STORE_URI": store}
    with (
        tempfile.TemporaryFile("a+b") as log,
        subprocess.Popen(
            ["sh", "-c", _TETHER, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
        ) as shell,
    ):
        try:
            server, started = Server(f"http://{LOOPBACK}:{port}", shell, log), time.monotonic()
            with httpx.Client(base_url=server.url, trust_env=False) as client:
                while not _answers(client):
                    if shell.poll() is not None or time.monotonic() - started > START_SECONDS:
                        server.fail()
                    time.sleep(0.2)
            yield server
        finally:
            _stop(shell)


def _answers(client: httpx.Client) -> bool:
    with suppress(httpx.HTTPError):
        return client.get("/health").is_success
    return False


def _stop(shell: subprocess.Popen[bytes]) -> None:
    if shell.poll() is not None:
        return
    family = psutil.Process(shell.pid).children(recursive=True)
    os.killpg(shell.pid, signal.SIGTERM)
    for process in psutil.wait_procs(family, STOP_SECONDS)[1]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
