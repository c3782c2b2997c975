"""What every kind of data has: a batch size, and splits."""

from __future__ import annotations

import copy
import math
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.clock import Clock, Duration, nearest_step, parse
from harness.errors import InputError, check_float, check_int, check_list

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from harness.engine.feed import Feed


_CHUNK_VALUES = 2**20


@dataclass(frozen=True)
class Splits:
    """For `train`, `val` and maybe `test`: the stored part each draws on, and which rows."""

    parts: dict[str, tuple[str, NDArray[Any]]]

    @property
    def info(self) -> dict[str, Any]:
        on_test = self.parts["val"][0] == "test"
        return {"validated_on": "test" if on_test else "val", "has_test": "test" in self.parts}

    @property
    def sizes(self) -> dict[str, int]:
        return {split: len(rows) for split, (_, rows) in self.parts.items()}


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    batch_size: int = 64
    batch_ramp: Sequence[Sequence[Duration]] | None = None
    limit: int | None = None
    val_fraction: float = 0.0
    val_limit: int | None = None
    extra_val: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "batch_size", check_int("batch_size", self.batch_size))
        batch_ramp(self.batch_ramp)
        for key in ("limit", "val_limit"):
            if getattr(self, key) is not None:
                object.__setattr__(self, key, check_int(key, getattr(self, key)))
        if not isinstance(self.extra_val, Mapping | None):
            raise InputError("extra_val", "must map names to validation sets, as in {news: PATH}")
        for name in self.extra_val or ():
            if not re.fullmatch(r"\w+", str(name)):
                raise InputError(
                    "extra_val", f"{name!r} must be letters, digits and _, to name a column"
                )
        if self.val_fraction != 0:
            check_float("val_fraction", self.val_fraction, 0, 1, strict=True)

    @abstractmethod
    def stored_size(self) -> int | None:
        """The training examples there are before any is held out; None for a stream."""

    @abstractmethod
    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        """`scratch` is a folder in which the jobs of a sweep may share decoded data."""

    def with_defaults(self, defaults: Mapping[str, Any]) -> Source:
        """Return this source with `defaults` in place of those of its fields that are None.

        A default for a field that the source does not have is ignored.
        """
        unset = [name for name in defaults if hasattr(self, name) and getattr(self, name) is None]
        if not unset:
            return self
        # Unlike `dataclasses.replace`, a copy keeps whatever the source has listed or read so far.
        source = copy.copy(self)
        for name in unset:
            object.__setattr__(source, name, defaults[name])
        return source

    def example_tokens(self) -> int | None:
        return None

    @property
    def extra_sets(self) -> dict[str, Any]:
        """`extra_val`, by split."""
        return {
            f"val_{name}": own for name, own in (self.extra_val or {}).items() if own is not None
        }

    def most(self, split: str) -> int | None:
        """The limit on a split's examples."""
        limits = (self.limit, self.val_limit if split.startswith("val") else None)
        return min(filter(None, limits), default=None)

    def train_size(self) -> int | None:
        stored = self.stored_size()
        return None if stored is None else min(stored - self.held_out(stored), self.limit or stored)

    def units(self) -> Clock:
        """What a clock needs to count epochs, samples and tokens of this data."""
        size = self.train_size()
        if size == 0:
            raise InputError("", "has no training examples")
        return Clock(
            steps_per_epoch=None if size is None else math.ceil(Fraction(size, self.batch_size)),
            batch_size=self.batch_size,
            examples=size,
            tokens_per_example=self.example_tokens(),
            ramp=batch_ramp(self.batch_ramp),
        )

    def split(self, stored: Mapping[str, int]) -> Splits:
        """Apply `val_fraction` and `limit` to stored parts of the given sizes.

        The choice is random, since files are often sorted by class, and the same for every seed,
        so that seeds are compared on the same examples.
        """
        import numpy as np

        for part, size in stored.items():
            if not size:
                raise InputError("", f"the {part} set is empty")
        order = {part: np.random.RandomState(0).permutation(n) for part, n in stored.items()}
        parts = {"train": ("train", order["train"])} if "train" in stored else {}
        others = [(part, order[part]) for part in ("val", "test") if part in stored]
        if self.val_fraction:
            if len(others) == 2:
                raise InputError("val_fraction", "the data has a validation and a test set already")
            held = self.held_out(stored["train"])
            parts["train"] = ("train", order["train"][held:])
            others.insert(0, ("train", order["train"][:held]))
        if not others:
            raise InputError("val_fraction", "there is nothing to validate on: set it, say to 0.1")
        parts |= dict(zip(("val", "test"), others, strict=False))
        parts |= {part: (part, order[part]) for part in stored if part.startswith("val_")}
        return Splits(
            {s: (part, np.sort(rows[: self.most(s)])) for s, (part, rows) in parts.items()}
        )

    def held_out(self, size: int) -> int:
        held = nearest_step(size * Fraction(str(self.val_fraction)))
        if self.val_fraction and not 0 < held < size:
            raise InputError("val_fraction", f"holds out {held} of {size} examples")
        return held


def batch_ramp(phases: Any) -> tuple[tuple[int, Duration], ...]:
    found = []
    for i, phase in enumerate(() if phases in (None, [], ()) else check_list("batch_ramp", phases)):
        key = f"batch_ramp[{i}]"
        if not isinstance(phase, list | tuple) or len(phase) != 2:
            cause = f"must be [batch size, duration], as in [[16,10%],[32,20%]], not {phase!r}"
            raise InputError(key, cause)
        parse(key, phase[1])
        found.append((check_int(key, phase[0]), phase[1]))
    return tuple(found)


def existing(path: str | Path | None, what: str, key: str = "path") -> Path:
    if path is None:
        raise InputError(key, f"is required: {what}")
    found = Path(str(path)).expanduser()
    if not found.exists():
        raise InputError(key, f"{found} does not exist. It should be {what}")
    if not (found.is_file() or found.is_dir()):  # a pipe or a device may never end
        raise InputError(key, f"{found} is not an ordinary file. It should be {what}")
    return found


def key_of_part(part: str) -> str:
    """The key that says where a stored part is."""
    return {"train": "path", "val": "val_path"}.get(part, part.replace("val_", "extra_val.", 1))


def held_out_share(val_fraction: float | None, val_path: object, usual: float) -> float:
    """For options that validate on `val_path` if it is given, and else on a share of `path`."""
    if val_fraction and val_path is not None:
        raise InputError("val_fraction", "has no effect, since val_path gives the validation set")
    return 0.0 if val_path is not None else usual if val_fraction is None else val_fraction


def evenly(rows: NDArray[Any], size: int, stored: int) -> Any:
    """Where those of `size` examples lie, that are spread evenly over `stored`."""
    return rows * stored // size


def chunks(array: Any) -> Iterator[NDArray[Any]]:
    """Some rows at a time, so that work on them needs no second copy of the whole."""
    rows = max(1, _CHUNK_VALUES // max(1, math.prod(array.shape[1:])))
    return (array[start : start + rows] for start in range(0, len(array), rows))


def checksum(*arrays: Any) -> str:
    """Enough to notice changed data, at the speed of reading it."""
    import numpy as np

    value = 0
    for array in arrays:
        value = zlib.crc32(repr(array.shape).encode(), value)
        for own in chunks(array) if array.shape else [array]:
            value = zlib.crc32(np.ascontiguousarray(own).data, value)
    return f"{value:08x}"
