"""Reads a sweep file, and says all that is wrong with it in one message."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from extractlab.errors import InputError
from extractlab.tune.spec import ExtractionSweep


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]} is given twice")
        return super().construct_mapping(node, deep)


def read_spec(path: Path) -> ExtractionSweep:
    try:
        fields = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise InputError(f"Cannot read the sweep file {path}: {error.strerror}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(fields, dict):
        raise InputError(f"{path} must hold the keys {', '.join(ExtractionSweep.model_fields)}.")
    try:
        return ExtractionSweep.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"In {path}: {' '.join(map(_problem, error.errors()))}") from error


def _problem(error: ErrorDetails) -> str:
    place = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"{place} is missing."
    if error["type"] == "model_type":
        return f"{place} must hold keys and their values."
    if error["type"] != "extra_forbidden":
        return f"{place}: {error['msg'].removeprefix('Value error, ')}."
    *parents, key = error["loc"]
    section: Any = ExtractionSweep
    for parent in parents:
        section = section.model_fields[parent].annotation
    (nearest,) = get_close_matches(str(key), section.model_fields, n=1, cutoff=0)
    return f"{place} is not a valid key; the nearest is {nearest}."
