"""Reads format 1 of findings.json, which had other fields for each kind of page."""

from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter

from extractlab.defenses.diagnosis import Diagnosis
from extractlab.evaluation.result import Result

_EXTRACTION = "cryptanalytic"  # the only attack that recovered weights
_RENAMED = {
    "kind": "page",
    "victim": "model",
    "splits": "data",
    "picky": "random_from_columns",
    "doubts": "warnings",
}


def migrate(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of format 1 as those of `Findings`. Any that it no longer has are left for it to ignore."""
    fields = {_RENAMED.get(name, name): value for name, value in stored.items()}
    fields["results"] = [asdict(Result.from_row(row)) for row in stored["rows"]]
    for old, new in (("copy", "copies"), ("untested", "untested")):
        fields[new] = {_EXTRACTION: stored[old]} if stored.get(old) else {}
    match stored["kind"]:
        case "audit":
            fields["thorough"] = len({row["attack"] for row in stored["rows"]} - {_EXTRACTION}) > 2
            step = {"epsilon": stored["epsilon"], "relative_error": stored["epsilon_error"]}
            found = stored["diagnosis"] and TypeAdapter(Diagnosis).validate_python(stored["diagnosis"])
            fields["diagnosis"] = {"diagnosis": found and found.to_json(), "calibration": step}
        case "endpoint":
            fields["traffic"] = {name: stored[name] for name in ("url", "counts", "max_queries", "refusal")}
            fields["data"] = {name: stored[name] for name in ("from_test", "commonest_class")}
            fields["data"]["name"] = stored["data_name"]
        case "distillation":
            fields["data"] = {"evaluation": stored["evaluation_rows"]}
    return fields
