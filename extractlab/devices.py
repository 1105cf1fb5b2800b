"""Moving a value, with all the tensors inside it, to another device."""

import copy
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import torch

Value = TypeVar("Value")


def to_device(value: Value, device: torch.device | str) -> Value:
    """Move whatever has a `to` method, also inside dataclasses, tuples and lists. The rest stays as it is."""
    held: Any = value
    if hasattr(held, "to"):
        return held.to(device)
    if isinstance(held, tuple | list):
        items = [to_device(item, device) for item in held]
        held = held._make(items) if hasattr(held, "_make") else type(held)(items)
    elif is_dataclass(held):
        held = copy.copy(held)
        for field in fields(held):
            object.__setattr__(held, field.name, to_device(getattr(held, field.name), device))
    return held
