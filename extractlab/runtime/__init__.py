"""Starting and stopping the Ray that a command runs on."""

from extractlab.runtime.environment import temporary_environment
from extractlab.runtime.session import ray_session

__all__ = ["ray_session", "temporary_environment"]
