"""A second kind of device, whose tensors lie in host memory and are computed by the CPU's kernels.

Like an accelerator, it refuses an operation on tensors of two devices. It counts the reads back
to the host. torch can't unregister a backend, so import this only in a process of its own.
"""

from functools import partial
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
state = SimpleNamespace(reads=0, has_doubles=True, free_bytes=2**40)

_setup_privateuseone_for_python_backend(
    NAME,
    backend_module=SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        manual_seed=lambda seed: None,  # it draws from the CPU's generator
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda own, device=None: torch.set_rng_state(own),
        mem_get_info=lambda device: (state.free_bytes, 2**40),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        device=lambda index: torch.device("cpu"),
    ),
)
DEVICE, aten = torch.device(NAME, 0), torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_MAY_MIX = ("copy_", "_to_copy", "_copy_from")
_INDEXED = ("index", "index_put_", "_index_put_impl_", "index_put")
_READS = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2")


def _mapped(function, value):
    """Apply a function to each value in an operation's arguments. torch's `tree_map` is slower."""
    if isinstance(value, (list, tuple)):
        items = [_mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


def _on_host(tensor):
    if tensor.is_cpu or tensor.is_meta:
        return tensor
    memory = getattr(tensor.untyped_storage(), "host", None)
    if memory is None:
        memory = torch.UntypedStorage()
    return torch.empty(0, dtype=tensor.dtype).set_(
        memory, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _storage(memory):
    own = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    own.host = memory
    return own


def _cloned(storage, clone=torch.UntypedStorage.clone):
    """A backend written in Python has no allocator, which deepcopy would ask."""
    return _storage(storage.host.clone()) if hasattr(storage, "host") else clone(storage)


torch.UntypedStorage.clone = _cloned


def _pointed(tensor, host):
    own = _storage(host.untyped_storage())
    place = (host.storage_offset(), host.shape, host.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, own, *place)


def _on_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.float64 and not state.has_doubles:
        raise TypeError("this device has no float64")
    return _pointed(torch._C._acc.create_empty_tensor((0,), value.dtype), value)


def _refuse_mixing(op, arguments, tensors):
    name = op._opname
    if name in _MAY_MIX:
        return
    checked = [arguments[0], *arguments[2:3]] if name in _INDEXED else tensors
    takes_cpu_scalars = not name.startswith("_fused_")
    for tensor in filter(torch.is_tensor, checked):
        if tensor.is_cpu and (tensor.ndim or not takes_cpu_scalars):
            raise RuntimeError(f"{op} got tensors on two devices, {NAME} and cpu")
    if name.endswith("_") and getattr(arguments[0], "is_cpu", False):
        raise RuntimeError(f"{op} writes a result of {NAME} to a tensor on the cpu")


def _reads_back(name, tensors):
    if name == "index":
        return any(index.dtype == torch.bool for index in tensors[1:])
    return name in _READS or (name == "copy_" and tensors[0].is_cpu)


def _run(op, *arguments, **named):
    """Run an operation with the CPU's kernel, on host tensors that share the arguments' memory."""
    tensors = []
    hosts = {}

    def to_host(value):
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            if id(value) not in hosts:
                hosts[id(value)] = _on_host(value)
            return hosts[id(value)]
        if isinstance(value, torch.device) and value.type == NAME:
            return torch.device("cpu")
        return value

    host_arguments, host_named = _mapped(to_host, (arguments, named))
    _refuse_mixing(op, arguments, tensors)
    state.reads += _reads_back(op._opname, tensors)
    with torch._C._DisableAutocast():
        result = op(*host_arguments, **host_named)

    originals = {}
    for tensor in tensors:
        host = hosts[id(tensor)]
        originals[id(host)] = tensor
        if host is tensor:
            continue
        if tensor.shape != host.shape or tensor.stride() != host.stride():  # a resized `out`
            _pointed(tensor, host)
    return _mapped(lambda v: originals[id(v)] if id(v) in originals else _on_device(v), result)


def _as_on_the_cpu(op, *arguments, **named):
    """For views, which only describe the same memory anew."""
    return op.redispatch(_CPU, *arguments, **named)


_library = torch.library.Library("aten", "IMPL")
for qualified in torch._C._dispatch_get_all_op_names():
    space, _, own = qualified.partition("::")
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
    is_wanted = (
        has("CPU")
        or own in ("copy_", "convolution", "convolution_backward")
        or own.startswith("_foreach")
    )
    if space == "aten" and is_wanted and not has("CompositeImplicitAutograd"):
        base, _, overload = own.partition(".")
        op = getattr(getattr(aten, base), overload or "default")
        is_view = op.is_view or base in ("set_", "is_set_to")
        _library.impl(own, partial(_as_on_the_cpu if is_view else _run, op), "PrivateUse1")

# As on a GPU, `module.to` then moves a parameter's data, and keeps the parameter.
for key in ("PrivateUse1", "AutogradPrivateUse1"):
    _library.impl("_has_compatible_shallow_copy_type", lambda old, new: True, key)


def _linear_in_low_precision(*tensors):
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return aten.linear(*(t if t is None else t.to(dtype) for t in tensors))


def _loss_in_full_precision(logits, *more):
    with torch.autocast(NAME, enabled=False):
        return aten.cross_entropy_loss(logits.float(), *more)


_library.impl("cross_entropy_loss", _loss_in_full_precision, "AutocastPrivateUse1")
_autocast = torch.library.Library("_", "IMPL")
_autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_library.impl("linear", _linear_in_low_precision, "AutocastPrivateUse1")
