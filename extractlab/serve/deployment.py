"""The endpoint as a Ray Serve application. Serve files name `build` as their import path."""

import asyncio
import logging
from typing import Any

import ray
import torch
from fastapi import FastAPI
from ray import serve
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.serve.config import BackpressureConfig, DeploymentActorConfig

from extractlab.models.training import best_device
from extractlab.runtime.capacity import HEAD
from extractlab.serve.books import Books
from extractlab.serve.memory import keep_freed_memory
from extractlab.serve.plan import Plan, plan
from extractlab.serve.refusal import RETRY_AFTER_SECONDS, Refusal
from extractlab.serve.routes import application
from extractlab.serve.service import Service
from extractlab.serve.settings import EndpointSettings

BOOKS = "books"
BOOKS_TIMEOUT_SECONDS = 30
# Serve lets this many more requests into a replica than its model queues. They are health checks, uploads,
# and those that are about to get a 503 in JSON: beyond its own queue, Serve can only answer in plain text.
SPARE_PLACES = 96
SERVE_QUEUE = 256
# The ledger must be found again after a restart, so it stays on the one node that is always there.
_ON_HEAD_NODE = {"num_cpus": 0, "resources": {HEAD: 0.001}}

logger = logging.getLogger("ray.serve")


def build(settings: EndpointSettings) -> serve.Application:
    return bind(plan(settings))


def bind(planned: Plan, replicas: int | None = None, gpus: float = 0) -> serve.Application:
    books = DeploymentActorConfig(
        name=BOOKS,
        # Ray's head would keep a record of every call, and grow with each request.
        actor_class=ray.remote(enable_task_events=False)(Books),  # type: ignore[call-overload]
        # The dashboard and `serve status` show these, and fail on anything that is not JSON.
        init_args=([model.name for model in planned.models], planned.ledger and str(planned.ledger)),
        actor_options=_ON_HEAD_NODE,
    )
    # A Serve file may ask for autoscaling, which a number of replicas would contradict.
    count: dict[str, Any] = {} if replicas is None else {"num_replicas": replicas}
    return serve.deployment(
        serve.ingress()(Endpoint),
        **count,
        # Reserving no core, replicas cannot wait for ever for one. Each computes on one thread.
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
        deployment_actors=[books],
        max_ongoing_requests=planned.limits.max_pending + SPARE_PLACES,
        max_queued_requests=SERVE_QUEUE,
        backpressure_config=BackpressureConfig(retry_after_s=RETRY_AFTER_SECONDS),
        graceful_shutdown_wait_loop_s=0.2,
        logging_config={"enable_access_log": False},
    ).bind(planned)


class Endpoint:
    def __init__(self, planned: Plan) -> None:
        keep_freed_memory()
        device = _device()
        models = [model.load(device) for model in planned.models]
        self._service = Service(models, self._call_books, planned.budgets, planned.limits)
        self._books: ActorHandle | None = None

    def __serve_build_asgi_app__(self) -> FastAPI:
        return application(self._service)

    async def _call_books(self, method: str, *arguments: Any) -> Any:
        """Never repeated, since a charge may have been made."""
        try:
            self._books = books = self._books or serve.get_deployment_actor(BOOKS)
            async with asyncio.timeout(BOOKS_TIMEOUT_SECONDS):
                return await getattr(books, method).remote(*arguments)
        except (RayError, ValueError, TimeoutError) as error:
            self._books = None  # Serve replaces a dead actor with a new one of the same name
            logger.error("The ledger and metrics cannot be reached: %s", error)
            raise Refusal(503, "The server cannot count queries just now. Try again shortly.") from None


def _device() -> str:
    if not ray.get_gpu_ids():
        return "cpu"
    if torch.cuda.is_available():
        return best_device()
    logger.warning("This replica was given a GPU that PyTorch cannot use. It runs on the CPU.")
    return "cpu"
