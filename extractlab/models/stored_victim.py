"""A victim with its preprocessing, as a record and files that need no pickle."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.adapter import Adapter
from extractlab.models.architectures import checkpoint_core
from extractlab.models.checkpoints import Checkpoint
from extractlab.models.core import Core, first_line
from extractlab.models.estimators import scorer_chain
from extractlab.models.image import Image
from extractlab.models.onnx_models import onnx_bytes, reopen_onnx
from extractlab.models.options import ModelOptions, Outputs
from extractlab.models.portable import Reopened, UserCode
from extractlab.models.preprocessing import Form, Preprocess
from extractlab.models.records import Record, Size, Unstorable, pack, unpack
from extractlab.models.storability import check_same_answers, refusal
from extractlab.models.stored_factory import Factory, build_factory, describe_factory
from extractlab.models.stored_layers import Layers, build_layers, describe_layers
from extractlab.models.victim import Victim

WEIGHTS_FILE, ONNX_FILE = "victim.safetensors", "victim.onnx"


class Torchvision(Record):
    torchvision: Annotated[str, Field(pattern=r"^\w+$")]


Architecture = Layers | Torchvision | Factory | Literal["onnx"]


class Preprocessing(Record):
    """All that an Adapter does around its model. The mean and the deviation are among the weights."""

    shape: tuple[Size, ...]  # in which the model takes a row
    image: Image | None
    layout: Literal["CHW", "HWC"] | None
    scale: PositiveFloat
    dtype: Literal["float16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64"]
    least_rows: Annotated[NonNegativeInt, Field(le=2**16)]
    most_rows: Size
    outputs: Outputs
    swaps: bool


class StoredVictim(Record):
    name: str
    kind: str
    input_dim: Size
    classes: Size
    class_names: tuple[str, ...] | None
    feature_names: tuple[str, ...] | None
    preprocessing: Preprocessing | None  # None: the network takes raw rows and gives logits
    architecture: Architecture


def store_victim(victim: Victim, rows: Tensor | None = None) -> tuple[StoredVictim, dict[str, bytes]]:
    """Its record and files, once they have been read back and found to answer as it does, also on `rows`."""
    try:
        stored, files = _stored(victim)
        check_same_answers(victim, restore_victim(stored, files), rows)
    except Exception as error:  # the user's own code runs here, and may raise anything
        raise refusal(victim, str(error) if isinstance(error, InputError) else first_line(error)) from error
    return stored, files


def _stored(victim: Victim) -> tuple[StoredVictim, dict[str, bytes]]:
    adapter = victim.network if isinstance(victim.network, Adapter) else None
    model, arch = (adapter.model, adapter.arch) if adapter else (victim.network, None)
    inner = model.inner if isinstance(model, UserCode) else model
    module = inner if isinstance(inner, nn.Module) else scorer_chain(inner)
    if module is None:
        raise Unstorable("only Python can run it")
    tensors = {f"model.{key}": tensor for key, tensor in module.state_dict().items()}
    files: dict[str, bytes] = {}
    architecture: Architecture
    if (graph := onnx_bytes(module)) is not None:
        architecture, files[ONNX_FILE] = "onnx", graph
    elif isinstance(module, Reopened):
        raise Unstorable("reading its file can run code")
    elif arch:
        architecture = describe_factory(arch, module) if ":" in arch else Torchvision(torchvision=arch)
    else:
        architecture = describe_layers(module)
    steps = None
    if adapter is not None:
        steps = _preprocessing(adapter, adapter.outputs if module is inner else "logits")
        tensors |= {"input.mean": adapter.preprocess.mean, "input.std": adapter.preprocess.std}
    stored = StoredVictim(
        name=victim.name.encode(errors="replace").decode(),  # a file's name need not be valid text
        kind=victim.kind.rpartition("/")[2],  # without the folder of a factory
        input_dim=victim.input_dim,
        classes=victim.classes,
        class_names=victim.class_names,
        feature_names=victim.feature_names,
        preprocessing=steps,
        architecture=architecture,
    )
    return stored, {WEIGHTS_FILE: pack(tensors), **files}


def _preprocessing(adapter: Adapter, outputs: Outputs) -> Preprocessing:
    form = adapter.preprocess.form
    return Preprocessing.model_validate(
        {
            "shape": form.shape,
            "image": form.stored,
            "layout": form.layout,
            "scale": adapter.preprocess.scale,
            "dtype": str(adapter.input_dtype).removeprefix("torch."),
            "least_rows": adapter.least_rows,
            "most_rows": adapter.batch_rows,
            "outputs": outputs,
            "swaps": adapter.swaps,
        }
    )


def restore_victim(stored: StoredVictim, files: Mapping[str, bytes]) -> Victim:
    architecture, weights = stored.architecture, unpack(files[WEIGHTS_FILE], "model.")
    if isinstance(architecture, Layers):
        network = build_layers(architecture, weights)
    elif isinstance(architecture, Factory):
        network = build_factory(architecture, weights)
    elif isinstance(architecture, Torchvision):
        options = ModelOptions(arch=architecture.torchvision)
        network = checkpoint_core(Checkpoint(weights, ordered=False), options, Path(WEIGHTS_FILE)).module
    else:
        network = reopen_onnx(files[ONNX_FILE])
    if (steps := stored.preprocessing) is not None:
        network = _adapter(network, steps, stored.input_dim, unpack(files[WEIGHTS_FILE], "input."))
    victim = Victim(
        network,
        stored.name,
        input_dim=stored.input_dim,
        classes=stored.classes,
        outputs=steps.outputs if steps else "logits",
        class_names=stored.class_names,
        feature_names=stored.feature_names,
        kind=stored.kind,
    )
    blank = torch.zeros(1, stored.input_dim)  # which a graph or a user's code may refuse, and layers never
    if isinstance(architecture, Layers) and victim.logits(blank).shape != (1, stored.classes):
        raise ValueError(f"the victim does not have {stored.classes} classes")
    return victim


def _adapter(model: nn.Module, steps: Preprocessing, width: int, statistics: Mapping[str, Tensor]) -> Adapter:
    if math.prod(steps.shape) != width or (steps.image and steps.image.size != width):
        raise ValueError(f"the preprocessing is not for rows of {width} values")
    options = ModelOptions(mean=tuple(statistics["mean"].tolist()), std=tuple(statistics["std"].tolist()))
    core = Core(
        model, "", getattr(torch, steps.dtype), least_rows=steps.least_rows, most_rows=steps.most_rows
    )
    adapter = Adapter(core, Preprocess(Form(steps.shape, steps.image, steps.layout), steps.scale, options))
    adapter.outputs, adapter.swaps = steps.outputs, steps.swaps
    return adapter
