"""Shards of token ids, of any size: only the windows of a batch are ever read."""

from __future__ import annotations

import glob
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.source import Source, checksum, evenly, held_out_share, key_of_part
from harness.engine.feed import Feed
from harness.errors import FullKeyError, InputError, check_choice, check_int
from harness.store.schema import DataInfo

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from harness.data.feeds import Rows

_DTYPES = ("uint8", "uint16", "uint32", "int16", "int32", "int64")
_LLM_C = {20240520: "uint16", 20240801: "uint32"}
"""The first word of the 1,024-byte header of llm.c's shards, and the type that it stands for."""
_PROBES = 256


@dataclass(frozen=True, kw_only=True)
class Tokens(Source):
    """An example is a window of `context` tokens of one shard, with the tokens that follow them.

    `path` is a file, a folder or a pattern. Without `val_path`, the last shards' end validates.
    """

    path: str | Path | None = None
    val_path: str | Path | None = None
    dtype: str | None = None
    context: int = 256
    vocab_size: int | None = None
    val_fraction: float = None  # type: ignore[assignment]
    val_limit: int | None = 1024

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "val_fraction", held_out_share(self.val_fraction, self.val_path, 0.01)
        )
        super().__post_init__()
        object.__setattr__(self, "context", check_int("context", self.context))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", check_choice("dtype", self.dtype, _DTYPES))

    def example_tokens(self) -> int:
        return self.context

    def stored_size(self) -> int:
        return self._parts["train"].count

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        import numpy as np

        from harness.data.feeds import MemoryFeed, on_device
        from harness.data.order import ComputedOrder

        if self.vocab_size is None:
            raise InputError(
                "vocab_size", "is required, since this model has no vocabulary of its own"
            )
        vocabulary, train = check_int("vocab_size", self.vocab_size), self._parts["train"]
        sets = {split: (part, range(part.count)) for split, part in self._parts.items()}
        if self.val_path is None:
            if not (held := self.held_out(train.count)):
                raise InputError(
                    "val_fraction", "there is nothing to validate on: set it, or val_path"
                )
            sets |= {
                "train": (train, range(train.count - held)),
                "val": (train, range(train.count - held, train.count)),
            }
        sizes = {s: min(len(own), self.most(s) or len(own)) for s, (_, own) in sets.items()}

        def fetch(split: str, epoch: int, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
            part, own = sets[split]
            places = rows if sizes[split] == len(own) else evenly(rows, sizes[split], len(own))
            text = on_device(part.read(own.start + places, vocabulary), device)
            return text[:, :-1], text[:, 1:]

        seen = []
        for part in self._parts.values():
            places = np.unique(np.linspace(0, part.count - 1, _PROBES).astype(np.int64))
            seen += [
                np.array([shard.length for shard in part.shards]),
                part.read(places, vocabulary),
            ]
            part.check_width(seen[-1])
        info = DataInfo(
            fingerprint=checksum(*seen),
            training_checksum=checksum(*seen[:2]),
            input_shape=(self.context,),
            num_classes=vocabulary,
            targets="tokens",
        )
        return MemoryFeed(
            info=info,
            sizes=sizes,
            batch_size=self.batch_size,
            seed=seed,
            fetch=fetch,
            shuffled=ComputedOrder,
        )

    @cached_property
    def _parts(self) -> dict[str, _Part]:
        given = {"val": self.val_path} if self.val_path is not None else {}
        files = {
            part: _files(where, key_of_part(part))
            for part, where in (given | self.extra_sets).items()
        }
        held = {file.resolve() for own in files.values() for file in own}
        # One pattern often fits the validation shards too.
        files = {
            "train": [f for f in _files(self.path, "path") if f.resolve() not in held],
            **files,
        }
        parts = {}
        for part, own in files.items():
            key = key_of_part(part)
            parts[part] = _Part(
                key, [_Shard.of(file, self.dtype, key) for file in own], self.context
            )
            if not parts[part].count:
                raise InputError(
                    key, f"has no shard of its own with over {self.context} tokens, the context"
                )
        return parts


@dataclass(frozen=True)
class _Shard:
    file: Path
    dtype: Any
    offset: int
    length: int

    @classmethod
    def of(cls, file: Path, dtype: str | None, key: str) -> _Shard:
        import numpy as np

        try:
            with file.open("rb") as stream:
                head = stream.read(6)
            offset, own = 0, _LLM_C.get(int.from_bytes(head[:4], "little"))
            if head == b"\x93NUMPY":
                array = np.load(file, mmap_mode="r")
                if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
                    raise ValueError(f"must hold whole numbers in C order, and holds {array.dtype}")
                offset, own = array.offset, array.dtype
            elif own:
                offset = 1024
            elif dtype is None:
                raise InputError(
                    "dtype", f"is required, since {file} does not say: uint16, for one"
                )
            kind = np.dtype(own or dtype)
            if dtype and kind.name != dtype:
                raise InputError("dtype", f"is {dtype}, and {file} says that it holds {kind.name}")
            length, rest = divmod(file.stat().st_size - offset, kind.itemsize)
            if rest:
                raise ValueError(
                    f"is not a whole number of {kind.name} tokens. Is data.dtype right?"
                )
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(key, f"{file}: {error}") from error
        return cls(file, kind, offset, length)


@dataclass
class _Part:
    """The windows of some shards, numbered through."""

    key: str
    shards: Sequence[_Shard]
    context: int
    starts: list[int] = field(init=False)

    def __post_init__(self) -> None:
        counts = (max(0, shard.length - 1) // self.context for shard in self.shards)
        self.starts = [0, *itertools.accumulate(counts)]
        self.count = self.starts[-1]

    def read(self, windows: Rows, vocabulary: int) -> NDArray[Any]:
        """By plain reads: the pages of a mapped file would be charged to the process."""
        import numpy as np

        found = np.empty((len(windows), self.context + 1), np.int64)
        owners = np.searchsorted(self.starts, windows, "right") - 1
        for owner in np.unique(owners).tolist():
            shard, rows = self.shards[owner], np.flatnonzero(owners == owner)
            width = shard.dtype.itemsize
            with shard.file.open("rb", buffering=0) as file:
                for row in rows.tolist():
                    file.seek(
                        shard.offset
                        + (int(windows[row]) - self.starts[owner]) * self.context * width
                    )
                    found[row] = np.frombuffer(file.read((self.context + 1) * width), shard.dtype)
            if (wrong := found[rows][(found[rows] < 0) | (found[rows] >= vocabulary)]).size:
                cause = (
                    f"{shard.file} holds the token {wrong[0]}, and the vocabulary has {vocabulary}"
                )
                raise FullKeyError(
                    f"data.{self.key}", f"{cause}. Are data.dtype and the tokenizer right?"
                )
        return found

    def check_width(self, windows: NDArray[Any]) -> None:
        """Wide tokens that are read as narrow ones are in range, and every other one is 0."""
        shares = [(windows[:, start::2] == 0).mean(1) for start in (0, 1)]
        if self.context > 2 and (abs(shares[0] - shares[1]) > 0.5).mean() > 0.5:
            raise InputError(
                "dtype", f"is too narrow: every other token of {self.shards[0].file} is 0"
            )


def _files(where: str | Path | None, key: str) -> list[Path]:
    if where is None:
        raise InputError(key, "is required: a shard of token ids, a folder of them, or a pattern")
    path = Path(where).expanduser()
    if path.is_file():
        return [path]
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    patterns = ["*.bin", "*.npy"] if root == path else [str(path.relative_to(root))]
    names = (n for pattern in patterns for n in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    if not (found := sorted(root / name for name in names if (root / name).is_file())):
        raise InputError(key, f"no shard fits {path}")
    return found
