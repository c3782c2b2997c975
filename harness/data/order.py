"""The order of an epoch's examples."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 6


class Order(Protocol):
    def __getitem__(self, places: slice, /) -> NDArray[np.int64]: ...


def stored_order(seed: list[int], size: int) -> Order:
    return np.random.default_rng(seed).permutation(size)


class ComputedOrder:
    """A permutation that takes no memory, for more examples than a list of them could hold.

    A Feistel network permutes the next power of four, and is applied again to whatever falls
    outside the range: Black and Rogaway's cycle walking.
    """

    def __init__(self, seed: list[int], size: int) -> None:
        self._size, self._half = size, np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
        self._keys = np.random.default_rng(seed).integers(2**64, size=_ROUNDS, dtype=np.uint64)

    def __getitem__(self, places: slice, /) -> NDArray[np.int64]:
        values = self._mixed(np.arange(*places.indices(self._size), dtype=np.uint64))
        while (outside := values >= self._size).any():
            values[outside] = self._mixed(values[outside])
        return values.astype(np.int64)

    def _mixed(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        left, right = np.divmod(values, np.uint64(1) << self._half)
        for key in self._keys:
            noise = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            noise = (noise ^ noise >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ noise >> np.uint64(64) - self._half
        return np.asarray(left << self._half | right, np.uint64)
