"""An attack whose code has changed must get a new version, or stored results stand in for its new ones.

versions.json has each attack's version, and a hash of the code that it had then. If a test here fails, raise
`version` in the attack's class, unless its copies cannot have changed. Then run this file with Python.
"""

import ast
import hashlib
import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from extractlab.attacks.registry import ATTACKS

RECORD = Path(__file__).with_name("versions.json")
FOLLOWED = (
    "extractlab.attacks.",
    "extractlab.models.descent",
    "extractlab.models.joint_training",
    "extractlab.models.training",
    "extractlab.targets.random_inputs",
)
SHARED = ("extractlab.attacks.variations", "extractlab.evaluation.threshold")  # curves add them to an attack


@cache
def source(module):
    """A module's code, and the modules that it imports."""
    text = Path(find_spec(module).origin).read_text(encoding="utf-8")
    imported = (node.module for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom))
    return text, {each for each in imported if each.startswith(FOLLOWED)}


def fingerprint(kind):
    seen, waiting = set(), {kind.__module__, *SHARED}
    while waiting:
        seen.add(module := waiting.pop())
        waiting |= source(module)[1] - seen
    return hashlib.sha256("".join(source(each)[0] for each in sorted(seen)).encode()).hexdigest()[:12]


def versions():
    return {name: f"{kind.version} {fingerprint(kind)}" for name, kind in ATTACKS.items()}


def test_no_attack_has_changed_since_its_version_was_recorded():
    assert versions() == json.loads(RECORD.read_text()), __doc__


if __name__ == "__main__":
    RECORD.write_text(json.dumps(versions(), indent=2) + "\n")
