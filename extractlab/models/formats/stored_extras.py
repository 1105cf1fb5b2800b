"""What a state dict holds beside a network: running averages, losses, counters and masks."""

import re
from collections.abc import Mapping

from torch import Tensor

from extractlab.models.architectures.named import bare_key

_WORDS = "ema|swa|averaged?|avg|shadow|polyak"
AVERAGE = re.compile(rf"_?(\w+_)?({_WORDS})\d*(_\w+)?", re.IGNORECASE)  # the name of an entry
_AVERAGE_WORD = re.compile(rf"(?<![a-z])({_WORDS})(?![a-z])", re.IGNORECASE)  # anywhere in a key
_LOSS = re.compile(r"(^|\.)_?(criterion|(\w+_)?loss(_\w+)?|\w*metrics?)\.")  # as Lightning stores them too
_COUNTERS = re.compile(  # of AveragedModel and its kin, of a training loop, and of the profiler thop
    r"n_averaged|initted|step|num_updates|epoch|global_step|(.+\.)?total_(ops|params)"
)
_SEPARATORS = re.compile(r"[._]")

Tensors = Mapping[str, Tensor]


def extra_keys(tensors: Tensors) -> list[str]:
    """The keys of a loss's weights, and of counters."""
    return [
        key
        for key, tensor in tensors.items()
        if tensor.ndim < 2 and (_COUNTERS.fullmatch(bare_key(key)) or _LOSS.search(key))
    ]


def with_masks_applied(tensors: Tensors) -> dict[str, Tensor]:
    """`tensors`, with each pair that torch.nn.utils.prune keeps replaced by the pruned weights."""
    merged = {}
    for key, tensor in tensors.items():
        name, _, ending = key.rpartition("_")
        whole, mask = tensors.get(f"{name}_orig"), tensors.get(f"{name}_mask")
        if (
            ending in ("orig", "mask")
            and whole is not None
            and mask is not None
            and whole.shape == mask.shape
        ):
            merged[name] = whole * mask
        else:
            merged[key] = tensor
    return merged


def by_first_name(tensors: Tensors) -> dict[str, dict[str, Tensor]]:
    """The parts of a state dict that have layers of their own, by the name that their keys start with."""
    parts: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        first, _, rest = name.partition(".")
        parts.setdefault(first, {})[rest] = tensor
    return {name: part for name, part in parts.items() if any(t.ndim > 1 for t in part.values())}


def beside_averages(tensors: Tensors, key: str) -> dict[str, Tensors]:
    """A state dict by its `key`, or its parts if it holds a network and running averages of that."""
    parts = by_first_name(tensors)
    shapes = {tuple(sorted(t.shape for t in part.values() if t.ndim > 1)) for part in parts.values()}
    averages = [name for name in parts if AVERAGE.fullmatch(name)]
    if len(parts) > 1 and len(shapes) == 1 and len(averages) >= len(parts) - 1:
        return {f"{key}/{name}": part for name, part in parts.items()}
    marked: dict[str, dict[str, Tensor]] = {}
    plain: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        word = _AVERAGE_WORD.search(name)
        (marked.setdefault(word[1].lower(), {}) if word else plain)[name] = tensor
    copies = {f"{key}/{word}": _as_copy(plain, part) for word, part in marked.items()}
    return {key: plain, **copies} if copies and all(copies.values()) else {key: tensors}


def _as_copy(plain: Tensors, marked: Tensors) -> dict[str, Tensor]:
    """The `plain` state dict with the values of its `marked` copy. Empty unless each layer has one.

    A copy's key is the plain one with a word such as "ema" added, and perhaps with other separators.
    """

    def letters(key: str) -> str:
        return _SEPARATORS.sub("", _AVERAGE_WORD.sub("", bare_key(key)))

    # Either side may have a prefix of its own, such as "model." beside "ema_model.".
    layers = [key for key, tensor in plain.items() if tensor.ndim > 1]
    start = layers[0].partition(".")[0] + "." if layers else ""
    shared = start if all(key.startswith(start) and key.count(".") > 1 for key in layers) else ""
    unused, copy = {letters(key): tensor for key, tensor in marked.items()}, dict(plain)
    for key in sorted(plain, key=len, reverse=True):
        own = letters(key.removeprefix(shared))
        fitting = [name for name in unused if name.endswith(own) and unused[name].shape == plain[key].shape]
        if fitting:
            copy[key] = unused.pop(min(fitting, key=len))
        elif key in layers:
            return {}
    return {} if not layers or any(tensor.numel() > 1 for tensor in unused.values()) else copy
