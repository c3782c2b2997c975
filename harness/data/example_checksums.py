"""Checksums of a dataset's examples, whatever they are made of.

Checkpoints store these checksums, so they must never change for the same examples.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Set
from enum import Enum
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.data.seen_rows import content_key

_MAX_DEPTH = 8  # objects can refer to each other in a circle
_WIDEST_DTYPES = {"b": "int64", "i": "int64", "u": "int64", "f": "float64"}
"""For each of NumPy's kinds of real number, a type that torch has too."""


def content_checksum(examples: Iterable[Any]) -> str:
    """Return a checksum of all that `examples` hold: numbers, strings, images and other objects."""
    digest = hashlib.sha256()
    for example in examples:
        for leaf in _leaves(example, depth=0):
            digest.update(_as_bytes(leaf))
    return digest.hexdigest()[:8]


def example_key(example: Any) -> int:
    """Return the key by which `harness.data.seen_rows` knows an example."""
    return content_key(b"".join(map(_as_bytes, _leaves(example, depth=0))))


def numeric_arrays(example: Any) -> Iterator[NDArray[Any]]:
    """Yield the numbers and dense arrays in an example's lists, tuples and mappings, rounded.

    A dataset's fingerprint is taken over these. Every other kind of value is left out.
    """
    if isinstance(example, Mapping):
        example = list(example.values())
    if isinstance(example, tuple | list):
        for item in example:
            yield from numeric_arrays(item)
    elif isinstance(example, Tensor):
        if example.layout == torch.strided:
            yield _rounded(example)
    elif isinstance(example, np.ndarray) and example.dtype.kind not in _WIDEST_DTYPES:
        return
    elif isinstance(example, np.ndarray | np.number | int | float):
        yield _rounded(torch.as_tensor(np.array(example, float)))


def _as_bytes(leaf: object) -> bytes:
    return leaf if isinstance(leaf, bytes) else ascii(leaf).encode()


def _rounded(values: Tensor) -> NDArray[Any]:
    """Keep bfloat16's three digits: on another machine, a transform may give other last digits."""
    return values.detach().cpu().bfloat16().float().numpy()


def _leaves(value: Any, depth: int) -> Iterator[object]:
    """Flatten `value` into bytes and simple objects, whose `repr` is the same in every process."""
    if isinstance(value, Tensor):
        yield from _tensor_leaves(value, depth)
    elif isinstance(value, Integral):
        yield int(value)
    elif value is None or isinstance(value, str | bytes | Enum | PurePath):
        yield value
    elif isinstance(value, Real):
        yield _rounded(torch.tensor(float(value))).tobytes()
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):  # PIL's images too
        array = np.array(value)
        if array.dtype.kind in _WIDEST_DTYPES:
            yield from _leaves(torch.tensor(array.astype(_WIDEST_DTYPES[array.dtype.kind])), depth)
        else:
            yield from _leaves(array.tolist(), depth)
    elif depth < _MAX_DEPTH:
        members = _members(value)
        yield len(members)
        for member in members:
            yield from _leaves(member, depth + 1)


def _tensor_leaves(tensor: Tensor, depth: int) -> Iterator[object]:
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        yield from _leaves([tensor.shape, sparse.indices(), sparse.values()], depth)
        return
    yield tensor.shape
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point():
        yield _rounded(tensor).tobytes()
    else:
        yield tensor.cpu().long().numpy().tobytes()


def _members(value: Any) -> list[Any]:
    """Return what a container or any other object holds, in the same order in every process."""
    if isinstance(value, Mapping):
        keys_and_values = []
        for key in sorted(value, key=str):
            keys_and_values += [str(key), value[key]]
        return keys_and_values
    if isinstance(value, Set):
        return sorted(content_checksum([item]) for item in value)
    if isinstance(value, tuple | list | range | bytearray):
        return list(value)

    slot_names = getattr(type(value), "__slots__", ())
    attributes = {name: getattr(value, name, None) for name in slot_names}
    attributes.update(getattr(value, "__dict__", {}))
    if attributes:
        is_function_or_class = callable(value) and hasattr(value, "__name__")
        return [] if is_function_or_class else _members(attributes)

    # Dates, decimals and the like show their content in their repr. The default repr shows an
    # address, which differs from one process to the next.
    text = repr(value)
    return [type(value).__name__ if " at 0x" in text else text]
