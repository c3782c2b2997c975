"""Count what is done to large tensors, without timing anything."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Reads(TorchDispatchMode):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        shapes = [leaf.shape for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if self.shape in shapes and not operation.is_view:
            self.operations.append(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


@contextmanager
def counting_reads(shape):
    """Yield a list that gets the name of each operation on a tensor of that shape, but views."""
    with _Reads(shape) as reads:
        yield reads.operations


def address(tensor):
    """Return where a tensor's values lie. A lazy copy that turns into a real one moves them."""
    return torch._C._data_address(tensor)
