"""What the connected Ray has, or can get by autoscaling. Ray itself lets a larger request wait for ever."""

import json
import os
import socket
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import yaml

from extractlab.runtime.daemons import AUTOSCALER, daemons
from extractlab.runtime.ray_internals import entrypoint_resources

HEAD = "node:__internal_head__"
UNIT = 10_000  # Ray counts resources in these parts of one


@dataclass(frozen=True)
class Resources:
    """The CPUs and GPUs that a node has, or that a task needs."""

    cpus: float
    gpus: float = 0.0

    @classmethod
    def of(cls, amounts: Mapping[str, float]) -> "Resources":
        return cls(amounts.get("CPU", 0), amounts.get("GPU", 0))

    def __str__(self) -> str:
        return f"{self.cpus:.3g} CPU" + (f" and {self.gpus:.3g} GPU" if self.gpus else "")

    def holds(self, need: "Resources") -> int:
        """Return how many times `need` fits on such a node. A fraction of a GPU cannot straddle two."""
        by_cpu = _parts(self.cpus) // _parts(need.cpus)
        if not need.gpus:
            return by_cpu
        (whole, rest), each = divmod(_parts(self.gpus), UNIT), _parts(need.gpus)
        return min(by_cpu, whole * (UNIT // each) + rest // each)


@dataclass(frozen=True)
class Capacity:
    """The resources that a cluster can give to work, node by node."""

    nodes: tuple[Resources, ...]  # up, or within the autoscaler's limits; less what the driver holds
    has_gpus: bool  # on a node that takes work
    alone: bool = False  # one node, and no more to come
    driver: Resources = Resources(0)  # what `ray job submit` has reserved for this process
    coming: int = 0  # how many of the last `nodes` are not up

    def room(self, need: Resources) -> int:
        """Return how many times `need` fits in the whole cluster."""
        return sum(node.holds(need) for node in self.nodes)

    def shortfall(self, who: str, need: Resources) -> str | None:
        """Return a message that says why `need` can never be met, or None if it can."""
        if self.room(need):
            return None
        nodes = ", ".join(f"{count} with {node}" for node, count in Counter(self.nodes).items())
        text = f"{who} needs {need} on one node, and the cluster's nodes, autoscaling included, are: {nodes}."
        if self.driver != Resources(0):
            return f"{text} The job's driver holds {self.driver} more. Give it less, or add a node."
        return f"{text} Add a node that has it, or raise max_workers in the cluster's file."


def read_capacity() -> Capacity:
    """Return the capacity of the connected Ray."""
    live = [node for node in ray.nodes() if node["Alive"]]
    head = next(node for node in live if HEAD in node["Resources"])
    workers = [Resources.of(node["Resources"]) for node in live if node is not head]
    coming = still_to_come(_autoscaling_file(head), workers)
    driver, own = _held_by_driver(), ray.get_runtime_context().get_node_id()
    up = [Resources.of(node["Resources"]) for node in live]
    free = [
        Resources(has.cpus - driver.cpus, has.gpus - driver.gpus) if node["NodeID"] == own else has
        for node, has in zip(live, up, strict=True)
    ]
    has_gpus = any(node.cpus and node.gpus for node in (*up, *coming))
    return Capacity((*free, *coming), has_gpus, not workers and not coming, driver, len(coming))


def still_to_come(cluster: Mapping[str, Any], up: list[Resources]) -> list[Resources]:
    """Return the workers that a cluster file allows beside those that are `up`, most GPUs first."""
    most, allowed = cluster.get("max_workers", 0), Counter[Resources]()
    for name, kind in cluster.get("available_node_types", {}).items():
        # The local provider does not say what its machines have. Each has a core at least.
        shape = Resources.of(kind.get("resources") or {"CPU": 1})
        allowed[shape] += kind.get("max_workers", 0 if name == cluster.get("head_node_type") else most)
    missing = sorted((allowed - Counter(up)).elements(), key=lambda node: (-node.gpus, -node.cpus))
    return missing[: max(0, most - len(up))]


def _autoscaling_file(head: Mapping[str, Any]) -> dict[str, Any]:
    """Return the cluster file's contents, which only the head node has. Empty if there is none."""
    session = Path(head["RayletSocketName"]).parent.parent.name
    if head["NodeManagerHostname"] == socket.gethostname():
        return _read_on_head(session)
    task = ray.remote(_read_on_head).options(num_cpus=0, resources={HEAD: 1 / UNIT})
    return ray.get(task.remote(session))


def _read_on_head(session: str) -> dict[str, Any]:
    """Read the file that this session's autoscaler follows. One that lies in the home may be stale."""
    for daemon in daemons(AUTOSCALER):
        if session in daemon.flags.get("logs-dir", "") and (name := daemon.flags.get("autoscaling-config")):
            path = daemon.process.cwd() / Path(name).expanduser()
            return yaml.safe_load(path.read_text()) if path.exists() else {}
    return {}


def _held_by_driver() -> Resources:
    """Return --entrypoint-num-cpus and --entrypoint-num-gpus, which stay taken while the job runs."""
    metadata = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("metadata", {})
    submission_id = metadata.get("job_submission_id")
    return Resources(*entrypoint_resources(submission_id)) if submission_id else Resources(0)


def _parts(amount: float) -> int:
    """Return `amount` in Ray's units: rounded down as Ray does, but not by an error in the last digit."""
    return int(amount * UNIT + 1e-6)
