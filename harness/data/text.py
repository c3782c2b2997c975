"""A text file as byte tokens."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from harness.data.source import Source, checksum, existing
from harness.engine.protocols import Feed
from harness.errors import InputError, number, whole
from harness.store.schema import DataInfo

if TYPE_CHECKING:
    import torch

    from harness.data.feeds import Rows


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
        number("val_fraction", self.val_fraction, 0, 1, strict=True)
        object.__setattr__(self, "context", whole("context", self.context))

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
        content = np.fromfile(existing(self.path, "a text file"), np.uint8)
        tokens, window = on_device(content, device), torch.arange(context + 1, device=device)

        def fetch(split: str, epoch: int, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
            if split == "train":
                start = int(np.random.default_rng([seed, epoch, 1]).integers(context))
            else:
                start = (stored - held + 1) * context
            text = tokens[on_device(start + rows * context, device)[:, None] + window].long()
            return text[:, :-1], text[:, 1:]

        info = DataInfo(
            fingerprint=checksum(content), input_shape=(context,), num_classes=256, targets="tokens"
        )
        sizes = {"train": self.train_size() or 0, "val": min(held, self.limit or held)}
        return MemoryFeed(
            info=info, sizes=sizes, batch_size=self.batch_size, seed=seed, fetch=fetch
        )
