"""The architectures that --arch names, a torchvision model or a user's factory, filled with given weights."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from extractlab.errors import InputError
from extractlab.models.architectures.mlp_weights import ARCH_HINT, precision_of
from extractlab.models.files import first_line
from extractlab.models.portable import importable
from extractlab.seeds import seeded

_HEAD = re.compile(r"(^|\.)(fc|head|classifier(\.\d+)?)\.weight$")
_CLASS_COUNTS = ("num_classes", "n_classes", "classes")
_WRAPPERS = ("module", "_orig_mod")


def bare_key(key: str) -> str:
    """A state dict's key, without what DataParallel and torch.compile add to it."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside whatever torch.compile, weight averaging and the parallel wrappers put around it."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel | AveragedModel):
        return unwrapped(module.module)
    inner = getattr(module, "_orig_mod", None)
    return unwrapped(inner) if isinstance(inner, nn.Module) else module


def is_factory(arch: str) -> bool:
    """Whether `arch` is package.module:factory or file.py:factory, rather than a torchvision name."""
    return ":" in arch


def torchvision_network(arch: str, tensors: Mapping[str, Tensor], path: Path) -> nn.Module:
    """torchvision's classifier `arch`, with the weights from the file `path`. Nothing is downloaded."""
    from torchvision import models  # slow to import

    # Its detection and segmentation models are not classifiers, and would download a backbone.
    if arch.lower() not in models.list_models(module=models):
        raise InputError(f"torchvision has no classifier named {arch!r}. {ARCH_HINT}")
    settings: dict[str, object] = {"num_classes": _classes(tensors) or 1000}
    if arch.lower() in ("googlenet", "inception_v3"):
        settings |= {"init_weights": False, "aux_logits": any("aux" in key.lower() for key in tensors)}
    with seeded(0, "weights"):
        return with_weights(models.get_model(arch, **settings), tensors, arch, path)


def factory_network(arch: str, tensors: Mapping[str, Tensor], path: Path) -> nn.Module:
    """The module that the user's factory `arch` builds, with the weights from the file `path`."""
    return with_weights(_from_factory(arch, tensors), tensors, arch, path)


def with_weights(network: nn.Module, tensors: Mapping[str, Tensor], arch: str, path: Path) -> nn.Module:
    """`network`, filled with `tensors`, frozen and in eval mode. `arch` and `path` are for messages."""
    if misfit := _misfit(network, tensors):
        raise InputError(f"The weights in {path} do not fit the architecture, {arch}: {misfit}. {ARCH_HINT}")
    network.to(precision_of(tensors)).load_state_dict(_aligned(network, tensors), strict=False)
    return network.eval().requires_grad_(False)


def _classes(tensors: Mapping[str, Tensor]) -> int | None:
    """The number of classes: the outputs of the last layer."""
    weights = [key for key, tensor in tensors.items() if tensor.ndim > 1 and "aux" not in key.lower()]
    heads = sorted(filter(_HEAD.search, weights)) or weights
    return len(tensors[heads[-1]]) if heads else None


def _from_factory(arch: str, tensors: Mapping[str, Tensor]) -> nn.Module:
    """The factory's module, built without arguments, or with the class count if it does not fit without."""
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
    own = {bare_key(key): key for key in network.state_dict()}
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
