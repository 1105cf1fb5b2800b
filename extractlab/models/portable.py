"""Lets a user's model travel to Ray workers, which cannot import the user's files or unpickle a session."""

import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.files import first_line


@contextmanager
def importable(folder: Path) -> Iterator[None]:
    """Let the block import modules from `folder`. An installed command lacks even the working folder."""
    entry = str(folder.resolve())
    sys.path.insert(0, entry)
    invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(entry)


class UserCode(nn.Module):
    """A module that calls `inner`. When pickled, it takes along the code that no installed package holds."""

    def __init__(self, inner: Callable[[Tensor], object]) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> object:
        return self.inner(x)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_user_code, (pickled_with_code(self.inner),)


class Reopened(nn.Module):
    """A module for a model that cannot be pickled: it keeps the bytes, and opens them once in each process.

    `opener` turns the bytes into a function from a batch, on the CPU, to the model's answers.
    """

    def __init__(self, stored: bytes, opener: Callable[[bytes], Callable[[Tensor], object]]) -> None:
        super().__init__()
        self.stored, self.opener = stored, opener
        self._opened: list[Callable[[Tensor], object]] = []  # a list, so that it is not taken for a layer

    def open(self) -> Callable[[Tensor], object]:
        """The model as a function, opened on the first call in this process."""
        if not self._opened:
            self._opened.append(self.opener(self.stored))
        return self._opened[0]

    def forward(self, x: Tensor) -> object:
        return self.open()(x.cpu() if isinstance(x, Tensor) else x)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_reopened, (self.stored, pickled_with_code(self.opener))


def pickled_with_code(value: object) -> bytes:
    """`value`, pickled together with the code that it needs and that no installed package holds."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in own_modules() if module.__name__ not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        # Their globals may hold something that cannot travel. Workers must then import them.
        with suppress(Exception):
            return cloudpickle.dumps(value)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise InputError(
            f"The model cannot be sent to Ray's workers: {first_line(error)}. "
            "Give its file, or a function that opens what it needs on its first call."
        ) from error


def _unpickle_user_code(pickled: bytes) -> UserCode:
    return UserCode(cloudpickle.loads(pickled))  # written above, by the process that sent it


def _unpickle_reopened(stored: bytes, pickled_opener: bytes) -> Reopened:
    return Reopened(stored, cloudpickle.loads(pickled_opener))


def own_modules() -> Iterator[ModuleType]:
    """The imported modules that are the user's own files, and no part of an installed package."""
    installed = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + "/")
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        own = isinstance(file, str) and file.endswith(".py") and not file.startswith(installed)
        if own and "-packages" not in str(file) and module.__name__ == name != "__main__":
            yield module
