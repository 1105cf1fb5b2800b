"""Fits labels, columns and categories to a model's own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import torch

from extractlab.data.dataset import Data, Dataset, Names
from extractlab.data.formats.cells import MISSING_NUMBER
from extractlab.data.formats.contents import LISTED, folded, listed
from extractlab.errors import InputError
from extractlab.models.schema import Category, Schema

# A sample can miss a class or two. Labels that run without a gap and then stop at this share of the model's
# classes, or earlier, belong to another task.
SHORT_SHARE = 0.75
_MARKS = ("?", "-", ".")  # pandas reads these as text, unless it is told otherwise


def match_labels(
    data: Data, classes: int, class_names: Names, aliases: Mapping[str, int] | None = None
) -> Data:
    """Renumber the labels so that label k is the model's output k, named `class_names[k]` if it has names.

    `aliases` are other names of its outputs.
    """
    name, own = data.rows.name, data.rows.class_names
    present: list[int] = torch.cat([part.y for part in data.parts]).unique().tolist()
    texts = [own[label] if own else str(label) for label in present]
    for part, role in zip(data.parts, ("row", "test row"), strict=False):
        if len(part.y.unique()) < 2:
            label = texts[present.index(int(part.y[0]))]
            raise InputError(
                f"Every {role} of {name} has the label {label}, so there is only one class. "
                "Give rows of two classes or more."
            )
    numbered = class_names is None or positions(class_names, range(classes)) == list(range(classes))
    found = positions(texts, class_names or ())
    if aliases and own:
        outputs, others = list(aliases.values()), positions(texts, list(aliases))
        found = [
            outputs[other] if k is None and other is not None else k
            for k, other in zip(found, others, strict=True)
        ]
    if None not in found and len(set(texts)) == len(texts) and len(set(found)) > 1:
        outputs, names, notes = [k for k in found if k is not None], class_names, []
    elif None in found and class_names and not numbered and (own or any(map(is_number_name, class_names))):
        unknown = [text for text, k in zip(texts, found, strict=True) if k is None]
        raise InputError(
            f"{name} has the labels {listed(unknown)}, which are not among the model's {classes} classes: "
            f"{listed(class_names)}. Check --target, and spell the labels as in training."
        )
    else:
        outputs = _by_order(present, own, classes, name)
        names = own if numbered else class_names
        if names is None and outputs != present:
            names = tuple(texts if len(texts) == classes else map(str, range(1, classes + 1)))
        notes = [f"The model's outputs were taken to be, in this order: {listed(names)}."] if names else []
    if absent := sorted(set(range(classes)) - set(outputs)):
        shown = (
            listed(names[k] if names else k for k in absent)
            if len(absent) <= LISTED
            else f"{len(absent):,} of them"
        )
        notes.append(f"No row has these of the model's classes: {shown}.")
    old, new = torch.tensor(present), torch.tensor(outputs)
    return data.changed(lambda p: replace(p, y=new[torch.searchsorted(old, p.y)], class_names=names), *notes)


def _by_order(present: list[int], own: Names, classes: int, name: str) -> list[int]:
    """Return the model's output for each label that is present, where names do not tell."""
    if own:
        if len(own) == classes:
            return present
    elif len(present) == classes:
        return list(range(classes))
    elif present[0] >= 1 and present[-1] == classes:
        return [label - 1 for label in present]
    elif present[-1] < classes:
        unbroken = present[0] <= 1 and present[-1] - present[0] + 1 == len(present)
        if not (unbroken and len(present) <= SHORT_SHARE * classes):
            return present
    raise InputError(
        f"{name} has {len(own or present):,} classes ({listed(own or present)}), "
        f"but the model has {classes}. Check --target, and that the model and the data belong together. "
        f"Label k stands for the model's output k, from 0 to {classes - 1}."
    )


def match_features(data: Data, feature_names: Names) -> Data:
    """Put the columns in the model's order, where both name them."""
    own = data.rows.feature_names
    if not own or not feature_names or own == feature_names:
        return data
    found = positions(feature_names, own)
    columns = [k for k in found if k is not None]
    extra = [own[k] for k in sorted(set(range(len(own))) - set(columns))]
    if missing := [name for name, k in zip(feature_names, found, strict=True) if k is None]:
        raise InputError(
            f"{data.rows.name} lacks columns that the model was trained on: {listed(missing)}. "
            f"Its other columns are: {listed(extra)}. Name the columns as in training, and check --target."
        )
    notes = [f"Columns that the model does not take were left out: {listed(extra)}."] if extra else []
    if columns != sorted(columns):
        notes.append("The columns were put in the model's order.")

    def reorder(part: Dataset) -> Dataset:
        if table := part.table:
            named = (
                replace(table.schema.columns[k], name=name)
                for k, name in zip(columns, feature_names, strict=True)
            )
            table = replace(table, schema=Schema(tuple(named)))
        return replace(
            part, x=part.x[:, columns], feature_names=feature_names, image=None, shape=(), table=table
        )

    return data.changed(reorder, *notes)


def positions(wanted: Sequence[str], names: Sequence[object]) -> list[int | None]:
    """Return where each wanted name is in `names`: as spelled, or else its only other spelling."""
    exact, loose = _spellings(tuple(map(str, names)))
    return [exact.get(text, loose.get(_key(text))) for text in wanted]


def category_codes(
    values: Sequence[Category], found: Sequence[int | None], known: Sequence[Category], marks_gaps: bool
) -> tuple[list[float], tuple[Category, ...]]:
    """Return a code for each of the `values`, and the `known` categories with the new ones after them.

    `found` are the values' `positions`. With `marks_gaps`, an unknown one such as NA is missing, and is NaN.
    """
    categories, codes = {each: k for k, each in enumerate(known)}, list[float]()
    for value, place in zip(values, found, strict=True):
        mark = str(value).strip().lower()
        if place is None and marks_gaps and mark in MISSING_NUMBER and (known or mark not in _MARKS):
            codes.append(math.nan)
        else:
            codes.append(categories.setdefault(value, len(categories)) if place is None else place)
    return codes, tuple(categories)


@lru_cache(maxsize=256)  # a server asks about the same categories in request after request
def _spellings(names: tuple[str, ...]) -> tuple[dict[str, int], dict[str | float, int | None]]:
    """Return each name's place, by its spelling and by its `_key`. A key that names share has no place."""
    exact = {name: k for k, name in enumerate(names)}
    loose: dict[str | float, int | None] = {}
    for text, k in exact.items():
        loose[_key(text)] = None if _key(text) in loose else k
    return exact, loose


def _key(text: str) -> str | float:
    """Return what all spellings of a name share. 1, 1.0 and True are one class."""
    try:
        return float({"false": "0", "true": "1"}.get(folded(text), text))
    except ValueError:
        return folded(text)


def is_number_name(text: str) -> bool:
    return isinstance(_key(text), float)
