"""Find files of token ids, and read windows from them: .npy, llm.c's format, or raw integers."""

from __future__ import annotations

import glob
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from harness.errors import FullKeyError, InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from harness.data.splits import Rows

_NPY_MAGIC = b"\x93NUMPY"
_LLM_C_DTYPES = {20240520: "uint16", 20240801: "uint32"}
"""The 32-bit number that begins one of llm.c's shards, and the type that it stands for."""
_LLM_C_HEADER_BYTES = 1024
_LLM_C_COUNT_BYTES = slice(8, 12)
"""The third number of the header, after the version, counts the tokens."""


@dataclass(frozen=True)
class Shard:
    """A file that holds `length` token ids of one NumPy type, after `header_bytes` of header."""

    file: Path
    dtype: Any
    header_bytes: int
    length: int
    stamp: tuple[int, int]
    """The file's size and time of modification, as they were when it was inspected."""

    def read(self, file: BinaryIO, start: int, count: int) -> NDArray[Any]:
        """Return `count` tokens from the open file, or raise OSError if it is too short now."""
        import numpy as np

        file.seek(self.header_bytes + start * self.dtype.itemsize)
        content = file.read(count * self.dtype.itemsize)
        if len(content) < count * self.dtype.itemsize:
            raise OSError("it has been cut short")
        return np.frombuffer(content, self.dtype)


