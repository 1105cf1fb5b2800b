"""Turns a model file, or a model in memory, into a Victim."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from extractlab.errors import InputError
from extractlab.models.architectures import checkpoint_core
from extractlab.models.assembly import assemble
from extractlab.models.checkpoints import Checkpoint, find_weights, load_torch, missing_code, read_safetensors
from extractlab.models.core import Core, Sample
from extractlab.models.estimators import estimator_core, is_estimator
from extractlab.models.files import SAVE_HINT, file_kind, reading, untrusted
from extractlab.models.graphs import is_program, program_core, script_core, stored_form
from extractlab.models.image import Pixels
from extractlab.models.layers import chain_core, read_mlp
from extractlab.models.mlp import layer_widths, rectifier
from extractlab.models.objects import copied, function_cores, module_cores, unwrapped
from extractlab.models.onnx_models import onnx_core
from extractlab.models.options import ModelOptions
from extractlab.models.portable import importable
from extractlab.models.saving import MODEL_FORMAT, load_network
from extractlab.models.victim import Victim
from extractlab.storage import check_version

# Not on skops' list. They hold an MLPClassifier's training state, which prediction never calls.
_INERT_TYPES = {f"sklearn.neural_network._stochastic_optimizers.{name}Optimizer" for name in ("Adam", "SGD")}
_EXPORT_HINT = "Otherwise give its state dict with --arch, or export it to ONNX."
_DEFAULTS = ModelOptions()


def load_victim(
    path: Path, options: ModelOptions = _DEFAULTS, sample: Sample | None = None, name: str | None = None
) -> Victim:
    """The model in a file, fitted to rows like `sample`."""
    return assemble(_file_cores(path, options), name or path.name, options, sample)


def wrap_victim(model: object, options: ModelOptions = _DEFAULTS, sample: Sample | None = None) -> Victim:
    """A module, an estimator, a function, an exported program or a state dict. `model` is left unchanged."""
    name = getattr(model, "__name__", type(model).__name__)
    return assemble(_object_cores(model, options, Path(name)), name, options, sample)


def _file_cores(path: Path, options: ModelOptions) -> list[Core]:
    kind, trusted = file_kind(path), options.trust_pickle
    if kind == "safetensors":
        checkpoint = read_safetensors(path)
        if checkpoint.metadata.get("producer") != "extractlab":
            return [checkpoint_core(checkpoint, options, path)]
        cores = [_own_core(checkpoint, path)]
    elif kind == "onnx":
        with reading(path, "an ONNX model that ONNX Runtime can run"):
            cores = [onnx_core(path)]
    elif kind in ("export", "script"):
        what = "a torch.export file" if kind == "export" else "a TorchScript file"
        if not trusted:
            raise untrusted(path, what, _EXPORT_HINT)
        with reading(path, f"{what} that this PyTorch reads"):
            cores = [(program_core if kind == "export" else script_core)(path.read_bytes())]
    else:
        with importable(Path()) if trusted else nullcontext():
            model = {"checkpoint": load_torch, "skops": _load_skops, "pickle": _unpickle}[kind](path, trusted)
        if kind == "checkpoint" and not (callable(model) or is_estimator(model)):
            model = find_weights(model, path)
        return _object_cores(model, options, path)
    return _complete(cores, options)


def _object_cores(model: object, options: ModelOptions, path: Path) -> list[Core]:
    if isinstance(model, Mapping):
        estimators = [item for item in model.values() if is_estimator(item)]
        if estimators:
            raise InputError(f"{path} is a dictionary of estimators. Save one Pipeline of all the steps.")
        model = find_weights(model, path)
    if isinstance(model, Checkpoint):
        return [checkpoint_core(model, options, path)]
    if getattr(model, "__name__", None) == "predict_proba" and is_estimator(
        owner := getattr(model, "__self__", None)
    ):
        model = owner  # which also knows the names of its classes and features
    if isinstance(model, nn.Module):
        model = unwrapped(model)
    if isinstance(model, torch.jit.ScriptModule):
        cores = [script_core(stored_form(model))]
    elif is_program(model):
        with reading(path, "a program that can be saved"):
            cores = [program_core(stored_form(model))]
    elif isinstance(model, nn.Module):
        cores = module_cores(copied(model))
    elif is_estimator(model):
        cores = [estimator_core(model)]
    elif callable(model) and not isinstance(model, type):
        cores = function_cores(model)
    else:
        raise InputError(
            f"The model is a {type(model).__name__}. Give a torch.nn.Module, a fitted scikit-learn "
            "classifier, a function from rows to scores, a file or an MLflow URI."
        )
    return _complete(cores, options)


def _complete(cores: list[Core], options: ModelOptions) -> list[Core]:
    """A model that is more than a state dict has its own architecture."""
    given = [f"--{name}" for name in ("arch", "activation") if getattr(options, name) is not None]
    notes = [f"The model has its own architecture, so {name} was not used." for name in given]
    return [replace(core, notes=(*core.notes, *notes)) for core in cores]


def _own_core(checkpoint: Checkpoint, path: Path) -> Core:
    """A copy from `extract`, or a network from a sweep. Both take raw rows."""
    if "blueprint" in checkpoint.metadata:
        network = load_network(path).requires_grad_(False)
        picture = next((layer.image for layer in network.modules() if isinstance(layer, Pixels)), None)
        return Core(
            network,
            f"extractlab's {checkpoint.metadata['blueprint']}",
            torch.float64,
            takes=(picture.size,) if picture else layer_widths(network)[:1],
            outputs="logits",
            raw=True,
            picture=picture,
        )
    with reading(path, "extractlab's"):
        version, slope = int(checkpoint.metadata["format_version"]), float(checkpoint.metadata["slope"])
    check_version(path, version, MODEL_FORMAT)
    return replace(chain_core(read_mlp(checkpoint.tensors, False, rectifier(slope), path)[0]), raw=True)


def _load_skops(path: Path, trust_pickle: bool) -> object:
    """An MLflow model lists types to trust, but that list comes with the file, so it is not consulted."""
    if not find_spec("skops"):
        raise InputError(f"{path} needs skops. Install it with: pip install skops")
    from skops import io

    with reading(path, "a skops file"), warnings.catch_warnings(action="ignore"):
        needed = io.get_untrusted_types(file=path)
        if (unknown := sorted(set(needed) - _INERT_TYPES)) and not trust_pickle:
            what = f"a skops file with types that skops does not vouch for ({', '.join(unknown[:3])})"
            raise untrusted(path, what, "Otherwise export it to ONNX.")
        return io.load(path, trusted=needed)


def _unpickle(path: Path, trust_pickle: bool) -> object:
    if not trust_pickle:
        raise untrusted(path, "a pickle", f"Otherwise use skops or ONNX, or for PyTorch: {SAVE_HINT}")
    import joblib

    with reading(path, "a pickle"):
        try:
            return joblib.load(path)
        except (ImportError, AttributeError) as error:
            raise missing_code(path, error) from error
