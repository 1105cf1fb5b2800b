"""YAML as people type it. What plain YAML would misread in silence is refused. It needs no PyTorch."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from extractlab.errors import InputError
from extractlab.text import decode

# In these lists [0,1] is two numbers. In others it may be a tenth, written with a decimal comma.
_WHOLE_LISTS = frozenset({"seeds", "balanced", "replicas", "growth_steps", "tail_steps", "max_queries"})
_PAIRS = frozenset({"bounds"})
_TEXTS = frozenset({"name"})
_WHOLE = re.compile(r"[+-]?\d+")
_FRACTION = re.compile(r"[+-]?0,\d+([eE][+-]?\d+)?")  # it can be neither a list nor thousands
_COMMA_NUMBER = re.compile(r"[+-]?\d+(,\d+)+(\.\d+)?([eE][+-]?\d+)?")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        for (_, value), (key, _) in pairwise(node.value):
            if _split_at_comma(value, key):
                raise _comma_error(value, f"{value.value},{key.value}")
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.YAMLError(f"the key on line {key.start_mark.line + 1} is not a word")
            key.value = re.sub(r"[\s-]+", "_", key.value.strip().lower())
            if key.value in seen:  # PyYAML would keep the last
                raise yaml.YAMLError(f"the key {key.value} is given twice")
            seen.add(key.value)
            if isinstance(value, yaml.SequenceNode):
                _check_list(key.value, value.value)
            if key.value not in _TEXTS:
                for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    _read_comma(item)
        return super().construct_mapping(node, deep)


def load_yaml(path: Path) -> Any:
    """Keys come in lower case, with underscores between their words."""
    try:
        text, _ = decode(path.read_bytes(), path)
        return yaml.load(text.replace("\xa0", " "), _Loader)  # text copied from a page has no-break spaces
    except OSError as error:
        raise InputError(f"Cannot read the sweep file {path}: {error.strerror}.") from error
    except _CommaError as error:
        raise InputError(f"In {path}: {error}") from error
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).replace(' in "<unicode string>",', " at").split())
        raise InputError(f"{path} is not valid YAML: {cause}") from error


class _CommaError(Exception):
    """A comma within a number, or so it seems."""


def _comma_error(node: yaml.Node, text: str) -> _CommaError:
    return _CommaError(
        f"line {node.start_mark.line + 1} has {text}, which may be one number with a decimal comma or a "
        "thousands comma, or several. Write numbers as 0.5 or 10000, and a list as [1, 3], with spaces."
    )


def _split_at_comma(left: yaml.Node, right: yaml.Node) -> bool:
    """Whether digits, a comma and more digits were read as two items."""
    plain = all(isinstance(node, yaml.ScalarNode) and not node.style for node in (left, right))
    touching = right.start_mark.index == left.end_mark.index + 1
    return plain and touching and bool(_WHOLE.fullmatch(left.value)) and right.value[:1].isdigit()


def _check_list(key: str, items: list[yaml.Node]) -> None:
    spaced = any(right.start_mark.index > left.end_mark.index + 1 for left, right in pairwise(items))
    has_point = any(isinstance(item.value, str) and "." in item.value for item in items)
    for left, right in pairwise(items):
        if not _split_at_comma(left, right):
            continue
        if key in _WHOLE_LISTS:
            doubtful = len(right.value) == 3 and (right.value[0] == "0" or key == "max_queries")
        else:
            doubtful = spaced or (
                key not in _PAIRS and not has_point and (len(items) == 2 or left.value == "0")
            )
        if doubtful:
            raise _comma_error(left, f"{left.value},{right.value}")


def _read_comma(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and _FRACTION.fullmatch(node.value):
        node.value = node.value.replace(",", ".")
    elif isinstance(node, yaml.ScalarNode) and _COMMA_NUMBER.fullmatch(node.value):
        raise _comma_error(node, node.value)
