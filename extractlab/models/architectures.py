"""Gives a state dict its architecture: the one that --arch names, or the one that its keys show."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.checkpoints import Checkpoint, bare
from extractlab.models.core import Core, first_line
from extractlab.models.layers import activation_named, chain_core, precision_of, read_mlp
from extractlab.models.linear import ARCH_HINT
from extractlab.models.objects import HALF_NOTE, module_core, unwrapped
from extractlab.models.options import ModelOptions
from extractlab.models.portable import importable
from extractlab.models.recognition import cifar_resnet
from extractlab.seeds import seeded

_HEAD = re.compile(r"(^|\.)(fc|head|classifier(\.\d+)?)\.weight$")
_CLASS_COUNTS = ("num_classes", "n_classes", "classes")


def checkpoint_core(checkpoint: Checkpoint, options: ModelOptions, path: Path) -> Core:
    tensors, arch = checkpoint.tensors, options.arch
    if arch == "mlp" or (arch is None and all(tensor.ndim <= 2 for tensor in tensors.values())):
        core = _mlp_core(checkpoint, options.activation, path)
    else:
        if arch and ":" in arch:
            core = module_core(_filled(_from_factory(arch, tensors), tensors, arch, path), arch)
            core = replace(core, arch=arch)
        else:
            core = _convolutional_core(tensors, arch, path)
        if options.activation and not isinstance(activation_named(options.activation), nn.ReLU):
            raise InputError(
                f"--activation is for an MLP, and {path} is read as {core.kind}. "
                "Leave it out, and set the activation in a factory: --arch package.module:factory."
            )
    halves = any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors.values())
    return replace(core, notes=(*checkpoint.notes, *core.notes, *([HALF_NOTE] if halves else [])))


def _mlp_core(checkpoint: Checkpoint, name: str | None, path: Path) -> Core:
    activation = activation_named(name or "relu")
    network, notes = read_mlp(checkpoint.tensors, checkpoint.ordered, activation, path)
    if len(network) > 1:
        assumed = "A state dict does not record its activation, so ReLU was assumed."
        notes.insert(0, assumed if name is None else f"Its activation is {activation}, as given.")
    return chain_core(network, tuple(notes))


def _convolutional_core(tensors: Mapping[str, Tensor], arch: str | None, path: Path) -> Core:
    if (found := cifar_resnet(tensors)) and arch in (None, f"resnet{found.depth}"):
        name = f"a CIFAR ResNet-{found.depth}"
        note = (
            f"Its keys are those of {name}. A state dict does not record its activation, so ReLU was assumed."
        )
        return Core(
            _filled(found.network, found.tensors, name, path),
            name,
            precision_of(tensors),
            takes=(found.channels, None, None),
            usual=(found.channels, 32, 32),
            outputs="logits",
            notes=(note,),
        )
    if arch is None:
        odd = ", ".join([key for key, tensor in tensors.items() if tensor.ndim > 2][:3])
        raise InputError(f"{path} is not a plain MLP or a CIFAR ResNet: it holds {odd}. {ARCH_HINT}")
    if found and re.fullmatch(r"resnet\d+", arch):
        raise InputError(
            f"The weights in {path} do not fit the architecture, {arch}: they are those of a CIFAR "
            f"ResNet-{found.depth}. Leave out --arch."
        )
    from torchvision import models  # slow to import

    # Its detection and segmentation models are not classifiers, and would download a backbone.
    if arch.lower() not in models.list_models(module=models):
        raise InputError(f"torchvision has no classifier named {arch!r}. {ARCH_HINT}")
    settings: dict[str, object] = {"num_classes": _classes(tensors) or 1000}
    if arch.lower() in ("googlenet", "inception_v3"):
        settings |= {"init_weights": False, "aux_logits": any("aux" in key.lower() for key in tensors)}
    with seeded(0, "weights"):
        network = _filled(models.get_model(arch, **settings), tensors, arch, path)
    return Core(
        network,
        f"torchvision's {arch}",
        precision_of(tensors),
        takes=(3, None, None),
        usual=(3, 224, 224),
        outputs="logits",
        arch=arch,
    )


def _classes(tensors: Mapping[str, Tensor]) -> int | None:
    """The outputs of the last layer."""
    weights = [key for key, tensor in tensors.items() if tensor.ndim > 1 and "aux" not in key.lower()]
    heads = sorted(filter(_HEAD.search, weights)) or weights
    return len(tensors[heads[-1]]) if heads else None


def _from_factory(arch: str, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Called without arguments, or with the class count if it takes one and does not fit without."""
    location, _, attribute = arch.rpartition(":")
    file = Path(location)
    folder, name = (file.parent, file.stem) if file.suffix == ".py" else (Path(), location)
    try:
        with importable(folder), seeded(0, "weights"), warnings.catch_warnings(action="ignore"):
            factory: Callable[..., object] = getattr(import_module(name), attribute)
            if isinstance(factory, nn.Module):
                raise TypeError("it is a module, not a function or class that builds one")
            parameters = inspect.signature(factory).parameters
            count = next((key for key in _CLASS_COUNTS if key in parameters), None)
            needed = count is not None and parameters[count].default is inspect.Parameter.empty
            network = None if needed else factory()
            if count and not (isinstance(network, nn.Module) and not _misfit(network, tensors)):
                network = factory(**{count: _classes(tensors)})
    except (Exception, SystemExit) as error:  # a script may parse the command line as it is imported
        raise InputError(
            f"--arch {arch} could not be built: {first_line(error)}. Name a function or class that needs no "
            "arguments, in a module that is installed or in the working folder."
        ) from error
    if not isinstance(network, nn.Module):
        raise InputError(f"--arch {arch} returns {type(network).__name__}. It must return a torch.nn.Module.")
    return unwrapped(network)


def _aligned(network: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`tensors` under the network's keys. A wrapper, such as Lightning's, gives all of them a prefix."""
    own = {bare(key): key for key in network.state_dict()}
    stripped = dict(tensors)
    while not own.keys() & stripped.keys():
        if len({key.partition(".")[0] for key in stripped}) != 1 or not all("." in key for key in stripped):
            return dict(tensors)
        stripped = {key.partition(".")[2]: tensor for key, tensor in stripped.items()}
    return {own.get(key, key): tensor for key, tensor in stripped.items()}


def _misfit(network: nn.Module, tensors: Mapping[str, Tensor]) -> str:
    """How the weights differ from the network's. Empty if they fit."""
    own, given = network.state_dict(), _aligned(network, tensors)
    differences = {
        "missing": [key for key in own if key not in given and not key.endswith("num_batches_tracked")],
        "left over": [key for key in given if key not in own],
        "of another shape": [
            f"{key}, which is {tuple(given[key].shape)} and not {tuple(tensor.shape)}"
            for key, tensor in own.items()
            if key in given and not nn.parameter.is_lazy(tensor) and given[key].shape != tensor.shape
        ],
    }
    return "; ".join(f"{len(keys)} {how}, such as {keys[0]}" for how, keys in differences.items() if keys)


def _filled(network: nn.Module, tensors: Mapping[str, Tensor], arch: str, path: Path) -> nn.Module:
    if misfit := _misfit(network, tensors):
        raise InputError(f"The weights in {path} do not fit the architecture, {arch}: {misfit}. {ARCH_HINT}")
    network.to(precision_of(tensors)).load_state_dict(_aligned(network, tensors), strict=False)
    return network.eval().requires_grad_(False)
