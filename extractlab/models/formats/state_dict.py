"""State dicts: weights without an architecture, which --arch names or their keys show."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from extractlab.errors import InputError
from extractlab.models.architectures.mlp_weights import ARCH_HINT, activation_named, precision_of, read_mlp
from extractlab.models.architectures.named import (
    bare_key,
    factory_network,
    is_factory,
    torchvision_network,
    with_weights,
)
from extractlab.models.architectures.resnets import recognise_cifar_resnet
from extractlab.models.files import SAVE_HINT, check_size
from extractlab.models.formats.interface import (
    LoadedModel,
    ModelObject,
    ModelSource,
)
from extractlab.models.formats.scikit_learn import is_estimator
from extractlab.models.formats.stored_extras import (
    AVERAGE,
    beside_averages,
    by_first_name,
    extra_keys,
    with_masks_applied,
)
from extractlab.models.formats.torch_module import HALF_NOTE, NetworkFormat, from_chain, from_module
from extractlab.models.options import ModelOptions

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights")
_LONGEST_LIST = 100  # of state dicts. A longer one holds losses or the like


@dataclass(frozen=True)
class StateDict:
    """One model's weights, checked and without the prefixes of wrappers."""

    tensors: Mapping[str, Tensor]
    ordered: bool  # whether the file keeps the order in which the layers were defined
    notes: tuple[str, ...] = ()
    whole: Mapping[str, Tensor] | None = None  # as it was stored, for a factory that builds the extras too


class StateDictFormat(NetworkFormat):
    """A dictionary that is a state dict or holds one, in memory or out of a file."""

    name = "state-dict"
    uses_arch = True

    def recognises(self, source: ModelSource) -> bool:
        return isinstance(source, ModelObject) and isinstance(source.model, Mapping | StateDict)

    def load(self, source: ModelObject, options: ModelOptions) -> list[LoadedModel] | ModelObject:
        weights, path = source.model, source.origin
        if isinstance(weights, Mapping):
            if any(map(is_estimator, weights.values())):
                raise InputError(f"{path} is a dictionary of estimators. Save one Pipeline of all the steps.")
            weights = find_weights(weights, path, options.weights)
        if isinstance(weights, nn.Module):
            return ModelObject(weights, path)
        try:
            return [_with_architecture(weights, options, path)]
        except InputError as error:
            if weights.whole and options.arch and is_factory(options.arch):
                with suppress(InputError):
                    whole = StateDict(checked_tensors(weights.whole, path), weights.ordered)
                    return [_with_architecture(whole, options, path)]
            if len(parts := _networks_in(weights.tensors)) > 1 and _are_alike(parts.values()):
                listed = ", ".join(map(repr, parts))
                raise InputError(
                    f"{error} If one of its parts is the whole model, give --weights one of: {listed}."
                ) from error
            raise


def find_weights(loaded: object, path: Path, wanted: str | None = None) -> StateDict | nn.Module:
    """The model's weights in what a checkpoint held, or its whole module if the file was trusted.

    `wanted` is their key, as --weights gives it.
    """
    stored = _candidates(loaded, "")
    found: dict[str, Mapping[str, Tensor] | nn.Module] = {}
    for key, each in stored.items():
        found |= {key: each} if isinstance(each, nn.Module) else beside_averages(each, key)
    if not found:
        empty = isinstance(loaded, Mapping) and not loaded
        cause = "it is empty" if empty else "it is not a plain state dict, and has none inside"
        raise InputError(f"{path} holds no weights: {cause}. {SAVE_HINT}")
    usual = [key for name in _USUAL_KEYS for key in found if key.rpartition("/")[2] == name]
    plain = [key for key in found if not AVERAGE.fullmatch(key.rpartition("/")[2])]
    usual = usual or (plain if len(plain) == 1 else [])
    listed = ", ".join(repr(key.lstrip("/")) for key in found)
    if wanted is not None:
        for key, each in stored.items():
            parts = {} if isinstance(each, nn.Module) else _networks_in(each)
            found = {f"{key}/{name}": part for name, part in parts.items()} | found
        exact = [key for key in found if key.lstrip("/") == wanted]
        by_last_name = [key for key in found if key.rpartition("/")[2] == wanted]
        if not (usual := exact or by_last_name * (len(by_last_name) == 1)):
            raise InputError(f"{path} has no weights under {wanted!r}. Give --weights one of: {listed}.")
    elif len(found) > 1 and (not usual or len({key.rpartition("/")[0] for key in usual}) > 1):
        raise InputError(f"{path} holds several sets of weights: {listed}. Name one with --weights.")
    key = (usual or list(found))[0]
    if isinstance(weights := found[key], nn.Module):
        return weights
    others = [repr(other.lstrip("/")) for other in found if other not in (key, "")]
    notes = []
    if others and wanted is None:
        used = f"weights under {key.lstrip('/')!r}" if key else "plain weights"
        notes.append(f"The {used} were used, not {' or '.join(others)}. Name others with --weights.")
    whole = stored.get(key, stored.get(key.rpartition("/")[0]))
    return replace(
        state_dict_of(weights, path, True, *notes), whole=whole if isinstance(whole, Mapping) else None
    )


