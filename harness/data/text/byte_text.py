"""The data source for a text file, whose bytes are the tokens."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.array_checksum import array_checksum
from harness.data.paths import check_path, config_key
from harness.data.source import Source
from harness.data.splits import DEFAULT_VAL_FRACTION, spread_evenly
from harness.engine.feed import Feed
from harness.errors import InputError, check_float, check_int
from harness.store.schema import DataInfo

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from harness.data.seen_rows import SeenRows
    from harness.data.splits import Rows

log = logging.getLogger(__name__)

_VOCABULARY_SIZE = 256
_MIN_WINDOWS = 3  # one to train on, one to validate on, and one that leaves room for the shift
_BYTES_CHECKED_FOR_UTF8 = 2**20
_SHIFT_STREAM = 1  # ends the seed of an epoch's shift; the seed of its order ends in 0


@dataclass(frozen=True, kw_only=True)
class Text(Source):
    """The text file at `path`, with its bytes as tokens.

    An example is a window of `context` bytes, and its targets are the same window, one byte later.
    The training windows tile the text, from a shift that is drawn anew each epoch. The last
    `val_fraction` of the file validates.

    >>> data = Text(path="book.txt", context=128)
    """

    path: str | Path | None = None
    context: int = 64
    val_fraction: float | None = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.val_fraction is None:
            self._set_field("val_fraction", DEFAULT_VAL_FRACTION)
        check_float("val_fraction", self.val_fraction, 0, 1, strict=True)
        self._set_field("context", check_int("context", self.context))

    def example_tokens(self) -> int:
        """Return `context`."""
        return self.context

    def stored_size(self) -> int:
        """Return the number of whole windows, leaving room for the shift and the last target."""
        path = check_path("path", self.path, "a text file")
        too_few_bytes = _MIN_WINDOWS * self.context
        if not path.is_file() or path.stat().st_size <= too_few_bytes:
            raise InputError("path", f"{path} must be a file of over {too_few_bytes} bytes")
        return self._count_windows(path.stat().st_size) - 1

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        """Read the file, and return a feed that keeps its bytes on the device, if they fit."""
        import numpy as np
        import torch

        from harness.data.feeds import MemoryFeed
        from harness.data.transfer import array_to_device, storage_device
        from harness.system.tensors import to_device

        stored_size = self.stored_size()
        held_out = self.held_out_size(stored_size)
        text = _read_bytes("path", self.path)
        extra_texts = self._read_extra_texts()

        storage = storage_device([text, *extra_texts.values()], device)
        tokens = {"train": array_to_device(text, storage)}
        tokens["val"] = tokens["train"]
        train_size = self.limited_size("train", stored_size - held_out)
        # One window lies unused before these, so that no shifted training window reaches them.
        held_out_windows = range(stored_size - held_out + 1, stored_size + 1)
        skipped, seen_rows = self._separate(text, train_size, held_out_windows)
        val_windows = {"val": held_out_windows[skipped:]}
        for split, extra_text in extra_texts.items():
            tokens[split] = array_to_device(extra_text, storage)
            val_windows[split] = range(self._count_windows(len(extra_text)))

        sizes = {}
        for split, windows in val_windows.items():
            sizes[split] = self.limited_size(split, len(windows))
        sizes["train"] = train_size
        offsets = torch.arange(self.context + 1, device=storage)  # one more, for the last target

        def fetch(split: str, epoch: int, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
            if split == "train":
                generator = np.random.default_rng([seed, epoch, _SHIFT_STREAM])
                first_byte = int(generator.integers(self.context))
            else:
                first_byte = val_windows[split].start * self.context
                if self.val_limit:
                    rows = spread_evenly(rows, sizes[split], len(val_windows[split]))
            starts = array_to_device(first_byte + rows * self.context, storage)
            batch = to_device(tokens[split][starts[:, None] + offsets], device).long()
            return batch[:, :-1], batch[:, 1:]

        info = DataInfo(
            fingerprint=array_checksum(text, *extra_texts.values()),
            training_checksum=array_checksum(text),
            input_shape=(self.context,),
            num_classes=_VOCABULARY_SIZE,
            targets="tokens",
            tokens_are_bytes=True,
            seen_rows=seen_rows.stored(),
        )
        return MemoryFeed(
            info=info, sizes=sizes, batch_size=self.batch_size, seed=seed, fetch=fetch
        )

    def _separate(
        self, text: NDArray[Any], train_size: int, held_out: range
    ) -> tuple[int, SeenRows]:
        """Return how many held-out windows the starting weights were trained on, and the record."""
        from harness.data.text.passages import Stretch, separate_text

        def read(start: int, stop: int) -> NDArray[Any]:
            return text[start:stop]

        train = Stretch(read, 0, (train_size + 1) * self.context)  # one more, for the shift
        val = Stretch(read, held_out.start * self.context, held_out.stop * self.context + 1)
        return separate_text(train, val, self.held_out_share, self.history, self.context)

    def _count_windows(self, length: int) -> int:
        """Return how many windows tile `length` bytes, the last of which is only a target."""
        return (length - 1) // self.context

    def _read_extra_texts(self) -> dict[str, NDArray[Any]]:
        """Return the bytes of each file in `extra_val`, by the name of its split."""
        texts = {}
        for split, file in self.extra_sets.items():
            key = config_key(split)
            texts[split] = _read_bytes(key, file)
            if len(texts[split]) <= self.context:
                raise InputError(key, f"{file} must have over {self.context} bytes")
        return texts


def _read_bytes(key: str, file: str | Path | None) -> NDArray[Any]:
    """Return the bytes of a file, with a warning if they are not UTF-8 text."""
    import numpy as np

    path = check_path(key, file, "a text file")
    content = np.fromfile(path, np.uint8)
    start = content[:_BYTES_CHECKED_FOR_UTF8].tobytes().decode(errors="replace")
    # The last character is left out, since the slice may have cut it in two.
    if "\0" in start or "\N{REPLACEMENT CHARACTER}" in start[:-1]:
        log.warning(
            "data.%s: %s is not UTF-8 text, and its bytes are learned as they are. Unpack an "
            "archive, save other text as UTF-8, and use data=tokens for token ids",
            key,
            path,
        )
    return content
