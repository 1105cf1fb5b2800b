"""Every use of Ray's private modules. Ray may change them in any release, so its version is bounded.

Before raising that bound, check this file against the new Ray. Each function says why no public API serves.
Ray is imported inside the functions, because it takes seconds and in-process work does not need it.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RunningServe:
    """The one Serve instance of a Ray cluster."""

    host: str
    port: int
    route_prefixes: dict[str, str | None]  # by the application's name


def running_serve() -> RunningServe | None:
    """Return the connected Ray's Serve, if it has one. `serve.status` gives no address and no routes."""
    from ray.serve.context import _get_global_client

    if (client := _get_global_client(raise_if_no_controller_running=False)) is None:
        return None
    applications = client.get_serve_details()["applications"]
    prefixes = {name: details["route_prefix"] for name, details in applications.items()}
    return RunningServe(client.http_config.host, client.http_config.port, prefixes)


def entrypoint_resources(submission_id: str) -> tuple[float, float]:
    """Return the CPUs and GPUs that `ray job submit` has reserved for a job's driver.

    The Jobs API leaves them out, and like the State API it needs the dashboard, which a driver on a worker
    node cannot reach. So this reads the job's entry in Ray's key-value store.
    """
    from ray.experimental.internal_kv import _internal_kv_get

    job = json.loads(_internal_kv_get(f"_ray_internal_job_info_{submission_id}", namespace="job") or "{}")
    return job.get("entrypoint_num_cpus") or 0, job.get("entrypoint_num_gpus") or 0


def auth_token() -> str | None:
    """Return the token that Ray holds or would load, if there is one. Only Ray's command line shows it."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    loader = AuthenticationTokenLoader.instance()
    return loader.get_raw_token(ignore_auth_mode=True) if loader.has_token(ignore_auth_mode=True) else None


def dashboard_auth_headers() -> dict[str, str]:
    """Return the headers that Ray's own clients send to a dashboard. None of those tells its session."""
    from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

    return get_auth_headers_if_auth_enabled({})


@contextmanager
def loopback_only() -> Iterator[None]:
    """Keep the ports of a Ray that the block starts on loopback.

    Ray reads the variable for this once, on import, which may have been before it was set.
    """
    from ray._private import ray_constants

    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def bind_replica_port(host: str) -> None:
    """Make the Serve replica that is starting in this process open its gRPC port on `host` alone.

    Serve opens it on every interface once the replica's constructor has returned, and has no setting for it.
    """
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    def add_port(server: Any, address: str) -> int:
        return add_port_to_grpc_server(server, build_address(host, address.rpartition(":")[2]))

    replica.add_port_to_grpc_server = add_port


def set_process_title(title: str) -> None:
    """Name this worker's process in `ps` and the dashboard. Ray itself names it only after its task."""
    from ray._raylet import setproctitle  # type: ignore[attr-defined]

    setproctitle(title)


def end_trial(trial: Any) -> None:
    """End a Tune trial's actor at once. Tune's own way to stop it waits for the trial's next report."""
    import ray

    if actor := trial.temporary_state.ray_actor:
        ray.kill(actor)


def announce_trial(trial: Any, name: str) -> None:
    """List an empty task called `name` under a Tune trial's actor. Tune does not hand out that actor."""
    if actor := trial.temporary_state.ray_actor:
        actor.__ray_ready__.options(name=name).remote()
