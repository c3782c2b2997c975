"""Go through a large array in pieces, so that work on it needs no second copy of it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

_VALUES_PER_CHUNK = 2**20


def row_chunks(array: Any) -> Iterator[NDArray[Any]]:
    """Yield consecutive slices of `array`'s rows, of about a million values each."""
    values_per_row = max(1, math.prod(array.shape[1:]))
    rows_per_chunk = max(1, _VALUES_PER_CHUNK // values_per_row)
    for start in range(0, len(array), rows_per_chunk):
        yield array[start : start + rows_per_chunk]
