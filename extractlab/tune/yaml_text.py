"""Loads a sweep file with PyYAML, allowing for the ways in which people type keys and numbers.

PyYAML's dialect is part of the file format: `yes` is true, while `n` and `1e6` are text until a field that
wants a number converts them. Other libraries read these differently.
"""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from extractlab.errors import InputError
from extractlab.text import decode

_FREE_TEXT_KEY = "name"
_DECIMAL_COMMA = re.compile(r"[+-]?0,\d+([eE][+-]?\d+)?")  # 0,5 can be neither a list nor thousands
_NUMBER_WITH_COMMAS = re.compile(r"[+-]?\d+(,\d+)+(\.\d+)?([eE][+-]?\d+)?")
_LEADING_ZERO = re.compile(r"[+-]?0\d")


def load_yaml(path: Path) -> Any:
    """Return the document at `path`, with its keys in lower case and underscores between their words."""
    try:
        text, _ = decode(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"Cannot read the sweep file {path}: {error.strerror}.") from error
    try:
        return yaml.load(text.replace("\xa0", " "), _SweepLoader)  # copied text has no-break spaces
    except _CommaError as error:
        raise InputError(f"In {path}: {error}") from error
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).replace(' in "<unicode string>",', " at").split())
        raise InputError(f"{path} is not valid YAML: {cause}") from error


class _CommaError(Exception):
    """A number seems to hold a comma, and what YAML makes of it cannot be what was meant."""

    def __init__(self, *nodes: yaml.Node) -> None:
        super().__init__(
            f"line {nodes[0].start_mark.line + 1} has {','.join(node.value for node in nodes)}, which may be "
            "one number with a decimal comma or a thousands comma, or several. "
            "Write numbers as 0.5 or 10000, and a list as [1, 3], with spaces."
        )


class _SweepLoader(yaml.SafeLoader):
    """The safe loader, with each mapping's keys normalised and the commas in its numbers checked."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping = super().compose_mapping_node(anchor)
        for (_, value), (next_key, next_value) in pairwise(mapping.value):
            # YAML reads {strength: 1,5} as a strength of 1 and a key 5 without a value.
            if next_value.value == "" and _split_at_comma(value, next_key):
                raise _CommaError(value, next_key)
        seen = set()
        for key, value in mapping.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.YAMLError(f"the key on line {key.start_mark.line + 1} is not a word")
            key.value = re.sub(r"[\s-]+", "_", key.value.strip().lower())
            if key.value in seen:  # possibly in two spellings
                raise yaml.YAMLError(f"the key {key.value} is given twice")
            seen.add(key.value)
            if key.value != _FREE_TEXT_KEY:
                _read_commas(value.value if isinstance(value, yaml.SequenceNode) else [value])
        return mapping


def _read_commas(items: list[yaml.Node]) -> None:
    """Turn a scalar such as 0,5 into 0.5, in place. Refuse the scalar 1,5 and the list [10,000]."""
    for left, right in pairwise(items):
        # A list that is padded throughout, such as [01,02], is no number with a comma.
        if (
            _split_at_comma(left, right)
            and _LEADING_ZERO.match(right.value)
            and not _LEADING_ZERO.match(left.value)
        ):
            raise _CommaError(left, right)
    for item in items:
        if isinstance(item, yaml.ScalarNode) and _DECIMAL_COMMA.fullmatch(item.value):
            item.value = item.value.replace(",", ".")
        elif isinstance(item, yaml.ScalarNode) and _NUMBER_WITH_COMMAS.fullmatch(item.value):
            raise _CommaError(item)


def _split_at_comma(left: yaml.Node, right: yaml.Node) -> bool:
    """Return whether two neighbouring nodes were typed as digits, a comma and more digits."""
    plain = all(isinstance(node, yaml.ScalarNode) and not node.style for node in (left, right))
    touching = right.start_mark.index == left.end_mark.index + 1
    return plain and touching and bool(_NUMBER_WITH_COMMAS.fullmatch(f"{left.value},{right.value}"))