def _networks_in(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The parts of a state dict that may each be a network, as a teacher and its student are."""
    parts = by_first_name(tensors)
    return {name: part for name, part in parts.items() if sum(t.ndim > 1 for t in part.values()) > 1}


def _are_alike(parts: Iterable[Mapping[str, Tensor]]) -> bool:
    """Whether the parts all take the same input, which a network's consecutive stages seldom do."""
    return len({next(t.shape[1:] for t in part.values() if t.ndim > 1) for part in parts}) == 1


def state_dict_of(tensors: Mapping[str, Tensor], path: Path, ordered: bool, *notes: str) -> StateDict:
    """The network's own tensors, without those of a loss, and without the counters of an average."""
    extra = extra_keys(tensors)
    left = (f"These are no part of the network, and were left out: {', '.join(extra[:5])}.",) if extra else ()
    own = {key: tensor for key, tensor in tensors.items() if key not in extra}
    return StateDict(with_masks_applied(checked_tensors(own, path)), ordered, (*notes, *left))


def _candidates(value: object, key: str) -> dict[str, Mapping[str, Tensor] | nn.Module]:
    """Each state dict and module in `value`, by its keys. An optimiser's state has numbers for keys."""
    if isinstance(value, nn.Module):
        return {key: value}
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST and key.count("/") <= 3:
        items = {f"{key}/{k}": item for k, item in enumerate(value)}
        inside = {
            name: each for place, item in items.items() for name, each in _candidates(item, place).items()
        }
        return {key: next(iter(inside.values()))} if len(inside) == 1 else inside
    if not isinstance(value, Mapping) or key.count("/") > 3:
        return {}
    named = {name: item for name, item in value.items() if isinstance(name, str)}
    tensors = {name: item for name, item in named.items() if isinstance(item, Tensor)}
    found: dict[str, Mapping[str, Tensor] | nn.Module] = {}
    for name, item in named.items():
        found |= _candidates(item, f"{key}/{name}")
    # Tensors beside a state dict are a loss, or a generator's state.
    if any(item.ndim > 1 for item in tensors.values()) and (
        not found or any("." in name for name in tensors)
    ):
        found[key] = tensors
    return found


def checked_tensors(tensors: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    """`tensors` without the prefixes of wrappers, once they are found to be dense, real and finite."""
    # A view can declare far more values than the file stores.
    check_size(path, sum(tensor.numel() * tensor.element_size() for tensor in tensors.values()))
    stripped = {bare_key(name): tensor.detach() for name, tensor in tensors.items()}
    if len(stripped) < len(tensors):
        raise InputError(f"{path} holds weights both with and without `module.`. Save one model by itself.")
    for name, tensor in stripped.items():
        if tensor.is_meta or tensor.is_quantized or tensor.is_complex() or tensor.layout != torch.strided:
            raise InputError(f"In {path}, {name} is not a dense tensor of real numbers. Save float weights.")
        if name.endswith(("weight", "bias")) and not tensor.double().isfinite().all():
            raise InputError(f"In {path}, {name} holds NaN or infinity. Use another checkpoint.")
    return stripped


def _with_architecture(state: StateDict, options: ModelOptions, path: Path) -> LoadedModel:
    """The weights in the architecture that --arch names, or else in the one that their keys show."""
    tensors, arch = state.tensors, options.arch
    if arch == "mlp" or (arch is None and all(tensor.ndim <= 2 for tensor in tensors.values())):
        loaded = _as_mlp(state, options.activation, path)
    else:
        if arch and is_factory(arch):
            loaded = from_module(factory_network(arch, tensors, path), arch)
            loaded = replace(loaded, arch=arch)
        else:
            loaded = _as_convolutional(tensors, arch, path)
        if options.activation and not isinstance(activation_named(options.activation), nn.ReLU):
            raise InputError(
                f"--activation is for an MLP, and {path} is read as {loaded.kind}. "
                "Leave it out, and set the activation in a factory: --arch package.module:factory."
            )
    halves = any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors.values())
    return replace(loaded, notes=(*state.notes, *loaded.notes, *([HALF_NOTE] if halves else [])))


def _as_mlp(state: StateDict, name: str | None, path: Path) -> LoadedModel:
    activation = activation_named(name or "relu")
    network, notes = read_mlp(state.tensors, state.ordered, activation, path)
    if len(network) > 1:
        assumed = "A state dict does not record its activation, so ReLU was assumed."
        notes.insert(0, assumed if name is None else f"Its activation is {activation}, as given.")
    return from_chain(network, tuple(notes))


def _as_convolutional(tensors: Mapping[str, Tensor], arch: str | None, path: Path) -> LoadedModel:
    if (found := recognise_cifar_resnet(tensors)) and arch in (None, f"resnet{found.depth}"):
        name = f"a CIFAR ResNet-{found.depth}"
        note = (
            f"Its keys are those of {name}. A state dict does not record its activation, so ReLU was assumed."
        )
        return LoadedModel(
            with_weights(found.network, found.tensors, name, path),
            name,
            precision_of(tensors),
            takes=(found.channels, None, None),
            usual=(found.channels, 32, 32),
            outputs="logits",
            identity="",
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
    return LoadedModel(
        torchvision_network(arch, tensors, path),
        f"torchvision's {arch}",
        precision_of(tensors),
        takes=(3, None, None),
        usual=(3, 224, 224),
        outputs="logits",
        identity="",
        arch=arch,
    )
