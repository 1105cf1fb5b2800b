"""Which columns of a table are features, labels or an index, and what is wrong in them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import repeat
from typing import Any

from numpy.typing import NDArray

from extractlab.data.formats.contents import LISTED, folded, listed
from extractlab.errors import InputError

PLAIN_TARGETS = ("target", "label", "class", "y")
_UNNAMED = re.compile(r"(unnamed: \d+(\.\d+)?)?")  # pandas' name for a column that had none
_INDEX = re.compile(r"#|index|idx|id|row|row ?(id|no|number|names?)|n[or]\.?|level 0")
SPREADSHEET_ERRORS = frozenset({"#n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"})
SHOWN = 5  # places for each column and kind of problem


@dataclass(frozen=True)
class ColumnRoles:
    """The positions of a table's features and of its labels, and what was assumed about them."""

    features: list[int]
    target: int | None
    notes: tuple[str, ...]


def assign_roles(
    names: Sequence[str], target: str | None, labelled: bool, source: str, is_index: Callable[[int], bool]
) -> ColumnRoles:
    """Decide which of the columns `names` are the features and the labels.

    `is_index` says whether a column's values could be an index. Only its name makes it one.
    """
    notes = []
    label = _target(names, target, labelled, source)
    if target is None and label is not None:
        role = "taken as the labels" if labelled else "left out as the labels"
        notes.append(f"The column {names[label]} was {role}. Name another with --target.")
    features = [k for k in range(len(names)) if k != label]
    while len(features) > 1:
        name = folded(names[first := features[0]])
        if not (_UNNAMED.fullmatch(name) or (_INDEX.fullmatch(name) and is_index(first))):
            break
        notes.append(f"The column {names[first] or 'without a name'} was left out as an index.")
        features.pop(0)
    if not features:
        raise InputError(f"{source} has no column of features, only: {listed(names)}.")
    if twice := [name for name, count in Counter(names[k] for k in features).items() if count > 1 and name]:
        raise InputError(f"{source} has more than one column named {listed(twice)}. Rename or remove them.")
    return ColumnRoles(features, label, tuple(notes))


def targets_among(names: Sequence[str], target: str | None) -> list[int]:
    """Return the positions of the columns that `target` names, or else that have a usual label name."""
    if target is None:
        return [k for k, name in enumerate(names) if folded(name) in PLAIN_TARGETS]
    exact = [k for k, name in enumerate(names) if name == target]
    return exact or [k for k, name in enumerate(names) if folded(name) == folded(target)]


def _target(names: Sequence[str], target: str | None, labelled: bool, source: str) -> int | None:
    found = targets_among(names, target)
    if target is None and "x" in map(folded, names):
        found = [k for k in found if folded(names[k]) != "y"]  # beside x, it is a coordinate
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(
            f"In {source}, the labels could be in any of {listed(names[k] for k in found)}. "
            "Name one with --target, and give the others another name if they are spelled alike."
        )
    if target is not None:
        near = "".join(f" The nearest is {name}." for name in get_close_matches(target, names, n=1))
        raise InputError(f"{source} has no column {target}.{near} Give --target one of: {listed(names)}.")
    if labelled:
        raise InputError(f"Name the column of labels in {source} with --target. It has: {listed(names)}.")
    return None


@dataclass
class Places:
    """The first few places in a table at which something was found, and their number."""

    count: int = 0
    shown: list[str] = field(default_factory=list)

    def add(
        self, unit: str, places: Sequence[int] | NDArray[Any], values: Iterable[object] | None = None
    ) -> None:
        self.count += len(places)
        first = places[: SHOWN - len(self.shown)]
        for place, value in zip(first, repeat(None) if values is None else values, strict=False):
            self.shown.append(f"{unit} {place}" + ("" if value in (None, "") else f" ({str(value)[:40]!r})"))

    def __str__(self) -> str:
        return ", ".join(self.shown) + (f", … ({self.count:,} in all)" if self.count > SHOWN else "")


@dataclass
class TableProblems:
    """Collects all that is wrong with a table, for one message. Its size does not grow with the rows."""

    unit: str  # what a place is called: "line" or "row"
    places: dict[str, Places] = field(default_factory=dict)
    fixes: dict[str, None] = field(default_factory=dict)

    def add(self, what: str, fix: str, place: int, value: object = None) -> None:
        self.fixes[fix] = None
        self.places.setdefault(what, Places()).add(self.unit, [place], [value])

    def missing_label(self, column: str, place: int, value: object = None) -> None:
        self.add(f"column {column} has a missing value", "Drop the rows without a label.", place, value)

    def infinite(self, column: str, place: int) -> None:
        self.add(f"column {column} is infinite", "Replace infinite values, or drop their rows.", place)

    def fraction(self, column: str, place: int, value: object) -> None:
        fix = "Check --target: labels are classes, so whole numbers or text."
        self.add(f"column {column} has a fraction for a label", fix, place, value)

    def refuse(self, source: str) -> None:
        """Raise one InputError that lists the problems, if there are any."""
        if self.places:
            raise refusal(source, [f"{what} at {where}" for what, where in self.places.items()], self.fixes)


def refusal(source: str, problems: Sequence[str], fixes: Iterable[str]) -> InputError:
    lines = [*problems[:LISTED], *([f"and {len(problems) - LISTED:,} more"] if problems[LISTED:] else [])]
    return InputError("\n".join([f"In {source}:", *(f"- {line}" for line in lines), " ".join(fixes)]))
