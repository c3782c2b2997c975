"""The data source for shards of token ids, which may be larger than memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from harness.data.array_checksum import array_checksum
from harness.data.paths import config_key
from harness.data.source import Source
from harness.data.splits import resolve_val_fraction, spread_evenly
from harness.data.text.shards import ShardSet, find_shard_files, inspect_shard
from harness.engine.feed import Feed
from harness.errors import InputError, check_choice, check_int
from harness.store.schema import DataInfo

if TYPE_CHECKING:
    import torch

    from harness.data.seen_rows import SeenRows
    from harness.data.splits import Rows
    from harness.data.text.passages import Stretch

_DTYPES = ("uint8", "uint16", "uint32", "int16", "int32", "int64")
_DEFAULT_VAL_FRACTION = 0.01
_SAMPLED_WINDOWS = 256


class _WindowRange(NamedTuple):
    """The windows that a split draws on."""

    shards: ShardSet
    windows: range

    def as_stretch(self) -> Stretch:
        """Return the tokens of these windows, with the last one's final target."""
        from harness.data.text.passages import Stretch

        start, _ = self.shards.token_span(self.windows[0])
        _, stop = self.shards.token_span(self.windows[-1])
        return Stretch(self.shards.read_tokens, start, stop)


@dataclass(frozen=True, kw_only=True)
class Tokens(Source):
    """Shards of token ids, as .npy or raw files. Only the windows of a batch are ever read.

    `path` is a file, a folder or a glob pattern, and `dtype` is the type of the ids in raw files.
    An example is a window of `context` tokens of one shard, and its targets are the same window,
    one token later. `vocab_size` defaults to a pretrained model's. The shards at `val_path`
    validate, or else the last `val_fraction` of the windows does, which defaults to 0.01.

    >>> data = Tokens(path="shards/train_*.bin", dtype="uint16", vocab_size=50257)
    """

    path: str | Path | None = None
    val_path: str | Path | None = None
    dtype: str | None = None
    context: int = 256
    vocab_size: int | None = None
    val_limit: int | None = 1024

    def __post_init__(self) -> None:
        val_fraction = resolve_val_fraction(self.val_fraction, self.val_path, _DEFAULT_VAL_FRACTION)
        self._set_field("val_fraction", val_fraction)
        super().__post_init__()
        self._set_field("context", check_int("context", self.context))
        if self.dtype is not None:
            self._set_field("dtype", check_choice("dtype", self.dtype, _DTYPES))

    def example_tokens(self) -> int:
        """Return `context`."""
        return self.context

    def stored_size(self) -> int:
        """Return the number of windows in the training shards, reading only their headers."""
        return self._parts["train"].window_count

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        """Return a feed that reads windows from the shards as they are needed."""
        from harness.data.feeds import MemoryFeed
        from harness.data.order import ComputedOrder
        from harness.data.transfer import array_to_device

        if self.vocab_size is None:
            cause = "is required, since this model has no vocabulary of its own"
            raise InputError("vocab_size", cause)
        vocab_size = check_int("vocab_size", self.vocab_size)
        info = self._check_and_describe(vocab_size)
        splits = self._split_windows()
        splits["val"], seen_rows = self._separate(splits["train"], splits["val"])
        sizes = {}
        for split, (_, windows) in splits.items():
            sizes[split] = self.limited_size(split, len(windows))

        def fetch(split: str, epoch: int, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
            shards, windows = splits[split]
            if sizes[split] < len(windows):
                rows = spread_evenly(rows, sizes[split], len(windows))
            batch = array_to_device(shards.read_windows(windows.start + rows, vocab_size), device)
            return batch[:, :-1], batch[:, 1:]

        return MemoryFeed(
            info=replace(info, seen_rows=seen_rows.stored()),
            sizes=sizes,
            batch_size=self.batch_size,
            seed=seed,
            fetch=fetch,
            make_order=ComputedOrder,
        )

    @cached_property
    def _parts(self) -> dict[str, ShardSet]:
        """The shards of each stored part, with `train` first."""
        parts = {}
        for part, files in self._find_files().items():
            key = config_key(part)
            shards = [inspect_shard(file, self.dtype, key) for file in files]
            parts[part] = ShardSet(key, shards, self.context)
            if parts[part].window_count == 0:
                cause = f"has no shard of its own with over {self.context} tokens, the context"
                raise InputError(key, cause)
        return parts

    def _find_files(self) -> dict[str, list[Path]]:
        patterns = {} if self.val_path is None else {"val": self.val_path}
        val_files = {}
        resolved_val_files: set[Path] = set()
        for part, pattern in (patterns | self.extra_sets).items():
            val_files[part] = find_shard_files(config_key(part), pattern)
            resolved_val_files.update(file.resolve() for file in val_files[part])
        # The training pattern often matches the validation shards too.
        matched_files = find_shard_files("path", self.path)
        train_files = [file for file in matched_files if file.resolve() not in resolved_val_files]
        return {"train": train_files, **val_files}

    def _split_windows(self) -> dict[str, _WindowRange]:
        """Return the windows of each split, before any limit."""
        splits = {}
        for part, shards in self._parts.items():
            splits[part] = _WindowRange(shards, range(shards.window_count))
        if self.val_path is None:
            shards, windows = splits["train"]
            held_out = self.held_out_size(len(windows))
            if held_out == 0:
                cause = "there is nothing to validate on: set it, or val_path"
                raise InputError("val_fraction", cause)
            splits["train"] = _WindowRange(shards, windows[:-held_out])
            splits["val"] = _WindowRange(shards, windows[-held_out:])
        return splits

    def _separate(self, train: _WindowRange, val: _WindowRange) -> tuple[_WindowRange, SeenRows]:
        """Return `val` without any windows that the starting weights know, and the run's record."""
        from harness.data.text.passages import separate_text

        skipped, seen_rows = separate_text(
            train.as_stretch(), val.as_stretch(), self.held_out_share, self.history, self.context
        )
        return val._replace(windows=val.windows[skipped:]), seen_rows

    def _check_and_describe(self, vocab_size: int) -> DataInfo:
        """Read evenly spaced windows of each part, to check their type and to take checksums."""
        import numpy as np

        fingerprinted = []
        training_checksum = None
        for part, shards in self._parts.items():
            windows = np.linspace(0, shards.window_count - 1, _SAMPLED_WINDOWS).astype(np.int64)
            sample = shards.read_windows(np.unique(windows), vocab_size)
            shards.check_dtype_width(sample)
            lengths = np.array(shards.lengths)
            fingerprinted += [lengths, sample]
            if part == "train":
                training_checksum = array_checksum(lengths, sample)
        return DataInfo(
            fingerprint=array_checksum(*fingerprinted),
            training_checksum=training_checksum,
            input_shape=(self.context,),
            num_classes=vocab_size,
            targets="tokens",
        )
