"""The checksum of arrays, by which a resumed run notices that its data has changed."""

from __future__ import annotations

import zlib
from typing import Any

from harness.data.chunks import row_chunks


def array_checksum(*arrays: Any) -> str:
    """Return a CRC of the arrays' shapes and bytes, which takes no longer than reading them.

    Checkpoints store the result, so it must never change for the same arrays.
    """
    import numpy as np

    crc = 0
    for array in arrays:
        crc = zlib.crc32(repr(array.shape).encode(), crc)
        chunks = row_chunks(array) if array.shape else [array]  # a scalar has no rows
        for chunk in chunks:
            crc = zlib.crc32(np.ascontiguousarray(chunk).data, crc)
    return f"{crc:08x}"
