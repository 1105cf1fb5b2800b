"""Reads a sweep file and those that it extends, and says all that is wrong with them in one message."""

import re
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from extractlab.errors import InputError
from extractlab.text import decode
from extractlab.tune.distillation_spec import DistillationSweep
from extractlab.tune.extraction_spec import ExtractionSweep
from extractlab.tune.fields import Section, nearest

SweepSpec = ExtractionSweep | DistillationSweep
SweepFields = dict[str, Any]

KINDS: dict[str, type[SweepSpec]] = {"extraction": ExtractionSweep, "distillation": DistillationSweep}
EXTENDS = "extends"
# By section, the keys whose values are paths.
_PATH_KEYS = {
    "victim": ("model", "data"),
    "data": ("root", "file"),
    "teacher": ("model", "weights"),
    "proxy": ("weights",),
    "student": ("weights",),
}


def read_spec(path: Path) -> SweepSpec:
    """Read and validate the sweep file at `path`.

    Each relative path in the result starts at the folder of the file that gave it.
    """
    fields: SweepFields = {}
    for layer in _read_with_bases(path, ()).values():
        earlier, later = fields.get("grids"), layer.get("grids")
        fields |= layer
        if isinstance(earlier, list) and isinstance(later, list):
            fields["grids"] = earlier + later
    if isinstance(fields.get("kind"), str):
        fields["kind"] = fields["kind"].strip().lower()
    sweep = _spec_class(fields, path)
    try:
        return sweep.model_validate(fields)
    except ValidationError as error:
        problems = " ".join(_describe_error(each, sweep) for each in error.errors())
        raise InputError(f"In {path}: {problems}") from error


def _read_with_bases(path: Path, extending: tuple[Path, ...]) -> dict[Path, SweepFields]:
    """Return the keys of the file and of each file that it extends, bases first.

    A file that is reached twice counts where it came first. `extending` holds the files that led here.
    """
    fields = _load_mapping(path)
    if path.resolve() in extending:
        raise InputError(f"{path} extends itself, directly or through another file.")
    bases = fields.pop(EXTENDS, [])
    layers: dict[Path, SweepFields] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str):
            raise InputError(f"In {path}: {EXTENDS} must be a file name or a list of them.")
        layers |= _read_with_bases(path.parent / base, (*extending, path.resolve()))
    for name, keys in _PATH_KEYS.items():
        if isinstance(section := fields.get(name), dict):
            given = (key for key in keys if isinstance(section.get(key), str))
            fields[name] = section | {key: path.parent / Path(section[key]).expanduser() for key in given}
    if isinstance(backbone := fields.get("backbone"), str) and (path.parent / backbone).is_dir():
        fields["backbone"] = str(path.parent / backbone)  # anything else is a name on the hub
    return layers | {path.resolve(): fields}


class _KeyLoader(yaml.SafeLoader):
    """PyYAML's safe loader, which would keep the last of two equal keys. Keys become snake_case."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in mapping.value if isinstance(key, yaml.ScalarNode)):
            key.value = re.sub(r"[\s-]+", "_", key.value.lower())
            if key.value in seen:
                raise yaml.YAMLError(f"the key {key.value} on line {key.start_mark.line + 1} is given twice")
            seen.add(key.value)
        return mapping


def _load_mapping(path: Path) -> SweepFields:
    try:
        fields = yaml.load(decode(path.read_bytes(), path)[0], _KeyLoader)
    except OSError as error:
        raise InputError(f"Cannot read the sweep file {path}: {error.strerror}.") from error
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:  # a date that does not exist is a ValueError
        cause = " ".join(str(error).replace(' in "<unicode string>",', " at").split())
        raise InputError(f"{path} is not valid YAML: {cause}") from error
    if not isinstance(fields, dict):
        raise InputError(f"{path} must hold keys and their values, such as format_version and kind.")
    return fields


def _spec_class(fields: SweepFields, path: Path) -> type[SweepSpec]:
    """Return the model that validates the file's `kind` of sweep."""
    if "kind" not in fields:
        valid = {EXTENDS, *(key for sweep in KINDS.values() for key in sweep.model_fields)}
        typos = "".join(
            f" {key} is not a valid key; the nearest is {nearest(key, valid)}."
            for key in fields
            if key not in valid
        )
        raise InputError(f"In {path}: kind is missing. It is {' or '.join(KINDS)}.{typos}")
    if (kind := str(fields["kind"])) not in KINDS:
        raise InputError(f"In {path}: {kind} is not a kind of sweep; the nearest is {nearest(kind, KINDS)}.")
    return KINDS[kind]


def _describe_error(error: ErrorDetails, sweep: type[SweepSpec]) -> str:
    """Put one of pydantic's errors into a sentence, with the nearest valid key for an unknown one."""
    place = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"{place} is missing."
    if error["type"] == "model_type":
        return f"{place} must hold keys and their values."
    if error["type"] == "invalid_key":
        return f"{place} is not a valid key. In braces, a comma ends a value: write 0.5, not 0,5."
    if error["type"] != "extra_forbidden":
        message = error["msg"].removeprefix("Value error, ").removesuffix(".")
        return f"{place}: {message}." if place else f"{message}."
    *parents, key = error["loc"]
    section: type[Section] = sweep
    for parent in parents:
        if isinstance(parent, str):
            section = _section_in(section.model_fields[parent].annotation)
    valid = [*section.model_fields, *([] if parents else [EXTENDS])]
    return f"{place} is not a valid key; the nearest is {nearest(key, valid)}."


def _section_in(annotation: Any) -> type[Section]:
    """Return the section in an annotation such as `Section | None` or `list[Section]`."""
    return next(iter(get_args(annotation)), annotation)
