"""The order in which an epoch goes through the training examples."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

_FEISTEL_ROUNDS = 6
_MIN_HALF_BITS = 2
# Odd constants with well-mixed bits, for a multiply-xorshift hash.
_FIRST_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SECOND_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)


class Order(Protocol):
    """A permutation of the rows of a training set."""

    def __getitem__(self, places: slice, /) -> NDArray[np.int64]:
        """Return the rows that come at these places of the epoch."""


def stored_order(seed: list[int], size: int) -> Order:
    """Return a random permutation of `size` rows, held in memory."""
    return np.random.default_rng(seed).permutation(size)


class ComputedOrder:
    """A random permutation that takes no memory, for more examples than a list could hold.

    A Feistel network permutes the numbers up to the next power of four, and is applied again to
    any result that falls outside the range: Black and Rogaway's cycle walking.
    """

    def __init__(self, seed: list[int], size: int) -> None:
        self._size = size
        bits = (size - 1).bit_length()
        self._half_bits = np.uint64(max(_MIN_HALF_BITS, (bits + 1) // 2))
        generator = np.random.default_rng(seed)
        self._round_keys = generator.integers(2**64, size=_FEISTEL_ROUNDS, dtype=np.uint64)

    def __getitem__(self, places: slice, /) -> NDArray[np.int64]:
        """Return the rows that come at these places of the epoch."""
        rows = self._permute(np.arange(*places.indices(self._size), dtype=np.uint64))
        while (out_of_range := rows >= self._size).any():
            rows[out_of_range] = self._permute(rows[out_of_range])
        return rows.astype(np.int64)

    def _permute(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Apply the Feistel network: each round hashes one half of the bits into the other."""
        left, right = np.divmod(values, np.uint64(1) << self._half_bits)
        for key in self._round_keys:
            hashed = (right + key) * _FIRST_MULTIPLIER
            hashed = (hashed ^ (hashed >> np.uint64(32))) * _SECOND_MULTIPLIER
            top_bits = hashed >> (np.uint64(64) - self._half_bits)
            new_right = left ^ top_bits
            left = right
            right = new_right
        return np.asarray((left << self._half_bits) | right, np.uint64)