class ShardSet:
    """Some shards, cut into windows of `context` tokens, which are numbered across all of them.

    `key` is the config key that named the shards, for messages.
    """

    def __init__(self, key: str, shards: Sequence[Shard], context: int) -> None:
        self._key = key
        self._shards = shards
        self._context = context
        self.lengths = [shard.length for shard in shards]
        # A shard's last token can only be a target.
        window_counts = [max(0, length - 1) // context for length in self.lengths]
        self._first_windows = list(accumulate(window_counts, initial=0))
        self._first_tokens = list(accumulate(self.lengths, initial=0))
        self.window_count = sum(window_counts)

    def read_windows(self, windows: Rows, vocab_size: int) -> NDArray[Any]:
        """Return a row for each of `windows`: its tokens, and the one that follows them."""
        import numpy as np

        tokens = np.empty((len(windows), self._context + 1), np.int64)
        shard_indices = np.searchsorted(self._first_windows, windows, "right") - 1
        for shard_index in np.unique(shard_indices).tolist():
            shard = self._shards[shard_index]
            rows = np.flatnonzero(shard_indices == shard_index)
            with self._open(shard) as file:
                for row in rows.tolist():
                    window_in_shard = int(windows[row]) - self._first_windows[shard_index]
                    start = window_in_shard * self._context
                    tokens[row] = shard.read(file, start, self._context + 1)
            self._check_in_vocabulary(shard, tokens[rows], vocab_size)
        return tokens

    def token_span(self, window: int) -> tuple[int, int]:
        """Return where a window starts and its targets end, with the shards laid end to end."""
        index = bisect_right(self._first_windows, window) - 1
        start = self._first_tokens[index] + (window - self._first_windows[index]) * self._context
        return start, start + self._context + 1

    def read_tokens(self, start: int, stop: int) -> NDArray[Any]:
        """Return the tokens from `start` to `stop`, with the shards laid end to end."""
        import numpy as np

        pieces = []
        while start < stop:
            index = bisect_right(self._first_tokens, start) - 1
            shard = self._shards[index]
            count = min(stop, self._first_tokens[index + 1]) - start
            with self._open(shard) as file:
                pieces.append(shard.read(file, start - self._first_tokens[index], count))
            start += count
        return np.concatenate(pieces)

    def check_dtype_width(self, sample: NDArray[Any]) -> None:
        """Refuse a `dtype` that is narrower than the stored one, judging by a sample of windows.

        Wide tokens that are read as narrow ones are in the vocabulary, but every other one is 0.
        """
        even_zeros = (sample[:, 0::2] == 0).mean(1)
        odd_zeros = (sample[:, 1::2] == 0).mean(1)
        alternates = abs(even_zeros - odd_zeros) > 0.5
        if self._context > 2 and alternates.mean() > 0.5:
            cause = f"is too narrow: every other token of {self._shards[0].file} is 0"
            raise InputError("dtype", cause)

    @contextmanager
    def _open(self, shard: Shard) -> Iterator[BinaryIO]:
        """Open a shard, and refuse what was read from it if it has changed since it was found."""
        try:
            # These are plain reads, since the pages of a mapped file are charged to the process.
            with shard.file.open("rb", buffering=0) as file:
                yield file
                if _stamp(os.fstat(file.fileno())) != shard.stamp:
                    raise OSError("it has been written to")
        except OSError as error:
            raise FullKeyError(
                f"data.{self._key}",
                f"{shard.file} has changed during the run: {error.strerror or error}. Put it back "
                "as it was, and resume",
            ) from error

    def _check_in_vocabulary(self, shard: Shard, tokens: NDArray[Any], vocab_size: int) -> None:
        unknown = tokens[(tokens < 0) | (tokens >= vocab_size)]
        if unknown.size:
            # This may happen in the middle of training, where nothing adds `data.` to the key.
            raise FullKeyError(
                f"data.{self._key}",
                f"{shard.file} holds the token {unknown[0]}, and the vocabulary has {vocab_size}. "
                "Are data.dtype and the tokenizer right?",
            )


def find_shard_files(key: str, location: str | Path | None) -> list[Path]:
    """Return the files that a file's name, a folder or a glob pattern stands for, sorted."""
    if location is None:
        raise InputError(key, "is required: a shard of token ids, a folder of them, or a pattern")
    path = Path(location).expanduser()
    if path.is_file():
        return [path]

    if path.is_dir():
        root = path
        patterns = ["*.bin", "*.npy"]
    else:
        # Folders that exist are no part of the pattern, even if their names have brackets.
        root = next(folder for folder in path.parents if folder.is_dir())
        patterns = [str(path.relative_to(root))]
    names = []
    for pattern in patterns:
        names += glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
    files = sorted(root / name for name in names if (root / name).is_file())
    if not files:
        raise InputError(key, f"no shard fits {path}")
    return files


def inspect_shard(file: Path, dtype: str | None, key: str) -> Shard:
    """Work out where a file's tokens lie. `dtype` is the user's, which only raw files need."""
    import numpy as np

    try:
        status = file.stat()
        header_bytes, declared_dtype = _read_header(file)
        content_bytes = status.st_size - header_bytes
    except (OSError, ValueError) as error:
        raise InputError(key, f"{file}: {error}") from error

    if declared_dtype is None and dtype is None:
        raise InputError("dtype", f"is required, since {file} does not say: uint16, for one")
    token_dtype = np.dtype(dtype if declared_dtype is None else declared_dtype)
    if dtype and token_dtype.name != dtype:
        raise InputError("dtype", f"is {dtype}, and {file} says that it holds {token_dtype.name}")
    length, spare_bytes = divmod(content_bytes, token_dtype.itemsize)
    if spare_bytes:
        cause = f"is not a whole number of {token_dtype.name} tokens. Is data.dtype right?"
        raise InputError(key, f"{file}: {cause}")
    return Shard(file, token_dtype, header_bytes, length, _stamp(status))


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _read_header(file: Path) -> tuple[int, Any]:
    """Return the size of the file's header and the type that it declares: 0 and None if raw."""
    import numpy as np

    with file.open("rb") as stream:
        start = stream.read(_LLM_C_COUNT_BYTES.stop)
    if start.startswith(_NPY_MAGIC):
        array = np.load(file, mmap_mode="r")
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise ValueError(f"must hold whole numbers in C order, and holds {array.dtype}")
        return array.offset, array.dtype
    first_number = int.from_bytes(start[:4], "little")
    if first_number in _LLM_C_DTYPES:
        dtype = np.dtype(_LLM_C_DTYPES[first_number])
        declared = int.from_bytes(start[_LLM_C_COUNT_BYTES], "little")
        present = (file.stat().st_size - _LLM_C_HEADER_BYTES) // dtype.itemsize
        if present < declared:
            raise ValueError(f"is cut short: it has {max(0, present):,} of its {declared:,} tokens")
        return _LLM_C_HEADER_BYTES, dtype
    return 0, None
