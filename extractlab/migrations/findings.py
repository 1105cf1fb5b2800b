"""Reads formats 1 and 2 of findings.json."""

import re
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


def migrated(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of any format as those of `Findings`. It ignores any that it does not have."""
    if "page" not in fields:
        return _from_1(fields)
    return _from_2(fields) if (prices := fields["price_list"]) and "settings" not in prices else fields


def _from_2(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 2 had three fixed servings, and its advice took "not reached" for evidence."""
    prices = fields["price_list"]
    with_labels = [each for each in prices["servings"] if each in ("probabilities", "ads-c")]
    for point in prices["points"]:
        point["also_against"] = with_labels if point["serving"] == "labels" else []
    prices["settings"] = {"ads-c": f"ADS-C at strength {prices['strength']:g}"} if prices["strength"] else {}
    prices["is_endpoint"] = fields["page"] == "endpoint"
    if (folder := prices["bundle"]) and (found := re.search(r"and serves ([\w-]+)", fields["bundle"])):
        serving = found[1].lower()
        prices["bundles"] = {serving: folder}
        fields["bundle"] = (
            f"The folder {folder} has an earlier version's bundle, which serves {serving} and carries no "
            "limit. Run the same audit again for a bundle and commands that follow this advice."
        )
    return fields


def _from_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had other fields for each kind of page, and no price list."""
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
