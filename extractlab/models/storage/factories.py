"""An architecture that is the user's own code. Its source travels with its name, and runs only if trusted."""

import ast
import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import decode_source, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.architectures.named import bare_key, factory_network
from extractlab.models.formats.interface import (
    Unstorable,
)
from extractlab.models.formats.torch_module import from_module
from extractlab.models.portable import own_modules
from extractlab.models.storage.records import StoredRecord
from extractlab.models.storage.trust import check_trusted, note_trusted
from extractlab.scratch import scratch_folder


class StoredFactory(StoredRecord):
    """A user's factory in a manifest: its name, and the source code that it needs."""

    factory: Annotated[str, Field(pattern=r"^[\w-]+(\.[\w-]+)*:\w+$")]
    keys: tuple[str, ...]  # in their order, which shows the last layer and which safetensors does not keep
    # The source of the modules that it imports and that no installed package holds, by file name.
    code: dict[Annotated[str, Field(pattern=r"^[\w-]+(/[\w-]+)*\.py$")], str]

    @property
    def digest(self) -> str:
        """The hash of its name and code, by which it is trusted."""
        return hashlib.sha256(json.dumps([self.factory, self.code], sort_keys=True).encode()).hexdigest()


def describe_factory(arch: str, module: nn.Module) -> StoredFactory:
    """The record of the factory `arch`. The user named it and it has run, so its code is noted as trusted."""
    location, _, attribute = arch.rpartition(":")
    name = Path(location).stem if location.endswith(".py") else location
    if name == "__main__":
        raise Unstorable("its factory is in the running script, which no server can import")
    factory = StoredFactory(
        factory=f"{name}:{attribute}", keys=tuple(module.state_dict()), code=_sources(name)
    )
    note_trusted(factory.digest, factory.factory)
    return factory


def build_factory(factory: StoredFactory, tensors: Mapping[str, Tensor]) -> nn.Module:
    """The stored factory's network with `tensors` as its weights, if this user trusts that very code."""
    check_trusted(factory.digest, f"built by {factory.factory}, which is code")
    weights = {bare_key(key): tensors[key] for key in factory.keys}
    name, _, attribute = factory.factory.partition(":")
    with scratch_folder("code") as folder, _set_aside(factory.code):
        for file, source in factory.code.items():
            (path := Path(folder, file)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source, encoding="utf-8")
        arch = f"{folder}/{name}.py:{attribute}"  # in this form, the working folder cannot come first
        try:
            return from_module(factory_network(arch, weights, Path("the bundle"))).module
        except InputError as error:
            raise InputError(str(error).replace(arch, factory.factory)) from error


@contextmanager
def _set_aside(code: Mapping[str, str]) -> Iterator[None]:
    """Hide imported modules of the same names as `code` in the block, so they are not used or replaced."""
    packages = {Path(file).parts[0].removesuffix(".py") for file in code}

    def removed() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in packages}

    earlier = removed()
    try:
        yield
    finally:
        removed()
        sys.modules.update(earlier)


def _sources(name: str) -> dict[str, str]:
    unread = {module.__name__: module for module in own_modules()}
    wanted, code = [name], {}
    while wanted:
        if parent := (name := wanted.pop()).rpartition(".")[0]:
            wanted.append(parent)
        if (module := unread.pop(name, None)) is not None:
            source = decode_source(Path(str(module.__file__)).read_bytes())
            code[name.replace(".", "/") + ("/__init__.py" if hasattr(module, "__path__") else ".py")] = source
            wanted += _imports(source, module.__package__)
    return code


def _imports(source: str, package: str | None) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".") if package else ()):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)
