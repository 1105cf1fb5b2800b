"""Counts the rows that a user's function gets, since it may wrap an API that charges for them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from extractlab.models.formats.function import FunctionFormat
from extractlab.models.formats.interface import ModelObject
from extractlab.models.formats.registry import format_of
from extractlab.scratch import scratch_folder
from extractlab.workflows.opening import Sources


class CountedFunction:
    """A function whose calls are noted in a file, so that those from this machine's Ray workers count too."""

    def __init__(self, function: Callable[[Any], object], path: Path) -> None:
        self.function, self._path = function, path
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        path.touch()

    def __call__(self, batch: Any) -> object:
        with suppress(FileNotFoundError), self._path.open("a") as file:  # another machine has no such folder
            file.write(f"{len(batch)}\n")
        return self.function(batch)

    @property
    def rows(self) -> int:
        return sum(map(int, self._path.read_text().split()))


def is_function(model: object) -> bool:
    """Whether it is plain code, and not a model that extractlab runs itself."""
    return callable(model) and isinstance(format_of(ModelObject(model, Path())), FunctionFormat)


@contextmanager
def counting(sources: Sources) -> Iterator[tuple[Sources, CountedFunction | None]]:
    """The sources with their model counted, if that is a function."""
    if not (callable(sources.model) and is_function(sources.model)):
        yield sources, None
        return
    with scratch_folder("count") as folder:
        counted = CountedFunction(sources.model, folder / "rows.txt")
        yield replace(sources, model=counted), counted
