"""Checksums of a dataset's examples, whatever they are made of."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Set
from enum import Enum
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

_DEEPEST = 8


def content_checksum(examples: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        for part in _parts(example, 0):
            digest.update(part if isinstance(part, bytes) else ascii(part).encode())
    return digest.hexdigest()[:8]


def rounded(values: Tensor) -> Any:
    """bfloat16 keeps three digits: a transform may round the rest otherwise on another machine."""
    return values.detach().cpu().bfloat16().float().numpy()


def _parts(value: Any, depth: int) -> Iterator[object]:
    if isinstance(value, Tensor) and value.layout != torch.strided:
        sparse = value.to_sparse().coalesce()
        yield from _parts([value.shape, sparse.indices(), sparse.values()], depth)
    elif isinstance(value, Tensor):
        real = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        yield value.shape
        yield (rounded(real) if real.is_floating_point() else real.cpu().long().numpy()).tobytes()
    elif value is None or isinstance(value, str | bytes | Integral | Enum | PurePath):
        yield int(value) if isinstance(value, Integral) else value
    elif isinstance(value, Real):
        yield rounded(torch.tensor(float(value))).tobytes()
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):  # images too
        array = np.array(value)
        numeric = {"b": "int64", "i": "int64", "u": "int64", "f": "float64"}.get(array.dtype.kind)
        yield from _parts(torch.tensor(array.astype(numeric)) if numeric else array.tolist(), depth)
    elif depth < _DEEPEST:
        inner = _members(value)
        yield len(inner)
        for member in inner:
            yield from _parts(member, depth + 1)


def _members(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [part for key in sorted(value, key=str) for part in (str(key), value[key])]
    if isinstance(value, Set):
        return sorted(content_checksum([item]) for item in value)
    if isinstance(value, tuple | list | range | bytearray):
        return list(value)
    slots = {n: getattr(value, n, None) for n in getattr(type(value), "__slots__", ())}
    if state := {**slots, **getattr(value, "__dict__", {})}:
        return [] if callable(value) and hasattr(value, "__name__") else _members(state)
    text = repr(value)  # dates, decimals and the like. The default one holds an address
    return [type(value).__name__ if " at 0x" in text else text]
