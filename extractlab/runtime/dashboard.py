"""Ray's dashboard: giving a private Ray one, and finding those that run."""

import os
import socket
from contextlib import suppress
from typing import Any

import psutil

from extractlab.errors import InputError
from extractlab.runtime.address import LOOPBACK, host_and_port, is_dashboard, shared_address
from extractlab.runtime.daemons import DASHBOARD, Daemon, daemons

PORT_VARIABLE = "EXTRACTLAB_DASHBOARD"


def private_dashboard() -> dict[str, Any]:
    """Return the dashboard's arguments of `ray.init`. It takes seconds to start, so it is optional."""
    if not (port := os.environ.get(PORT_VARIABLE)):
        return {"include_dashboard": False}
    if not (port.isdecimal() and 1024 <= int(port) <= 65535):
        raise InputError(f"{PORT_VARIABLE} must be a port from 1024 to 65535, such as 8265, not {port!r}.")
    check_free(int(port), f"Set {PORT_VARIABLE} to another.")
    return {"include_dashboard": True, "dashboard_host": LOOPBACK, "dashboard_port": int(port)}


def check_free(port: int, fix: str) -> None:
    """Raise InputError, ending in `fix`, unless `port` of loopback can be listened on."""
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. {fix}") from None


def dashboards() -> list[str]:
    """Return the URL of RAY_ADDRESS's dashboard, or without that the URLs of all on this machine."""
    address = shared_address() or "auto"
    if is_dashboard(address):
        return [address]
    found = [daemon for daemon in daemons(DASHBOARD) if "disable-frontend" not in daemon.flags]
    if address != "auto" and "://" not in address:
        host, port = host_and_port(address)
        here = host in ("localhost", LOOPBACK, socket.gethostname())
        found = [
            daemon
            for daemon in found
            if (head := host_and_port(daemon.flags["gcs-address"]))[1] == port and (here or head[0] == host)
        ]
    return [url for daemon in found if (url := _url(daemon))]


def _url(daemon: Daemon) -> str | None:
    """Return a dashboard's URL. If its first choice of port was taken, it listens on one of the next."""
    first, retries = int(daemon.flags["port"]), int(daemon.flags["port-retries"])
    with suppress(psutil.Error):
        for connection in daemon.process.net_connections():
            host, port = connection.laddr
            if connection.status == psutil.CONN_LISTEN and first <= port <= first + retries:
                return f"http://{LOOPBACK if host == '0.0.0.0' or ':' in host else host}:{port}"
    return None
