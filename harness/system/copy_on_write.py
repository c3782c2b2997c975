"""Copy a tensor only if it is written to, and know without reading it that it has not been.

Both rest on torch's copy-on-write storage. A lazy copy shares its original's memory, and both are
marked. Whatever asks for write access to either takes the mark off that one, and first copies the
memory if the other still uses it. Since the mark is on the storage, it also sees what a tensor's
version counter misses: a write through `.data`, NumPy or a kernel that takes a pointer. Some
kernels ask for write access and only read, so a lost mark does not prove a change.

Only on the CPU does a mark that remains prove that there was no write. CUDA's foreach and fused
kernels, which its optimizers use, ask for read access and then write (`multi_tensor_apply`). They
would change a tensor and its lazy copy alike. So on other devices tensors are copied and compared.

torch has no public names for this yet.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from harness.system.tensors import local_shard, tensors_equal

_TORCH_C: Any = torch._C


def watch_for_writes(weight: Tensor) -> None:
    """Have `is_unwritten` tell whether a weight is written to from now on.

    Never call it again for a weight that has lost its mark: a view or a pointer that was taken
    meanwhile can write unseen.
    """
    if weight.is_cpu:
        mark(weight)


def is_unwritten(tensor: Tensor) -> bool:
    """Return whether a tensor is watched or lazily copied, and certainly unchanged since."""
    return tensor.is_cpu and is_marked(tensor)


def mark(tensor: Tensor) -> None:
    """Mark a tensor's storage, if it can be, without keeping a copy."""
    if _can_be_marked(tensor) and owns_its_memory(tensor):
        with suppress(RuntimeError):
            torch._lazy_clone(tensor.detach())  # the mark outlasts this copy


def is_marked(tensor: Tensor) -> bool:
    """Return whether a tensor's storage is marked, and nothing has asked to write to it since."""
    return _can_be_marked(tensor) and bool(_TORCH_C._is_cow_tensor(tensor))


def unmark(tensor: Tensor) -> None:
    """Take any mark off a tensor's storage."""
    if is_marked(tensor):
        tensor.data_ptr()  # this asks for write access


def lazy_copy(tensor: Tensor) -> Tensor:
    """Return a copy that takes no memory until either is written to. `is_unwritten` must hold."""
    assert is_unwritten(tensor)
    return torch._lazy_clone(tensor.detach())


def memory_key(tensor: Tensor) -> Hashable:
    """Return a key that two live tensors share only if they read the same memory in the same way.

    `Tensor.data_ptr` would count as a write.
    """
    address = _TORCH_C._data_address(tensor) if _is_plain(tensor) else id(tensor)
    layout = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    return (tensor.device, address, tensor.dtype, layout)


def shares_memory(tensor: Tensor, copy: Tensor) -> bool:
    """Return whether `copy` is a lazy copy of `tensor`, and neither has been written to."""
    return is_unwritten(tensor) and is_unwritten(copy) and memory_key(tensor) == memory_key(copy)


@contextmanager
def lazy_copies(tensors: Iterable[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
    """Yield a lazy copy of each tensor that can have one, by tensor. They last for the block."""
    originals = {}
    for tensor in tensors:
        shard = local_shard(tensor)
        if shard.is_cpu and _can_be_marked(shard) and owns_its_memory(shard):
            originals[tensor] = shard
    unmarked = [shard for shard in originals.values() if not is_unwritten(shard)]

    copies = {}
    for tensor, shard in originals.items():
        with suppress(RuntimeError):  # as for memory that is shared between processes
            copies[tensor] = torch._lazy_clone(shard)
    try:
        yield copies
    finally:
        copies.clear()
        # A mark that stayed would vouch for a tensor that may have changed before this block.
        for shard in unmarked:
            unmark(shard)


@contextmanager
def saved_weights(weights: Iterable[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
    """Yield a copy of each weight that has values, by weight: a lazy one, or else on the host."""
    with_values = [weight for weight in set(weights) if not nn.parameter.is_lazy(weight)]
    with lazy_copies(with_values) as copies:
        for weight in with_values:
            if weight not in copies:
                copies[weight] = local_shard(weight).to("cpu", copy=True)
        yield copies


@contextmanager
def preserve_weights(weights: Iterable[Tensor]) -> Iterator[None]:
    """Put back the values of these weights afterwards, bit for bit."""
    with saved_weights(weights) as saved:
        try:
            yield
        finally:
            for weight in saved:
                # Only a weight that changed is written to, since an expanded one can't be.
                if has_changed(weight, saved[weight]):
                    local_shard(weight).copy_(saved[weight])


def has_changed(weight: Tensor, copy: Tensor) -> bool:
    """Return whether a weight differs from an earlier copy, which may be lazy or on the host."""
    shard = local_shard(weight)
    return not (shares_memory(shard, copy) or tensors_equal(shard.to(copy.device), copy))


def owns_its_memory(tensor: Tensor) -> bool:
    """Return whether no mapped file or NumPy array has a way to write to a tensor's memory."""
    return bool(tensor.untyped_storage().resizable())  # torch forbids resizing shared memory


def _is_plain(tensor: Tensor) -> bool:
    """A subclass, such as a quantised weight, may keep its values elsewhere than in its storage."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def _can_be_marked(tensor: Tensor) -> bool:
    if not _is_plain(tensor) or tensor.is_quantized or tensor.is_nested:
        return False
    return tensor.is_cpu or tensor.is_cuda
