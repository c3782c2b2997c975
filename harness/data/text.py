"""A text file as byte tokens."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.source import Source, checksum, evenly, existing, key_of_part
from harness.engine.feed import Feed
from harness.errors import InputError, check_float, check_int
from harness.store.schema import DataInfo

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from harness.data.feeds import Rows

log = logging.getLogger(__name__)

_LOOKED_AT = 2**20


@dataclass(frozen=True, kw_only=True)
class Text(Source):
    """An example is a window of `context` bytes. The file's last `val_fraction` validates.

    Training windows tile the text, from a shift that is drawn anew each epoch.
    """

    path: str | Path | None = None
    context: int = 64
    val_fraction: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float("val_fraction", self.val_fraction, 0, 1, strict=True)
        object.__setattr__(self, "context", check_int("context", self.context))

    def example_tokens(self) -> int:
        return self.context

    def stored_size(self) -> int:
        """Whole windows, leaving room for the shift and for the last target."""
        path = existing(self.path, "a text file")
        if not path.is_file() or path.stat().st_size < 3 * self.context + 1:
            raise InputError("path", f"{path} must be a file of over {3 * self.context} bytes")
        return (path.stat().st_size - 1) // self.context - 1

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        import numpy as np
        import torch

        from harness.data.feeds import MemoryFeed, on_device

        stored, context = self.stored_size(), self.context
        held = self.held_out(stored)
        content = _bytes_of(self.path, "path")
        tokens, window = on_device(content, device), torch.arange(context + 1, device=device)

        # For each validation set: its tokens, and the windows that are its own.
        sets = {"val": (tokens, range(stored - held + 1, stored + 1))}
        contents = [content]
        for split, file in self.extra_sets.items():
            contents.append(_bytes_of(file, key_of_part(split)))
            if len(contents[-1]) <= context:
                raise InputError(key_of_part(split), f"{file} must have over {context} bytes")
            sets[split] = (
                on_device(contents[-1], device),
                range((len(contents[-1]) - 1) // context),
            )
        sizes = {s: min(len(own), self.most(s) or len(own)) for s, (_, own) in sets.items()}

        def fetch(split: str, epoch: int, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
            if split == "train":
                own, start = tokens, int(np.random.default_rng([seed, epoch, 1]).integers(context))
            else:
                own, windows = sets[split]
                start = windows.start * context
                rows = evenly(rows, sizes[split], len(windows)) if self.val_limit else rows
            text = own[on_device(start + rows * context, device)[:, None] + window].long()
            return text[:, :-1], text[:, 1:]

        info = DataInfo(
            fingerprint=checksum(*contents),
            training_checksum=checksum(content),
            input_shape=(context,),
            num_classes=256,
            targets="tokens",
            tokens_are_bytes=True,
        )
        sizes["train"] = self.train_size() or 0
        return MemoryFeed(
            info=info, sizes=sizes, batch_size=self.batch_size, seed=seed, fetch=fetch
        )


def _bytes_of(file: str | Path | None, key: str) -> NDArray[Any]:
    import numpy as np

    content = np.fromfile(path := existing(file, "a text file", key), np.uint8)
    start = content[:_LOOKED_AT].tobytes().decode(errors="replace")
    if "\0" in start or "\ufffd" in start[:-1]:
        log.warning(
            "data.%s: %s is not UTF-8 text, and its bytes are learned as they are. Unpack an "
            "archive, save other text as UTF-8, and use data=tokens for token ids",
            *(key, path),
        )
    return content
