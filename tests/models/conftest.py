import sys
from importlib import import_module
from pathlib import Path

import pytest

from extractlab.models.formats.registry import MODEL_FORMATS


@pytest.fixture
def register(monkeypatch):
    """`register(model_format)` adds a format until the test ends."""
    monkeypatch.setattr(MODEL_FORMATS, "_members", dict(MODEL_FORMATS))
    return MODEL_FORMATS.register


@pytest.fixture
def toy(register, monkeypatch):
    """The module of the toy format, which is registered, and which no other process can import."""
    with monkeypatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent)
        module = import_module("toy_format")
    register(module.TOY_FORMAT)
    yield module
    del sys.modules["toy_format"]
