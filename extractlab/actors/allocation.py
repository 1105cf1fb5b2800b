"""How many actors an extraction gets on a cluster, and what each of them reserves."""

from dataclasses import dataclass

from extractlab.errors import InputError, RunError
from extractlab.runtime.capacity import UNIT, Capacity, Resources

# The stages of an attack take turns, so actors of two roles can share a core. None fills a GPU.
CPU_SHARE, GPU_SHARE = 0.5, 0.25
WORKERS_PER_CORE = 4  # more would only take memory: each is a process with its own PyTorch
WHO = "An extraction's actor"


@dataclass(frozen=True)
class Allocation:
    """A number of actors that fit on the cluster together."""

    workers: int
    need: Resources  # of each


def check_workers(capacity: Capacity, workers: int) -> None:
    """Refuse a number of workers that the cluster can never hold."""
    if not workers:
        return
    if reason := capacity.shortfall(WHO, _least(capacity)):
        raise InputError(reason)
    if workers > (most := _most_workers(capacity)):
        where = " on nodes with GPUs" if capacity.has_gpus else ""
        raise InputError(
            f"{workers:,} workers can never run here. The cluster has room for {most:,}{where}, autoscaling "
            f"included, at {WORKERS_PER_CORE} to a core. Give --workers {most} or fewer, or add nodes."
        )


def allocate(capacity: Capacity, workers: int, extras: int) -> Allocation:
    """Find the largest shares at which all fit, with `extras` actors of a second role.

    A cluster that has lost nodes gets fewer workers. All actors take a GPU or none does: otherwise a
    result's last digits would depend on who ran its task.
    """
    if reason := capacity.shortfall(WHO, _least(capacity)):
        raise RunError(f"{reason} The same command resumes from the last round.")
    workers = min(workers, _most_workers(capacity))
    extras = min(extras, workers)
    for per_unit in range(1, UNIT):
        share = UNIT // per_unit / UNIT
        need = Resources(min(CPU_SHARE, share), min(GPU_SHARE, share) if capacity.has_gpus else 0.0)
        if capacity.room(need) >= workers + extras:
            break
    return Allocation(workers, need)


def _least(capacity: Capacity) -> Resources:
    return Resources(1 / WORKERS_PER_CORE, 0.01 if capacity.has_gpus else 0.0)


def _most_workers(capacity: Capacity) -> int:
    return capacity.room(_least(capacity))
