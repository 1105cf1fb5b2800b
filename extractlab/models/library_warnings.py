"""Keeps what a library warns of as it loads a model, so that the user sees it among the model's notes."""

import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from extractlab.errors import InputError

_START = "A library warned as the model was loaded: "
_FOR_PROGRAMMERS = (
    DeprecationWarning,
    PendingDeprecationWarning,
    FutureWarning,
    ImportWarning,
    ResourceWarning,
)
_SOURCE_LINE = re.compile(r"^\[[\d:]+\] WARNING: \S+ ")  # with which XGBoost starts each warning
_OF_VERSIONS = re.compile(r"version|saved before", re.IGNORECASE)
_LONGEST = 400


@contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """A list that holds, once the block ends, a note for each warning in it. A refusal repeats some."""
    notes: list[str] = []
    with repeated_in_refusal(notes), warnings.catch_warnings(record=True, action="always") as caught:
        try:
            yield notes
        finally:
            notes += _as_notes(caught)


@contextmanager
def repeated_in_refusal(notes: Iterable[str]) -> Iterator[None]:
    """Add the `notes` that warn of another version to a refusal in the block, whose cause that may be."""
    try:
        yield
    except InputError as error:
        error.args = (" ".join([str(error), *filter(warns_of_version, notes)]),)
        raise


def warns_of_version(note: str) -> bool:
    """Whether `note` is a library's warning that another version of it saved the model."""
    return note.startswith(_START) and bool(_OF_VERSIONS.search(note))


def _as_notes(caught: Iterable[warnings.WarningMessage]) -> list[str]:
    texts: dict[str, str] = {}
    for each in caught:
        if not issubclass(each.category, _FOR_PROGRAMMERS):
            text = textwrap.shorten(_SOURCE_LINE.sub("", str(each.message)), _LONGEST, placeholder=" ...")
            # scikit-learn warns of one version again for each class in a model.
            texts.setdefault(getattr(each.message, "original_sklearn_version", text), text)
    return [_START + text for text in texts.values()]
