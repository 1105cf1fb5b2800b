"""A crew of Ray actors, with the same interface and the same results as the in-process one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util import ActorPool

from extractlab.actors.workers import DualPointWorker, SignReplica
from extractlab.cryptanalysis.checkpoint import Meter
from extractlab.cryptanalysis.signs import Annealed, Replica, SignProblem
from extractlab.cryptanalysis.walk import Terrain, Walked, WalkTask
from extractlab.errors import InputError, RunError
from extractlab.oracle import Answer

# Walking and the sign search take turns, so a worker and a replica can share one core.
CPU_SHARE = 0.5


class RayCrew:
    def __init__(self, workers: Sequence[Any], replicas: Sequence[Any], meter: Meter) -> None:
        self._workers, self._replicas, self._meter = (
            ActorPool(list(workers)),
            ActorPool(list(replicas)),
            meter,
        )
        self._terrain: tuple[Terrain, Any] | None = None

    def walk(self, terrain: Terrain, tasks: Sequence[WalkTask]) -> list[Walked]:
        if self._terrain is None or self._terrain[0] is not terrain:
            self._terrain = (terrain, ray.put(terrain.to("cpu")))
        shared = self._terrain[1]
        # If the driver dies now, it cannot learn what the workers spent, so it writes down the most they may.
        allowed = sum(task.max_queries for task in tasks)
        self._meter.add(allowed)
        with _plain_errors():
            walked = list(
                self._workers.map(lambda worker, task: worker.walk.remote(shared, task), list(tasks))
            )
        self._meter.add(sum(result.queries for result in walked) - allowed)
        return walked

    def anneal(self, problem: SignProblem, replicas: Sequence[Replica]) -> list[Annealed]:
        shared = ray.put(problem.to("cpu"))
        with _plain_errors():
            return list(
                self._replicas.map(lambda actor, one: actor.anneal.remote(shared, one), list(replicas))
            )


@contextmanager
def ray_crew(answer: Answer, meter: Meter, *, workers: int, replicas: int, device: str) -> Iterator[RayCrew]:
    """Start the actors on the connected Ray, and end them after the block."""
    try:
        shared_answer = ray.put(answer)
    except TypeError as error:
        raise InputError(
            f"`label` cannot be sent to the workers. Use workers=0. Ray says: {error}"
        ) from error
    replicas = min(replicas, workers)
    total = ray.cluster_resources()
    # Actors that ask for more than there is would wait for ever, so they ask for a share of what there is.
    shares = {"num_cpus": _share(total.get("CPU", 0), workers + replicas, CPU_SHARE)}
    if device.startswith("cuda"):
        shares["num_gpus"] = _share(total.get("GPU", 0), workers + replicas, 1.0)
    walkers: list[Any] = [
        ray.remote(DualPointWorker).options(**shares).remote(shared_answer, device) for _ in range(workers)
    ]
    searchers: list[Any] = [ray.remote(SignReplica).options(**shares).remote(device) for _ in range(replicas)]
    try:
        yield RayCrew(walkers, searchers, meter)
    finally:
        for actor in (*walkers, *searchers):
            ray.kill(actor)


def _share(units: float, actors: int, most: float) -> float:
    """The largest 1/n of a unit, up to `most`, at which all actors fit. None straddles two units."""
    return min(most, int(1e4 / -(-actors // int(units))) / 1e4) if units >= 1 else 0.0


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        raise error.cause from error
    except RayActorError as error:
        raise RunError(f"A Ray actor died. The same command resumes from the last round. {error}") from error
