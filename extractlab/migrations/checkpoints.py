"""Reads what an extraction's checkpoint without an `end_reason` says of how it ended."""

from collections.abc import Mapping
from typing import Any

# Such a file holds a sentence under `obstacle`. Only these two matter to a later run.
_END_REASONS = {
    "the oracle's answers near the boundary are noisy": "noisy_boundary",
    "the boundary is curved, so the victim is not a ReLU network of a size that can be read": (
        "curved_boundary"
    ),
}


def stored_end_reason(notes: Mapping[str, Any]) -> str | None:
    """The value of the `EndReason` in a checkpoint's notes, in either format."""
    return notes.get("end_reason") or _END_REASONS.get(notes.get("obstacle", ""))
