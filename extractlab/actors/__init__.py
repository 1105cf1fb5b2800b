"""The executor that runs an attack's tasks on Ray actors. It schedules, and knows nothing of any attack."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from extractlab.executor import Executor


def ray_executor(
    workers: int, progress: Callable[[str], None] = lambda _: None
) -> AbstractContextManager["Executor"]:
    """Return an executor on the connected Ray, whose actors end with the `with` block.

    InputError is raised if the cluster can never hold that many `workers`.
    """
    # Imported late, so that the query counter's process, which imports this package, does not load PyTorch.
    from extractlab.actors.executor import RayExecutor

    return closing(RayExecutor(workers, progress))
