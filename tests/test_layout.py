"""What keeps the package easy to find one's way in."""

import ast
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "extractlab"


def test_no_type_name_is_defined_twice():
    """Classes and type aliases, such as `Box = tuple[float, float]`, but not type variables."""
    homes = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            match node:
                case ast.ClassDef(name=name):
                    homes[name].append(path.name)
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.Subscript() | ast.BinOp()):
                    homes[name] += [] if name.isupper() else [path.name]
    assert len(homes) > 100
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
