"""Runs an application on the connected Ray for the length of a block, and leaves others' as they are."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from extractlab.errors import InputError, RunError
from extractlab.runtime.address import LOOPBACK
from extractlab.runtime.ray_internals import RunningServe, running_serve
from extractlab.runtime.watchdog import while_ray_lives
from extractlab.serve.absence import proxy_environment

# Serve would kill a proxy that takes over 15 seconds to start, as one does on a busy machine.
_PROXY_TIMEOUT = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}


@dataclass(frozen=True)
class ListenAddress:
    """Where an application is to answer."""

    host: str = LOOPBACK
    port: int = 0  # 0: a free one, or the one that Serve already has
    prefix: str = "/"

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}{self.prefix.rstrip('/')}"


@contextmanager
def hosted(
    application: serve.Application, address: ListenAddress = ListenAddress(), stop_serve: bool = True
) -> Iterator[str]:
    """Run `application` for the length of the block, and yield its base URL once it answers there.

    `stop_serve` ends a Serve that was started here and has no other application.
    """
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    name = "extractlab" + address.prefix.rstrip("/").replace("/", "-")
    running = running_serve()
    if running is None:
        port = free_port(address)
    else:
        port = running.port
        _check_shared(address, name, running)
    try:
        try:
            if running is None:
                variables = _PROXY_TIMEOUT | proxy_environment(address.prefix)
                serve.start(
                    "HeadOnly",
                    {"host": address.host, "port": port},
                    logging_config={"enable_access_log": False},
                    controller_options={"runtime_env": {"env_vars": variables}},
                )
            serve.run(application, name=name, route_prefix=address.prefix)
        except (RuntimeError, TimeoutError, RayError, RayServeException) as error:
            said = _failure(name) if isinstance(error, RuntimeError) else ""  # after others, Ray may be gone
            cause = (said or str(error)).strip().rpartition("\n")[2]
            raise RunError(f"Ray Serve could not start the endpoint: {cause}") from error
        yield ListenAddress(address.host, port, address.prefix).url
    finally:
        while_ray_lives(lambda: _remove(name, stop_serve and running is None))


def _failure(name: str) -> str:
    """Return what the application's deployments say of their state. Serve's own error only names them."""
    with suppress(KeyError, RayError, RayServeException):
        return "\n".join(each.message for each in serve.status().applications[name].deployments.values())
    return ""


def _remove(name: str, stop_serve: bool) -> None:
    if name in serve.status().applications:
        serve.delete(name)  # answers in flight are finished first
    if stop_serve and not serve.status().applications:
        serve.shutdown()


def free_port(address: ListenAddress) -> int:
    """Return the address's port if it is free, or any free one for port 0.

    Serve binds with SO_REUSEPORT, so it would silently share a port's requests with another Serve.
    """
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        with socket.create_server((address.host, address.port), family=family) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise InputError(
            f"Cannot listen on port {address.port} of {address.host}: {cause}. Give another --port or --host."
        ) from None


def _check_shared(wanted: ListenAddress, name: str, running: RunningServe) -> None:
    """Refuse to join a Serve at another address, which is fixed, or to replace its applications."""
    actual = ListenAddress(running.host, running.port)
    if wanted.host != actual.host or wanted.port not in (0, actual.port):
        raise InputError(
            f"Serve already runs on this Ray, at {actual.url}. To join it, give --host {actual.host} "
            f"--port {actual.port}, or unset RAY_ADDRESS for a private Ray."
        )
    for other, prefix in running.route_prefixes.items():
        if other == name or prefix == wanted.prefix:
            raise InputError(
                f"The application '{other}' is at {wanted.prefix} on this Ray. Give another --route-prefix."
            )
