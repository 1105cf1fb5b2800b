"""Ray's own processes on this machine. Their command lines say what no API of Ray's does."""

from contextlib import suppress
from dataclasses import dataclass

import psutil

NODE, DASHBOARD, AUTOSCALER = "/raylet/raylet", "/dashboard/dashboard.py", "/monitor.py"
PRIVATE_VARIABLE = "EXTRACTLAB_PRIVATE_RAY"  # in the environment of a Ray that one command started for itself


@dataclass(frozen=True)
class Daemon:
    """A running process of Ray's, with the flags of its command line."""

    process: psutil.Process
    flags: dict[str, str]  # without their leading dashes
    private: bool


def daemons(program: str) -> list[Daemon]:
    """Return the processes of `program` that this user may look into, newest first."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            if any(word.endswith(program) for word in words[:3]):
                flags = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
                if "gcs-address" in flags:
                    daemon = Daemon(process, flags, PRIVATE_VARIABLE in process.environ())
                    found.append((process.create_time(), daemon))
    return [daemon for _, daemon in sorted(found, key=lambda pair: -pair[0])]
