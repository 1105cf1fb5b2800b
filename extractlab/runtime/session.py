"""One way to get a Ray: the caller's, the one at RAY_ADDRESS, or a private one that stays on this machine.

Ray is imported inside the functions, because it takes seconds and in-process work does not need it.
"""

import logging
import os
import secrets
import signal
import site
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from extractlab.errors import RunError
from extractlab.runtime.address import joinable, shared_address
from extractlab.runtime.daemons import NODE, PRIVATE_VARIABLE, daemons
from extractlab.runtime.dashboard import private_dashboard
from extractlab.runtime.environment import (
    collect_less_often,
    exit_on_signal,
    signal_blocked,
    signal_handler,
    temporary_environment,
)
from extractlab.runtime.ray_internals import auth_token, loopback_only
from extractlab.runtime.watchdog import watched
from extractlab.scratch import scratch_folder

_PRIVATE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # Despite its name, this is what keeps Ray's ports on loopback on every platform.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Workers started ahead of time would have the stand-in home, so no job could use them.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # A dashboard would look for these on their usual ports.
    "RAY_PROMETHEUS_HOST": "http://127.0.0.1:9",
    "RAY_GRAFANA_HOST": "DISABLED",
    PRIVATE_VARIABLE: "1",
}
_EXIT_WAIT_SECONDS = 10


@contextmanager
def ray_session(outlasts_sigterm: bool = False) -> Iterator[None]:
    """Run the block with Ray connected. Re-entrant: whoever connected Ray disconnects it.

    With `outlasts_sigterm`, a private Ray's processes ignore SIGTERM. A supervisor sends that to all of them
    at once, and the block's clean-up could then finish nothing.
    """
    import ray

    address = shared_address()
    if ray.is_initialized():
        yield
    else:
        with _cluster_at(address) if address else _private_ray(outlasts_sigterm):
            yield


@contextmanager
def _cluster_at(address: str) -> Iterator[None]:
    """Join the running cluster at `address` for the length of the block."""
    import ray
    from ray.exceptions import AuthenticationError

    with signal_handler(signal.SIGTERM, exit_on_signal):
        try:
            ray.init(address=joinable(address), logging_level=logging.ERROR, log_to_driver=False)
        except RunError:
            raise
        except (ConnectionError, AuthenticationError, RuntimeError) as error:  # the last: other versions
            raise RunError(f"Cannot join the Ray at RAY_ADDRESS={address}: {error}") from error
        try:
            # This also replaces ray.init's handler of SIGTERM, which prints a stack and may abort.
            with _watched():
                yield
        finally:
            ray.shutdown()


@contextmanager
def _private_ray(outlasts_sigterm: bool) -> Iterator[None]:
    """Start a Ray on loopback for the length of the block, and leave none of its processes behind."""
    import ray

    this_process = psutil.Process()
    not_ours = set(this_process.children())
    ours: set[psutil.Process] = set()
    real_home = str(Path.home())
    hook = f"{collect_less_often.__module__}.{collect_less_often.__name__}"
    dashboard = private_dashboard()
    new_token = _keep_auth_token()
    with ExitStack() as stack:
        stack.enter_context(signal_handler(signal.SIGTERM, exit_on_signal))
        stack.enter_context(temporary_environment(_PRIVATE_ENVIRONMENT))
        stack.enter_context(loopback_only())
        stand_in = stack.enter_context(_stand_in_home())
        stack.callback(_stop, ours)
        starting = stack.enter_context(ExitStack())
        if outlasts_sigterm:
            starting.enter_context(signal_blocked(signal.SIGTERM))
        try:
            with temporary_environment({"HOME": stand_in, "PYTHONUSERBASE": site.getuserbase()}):
                context = ray.init(
                    address="local",
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    runtime_env={"env_vars": {"HOME": real_home}, "worker_process_setup_hook": hook},
                    **dashboard,
                )
        finally:
            # Noted now, and after a failed start too: an orphan can no longer be traced to this process.
            ours.update(_with_descendants(set(this_process.children()) - not_ours))
        # This handles SIGTERM from here on, because ray.init has put its own handler in.
        stack.enter_context(_watched(ours))
        starting.close()
        if context.dashboard_url:
            token = new_token or "see `ray get-auth-token`"  # the user's own may open other clusters too
            print(f"Ray's dashboard: http://{context.dashboard_url}  Token: {token}", file=sys.stderr)
        yield


def _watched(started: Iterable[psutil.Process] = ()) -> AbstractContextManager[None]:
    """Watch the daemons that a driver needs: its node's raylet, and the control store if we `started` it."""
    import ray
    from ray.util.client import ray as ray_client

    if ray_client.is_connected():  # the driver's node is elsewhere
        return watched({}, "")
    own = ray.get_runtime_context().get_node_id()
    socket_name = next(node["RayletSocketName"] for node in ray.nodes() if node["NodeID"] == own)
    vital, logs = {}, ""
    for daemon in daemons(NODE):
        if daemon.flags.get("raylet_socket_name") == socket_name:
            vital["raylet"], logs = daemon.process, daemon.flags["log_dir"]
    for process in started:
        with suppress(psutil.NoSuchProcess):
            if process.name() == "gcs_server":
                vital["gcs_server"] = process
    return watched(vital, logs)


def _keep_auth_token() -> str | None:
    """Hand Ray's processes the user's token, or a new one that is returned, without writing to the home.

    The variable stays set: Ray holds its token until this process ends, and a later Ray must match it.
    """
    known = auth_token()
    token = secrets.token_hex(32) if known is None else known
    os.environ.setdefault("RAY_AUTH_TOKEN", token)
    return token if known is None else None


@contextmanager
def _stand_in_home() -> Iterator[str]:
    """Yield a home for Ray's daemons. Unless theirs holds this file, they probe cloud metadata addresses."""
    with scratch_folder("home") as home:
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        yield str(home)


def _stop(processes: Iterable[psutil.Process]) -> None:
    """Shut Ray down, then end whichever of its processes are left. A second Ctrl-C cannot cut this short."""
    import ray

    with signal_handler(signal.SIGINT, signal.SIG_IGN), signal_handler(signal.SIGTERM, signal.SIG_IGN):
        family = _with_descendants(processes)
        try:
            ray.shutdown()
        finally:
            family = _with_descendants(family)
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(family, timeout=_EXIT_WAIT_SECONDS)


def _with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    family = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            family.update([process, *process.children(recursive=True)])
    return family
