"""Turns RAY_ADDRESS, in any form that Ray's own commands take, into an address that a driver can join."""

import os
import socket
from urllib.parse import urlsplit

from extractlab.errors import InputError, RunError
from extractlab.runtime.daemons import NODE, daemons
from extractlab.runtime.ray_internals import dashboard_auth_headers

LOOPBACK = "127.0.0.1"
TIMEOUT_SECONDS = 10


def shared_address() -> str | None:
    """Return RAY_ADDRESS, or None where a command starts a private Ray."""
    address = os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address


def is_dashboard(address: str) -> bool:
    return address.startswith(("http://", "https://"))


def joinable(address: str) -> str:
    """Return what to give `ray.init` for `address`. Raise at once where it would try for minutes."""
    if address == "auto":
        return address
    place = host_and_port(address)
    try:
        socket.create_connection(place, TIMEOUT_SECONDS).close()
    except OSError as error:
        raise RunError(
            f"Cannot join the Ray at RAY_ADDRESS={address}: {error.strerror or error}. "
            "Start it, or unset RAY_ADDRESS for a private Ray."
        ) from error
    return _behind_dashboard(address) if is_dashboard(address) else address


def host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        port = parts.port or {"http": 80, "https": 443, "ray": 10001}.get(parts.scheme)
        if parts.hostname and port:
            return parts.hostname, port
    except ValueError:
        pass
    raise InputError(
        f"RAY_ADDRESS={address} is no address. Give HOST:PORT of the head, or auto, or unset it."
    )


def local_cluster() -> str | None:
    """Return the address of the newest cluster with a node on this machine, private Rays aside."""
    return next((node.flags["gcs-address"] for node in daemons(NODE) if not node.private), None)


def _behind_dashboard(url: str) -> str:
    """Return the address of the cluster whose dashboard is at `url`.

    `ray job submit` wants RAY_ADDRESS to be the dashboard's, but a driver must run beside a node.
    """
    import httpx

    headers = dashboard_auth_headers()
    try:
        answer = httpx.get(f"{url.rstrip('/')}/api/version", headers=headers, timeout=TIMEOUT_SECONDS)
        session = answer.raise_for_status().json()["session_name"]
    except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
        raise RunError(
            f"RAY_ADDRESS={url} does not answer as Ray's dashboard: {str(error).partition(chr(10))[0]}. "
            "Check the address and Ray's token, or unset RAY_ADDRESS for a private Ray."
        ) from error
    for node in daemons(NODE):
        if node.flags.get("session-name") == session:
            return node.flags["gcs-address"]
    raise InputError(
        f"RAY_ADDRESS={url} is the dashboard of a cluster with no node on this machine. Send the command "
        "there with `ray job submit -- python actors/JOB.py ...`, or unset RAY_ADDRESS to run it here."
    )
