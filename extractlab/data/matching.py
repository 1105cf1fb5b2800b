"""Fits the labels to a model's own classes."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from extractlab.data.dataset import Data, Names
from extractlab.data.names import LISTED, listed, positions
from extractlab.data.tables.text_columns import refuse_texts_as_labels
from extractlab.errors import InputError
from extractlab.rows.spellings import number_in

# A sample can miss a class or two. Labels that run without a gap and then stop at this share of the model's
# classes, or earlier, belong to another task.
SHORT_SHARE = 0.75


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
    elif (
        None in found
        and class_names
        and not numbered
        and (own or any(number_in(each) is not None for each in class_names))
    ):
        unknown = [text for text, k in zip(texts, found, strict=True) if k is None]
        refuse_texts_as_labels(unknown, name)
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
    if len(absent := sorted(set(range(classes)) - set(outputs))) > LISTED:
        notes.append(f"The rows have only {classes - len(absent):,} of the model's {classes:,} classes.")
    elif absent:
        shown = listed(names[k] if names else k for k in absent)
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
    refuse_texts_as_labels(own or (), name)
    raise InputError(
        f"{name} has {len(own or present):,} classes ({listed(own or present)}), "
        f"but the model has {classes}. Check --target, and that the model and the data belong together. "
        f"Label k stands for the model's output k, from 0 to {classes - 1}."
    )
