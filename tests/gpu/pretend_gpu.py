"""A pretend GPU: CPU arithmetic under CUDA's rules, so that code that mixes devices fails without a GPU.

Importing it changes PyTorch for good, so only a process of its own may do so.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
DEVICE = torch.device("pretend", 0)
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm"}


class Counts:
    """What a real GPU would have been made to do."""

    rows_fetched = 0  # of matrices that were copied to the host


class MixedDevices(AssertionError):
    """CUDA would refuse this. It is no RuntimeError, so that no fallback hides it."""


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=DEVICE, **layout
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, _types, arguments=(), options=None):
        return run(operator, arguments, options or {})

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnGpu(inner["host"])

    def __deepcopy__(self, _memo):
        twin = OnGpu(self.host.clone()).requires_grad_(self.requires_grad)
        twin._is_param = getattr(self, "_is_param", False)
        return twin

    def __repr__(self):
        return f"OnGpu({self.host})"

    def __format__(self, style):
        return format(self.host, style)

    def __array__(self, *_, **__):
        raise MixedDevices("NumPy cannot read a tensor on a GPU")

    def numpy(self, force=False):
        return self.host.numpy() if force else self.__array__()

    def tolist(self):
        return self.host.tolist()

    def new_tensor(self, values, dtype=None):
        return OnGpu(self.host.new_tensor(values, dtype=dtype))

    def __getitem__(self, index):
        return torch.Tensor.__getitem__(self, lists_as_tensors(index))

    def __setitem__(self, index, value):
        value = value if isinstance(value, torch.Tensor) else self.new_tensor(value)
        torch.Tensor.__setitem__(self, lists_as_tensors(index), value)


def lists_as_tensors(index):
    if isinstance(index, tuple):
        return tuple(map(lists_as_tensors, index))
    return torch.tensor(index, dtype=None if index else torch.int64) if isinstance(index, list) else index


def mapped(function, value):
    """`function` of each leaf of an operator's arguments or results. PyTorch's tree_map is far slower."""
    if isinstance(value, (list, tuple)):
        return type(value)([mapped(function, each) for each in value])
    return function(value)


def is_host_array(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, OnGpu) and value.ndim > 0


def stays_on_gpu(name, arguments, options):
    """Whether the operation's result is on the GPU. One that CUDA would refuse raises."""
    leaves = []
    mapped(leaves.append, (arguments, list(options.values())))
    if any(isinstance(each, torch.Generator) for each in leaves):
        raise MixedDevices(f"{name} draws from the CPU's generator")
    if name in PRODUCTS and not arguments[-1].is_floating_point():
        raise MixedDevices(f"{name} multiplies integers")
    if name == "copy_":
        return isinstance(arguments[0], OnGpu)
    if name in INDEXING:  # only the indices may be on the CPU
        leaves = [arguments[0], *arguments[2:]]
    if any(map(is_host_array, leaves)) and not name.startswith("_has_compatible"):
        raise MixedDevices(f"{name} gets tensors from both the CPU and the GPU")
    return options.get("device") is None or options["device"].type == DEVICE.type


def run(operator, arguments, options):
    name, given = operator._schema.name.partition("::")[2], {}
    on_gpu = stays_on_gpu(name, arguments, options)
    Counts.rows_fetched += len(arguments[0]) if not on_gpu and arguments[0].ndim > 1 else 0

    def unwrap(value):
        if isinstance(value, torch.Tensor):
            host = value.host if isinstance(value, OnGpu) else value
            given[id(host)] = value
            return host
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        if operator._schema.is_mutable and id(value) in given:
            return given[id(value)]
        return OnGpu(value) if on_gpu else value

    named = {key: mapped(unwrap, value) for key, value in options.items()}
    result = mapped(wrap, operator(*mapped(unwrap, arguments), **named))
    resized = isinstance(result, OnGpu) and result.shape != result.host.shape
    if resized or torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, arguments, options, result)
    return result


def made_on_host(factory):
    def make(*arguments, device=None, requires_grad=False, **options):
        if device is None or torch.device(device).type != DEVICE.type:
            return factory(*arguments, device=device, requires_grad=requires_grad, **options)
        if options.get("generator") is not None:
            raise MixedDevices(f"{factory.__name__} draws from the CPU's generator")
        return OnGpu(factory(*arguments, **options)).requires_grad_(requires_grad)

    return make


def copy_from(source, target, _non_blocking=False):
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


def empty(size, dtype=None, memory_format=None, **_):
    return OnGpu(torch.empty(size, dtype=dtype, memory_format=memory_format or torch.contiguous_format))


LIBRARY = torch.library.Library("aten", "IMPL")
for kernel, function in {
    "empty.memory_format": empty,
    "empty_strided": lambda size, stride, dtype=None, **_: OnGpu(
        torch.empty_strided(size, stride, dtype=dtype)
    ),
    "_efficientzerotensor": lambda size, dtype=None, **_: OnGpu(torch.zeros(size, dtype=dtype)),
    "_copy_from": copy_from,
}.items():
    LIBRARY.impl(kernel, function, "PrivateUse1")
for factory_name in ("arange", "eye", "tensor", "linspace", "randn", "rand", "randperm"):
    setattr(torch, factory_name, made_on_host(getattr(torch, factory_name)))
