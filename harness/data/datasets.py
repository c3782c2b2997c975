"""The user's own torch datasets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.source import Source, key_of_part
from harness.engine.feed import Feed
from harness.errors import InputError, check_int
from harness.store.schema import DataInfo

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Datasets(Source):
    """Map-style datasets, or for `train` a stream (an IterableDataset) with no length."""

    train: Any
    val: Any = None
    test: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    workers: int = 0
    num_classes: int | None = None
    tokens_per_example: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "workers", check_int("workers", self.workers, 0, 1024))
        for key in ("num_classes", "tokens_per_example"):
            if getattr(self, key) is not None:
                object.__setattr__(self, key, check_int(key, getattr(self, key)))
        if self.collate is not None and not callable(self.collate):
            raise InputError(
                "collate", "must be a function: {_target_: module.name, _partial_: true}"
            )
        extra = {key_of_part(split): dataset for split, dataset in self.extra_sets.items()}
        for key, dataset in {
            "train": self.train,
            "val": self.val,
            "test": self.test,
            **extra,
        }.items():
            if key != "train" and dataset is None:
                continue
            if hasattr(dataset, "batch_sampler"):
                raise InputError(key, "is a DataLoader. Give its dataset: batches are made here")
            indexed = hasattr(dataset, "__len__") and not isinstance(dataset, str | dict)
            if not (indexed or _is_stream(dataset)):
                raise InputError(
                    key, f"must be a dataset, {{_target_: module.Class}}, not {dataset!r}"
                )
            if key != "train" and _is_stream(dataset):
                raise InputError(key, "must be map-style, so that each example counts once")
        for key in ("limit", "val_fraction"):
            if getattr(self, key) and _is_stream(self.train):
                raise InputError(key, "needs a training set with a length, and this is a stream")

    def example_tokens(self) -> int | None:
        return self.tokens_per_example

    def stored_size(self) -> int | None:
        return None if _is_stream(self.train) else len(self.train)

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        import numpy as np
        from torch.utils.data import default_collate

        from harness.data.examples import Examples, can_be_pinned, describe_examples, moved
        from harness.data.feeds import WorkerFeed

        stored = {p: d for p in ("train", "val", "test") if (d := getattr(self, p)) is not None}
        stored |= self.extra_sets
        splits = self.split({part: len(d) for part, d in stored.items() if not _is_stream(d)})
        parts = {split: (stored[part], rows) for split, (part, rows) in splits.parts.items()}
        examples = Examples(parts, self.collate or default_collate, seed)
        seen = describe_examples(examples)
        if _is_stream(self.train):  # its order depends on how many workers read it
            seen["fingerprint"] += f", streamed by {self.workers} workers"
        feed = WorkerFeed(
            info=DataInfo(
                num_classes=self.num_classes,
                classes=_classes(self.train),
                **seen,
                **splits.info,
            ),
            sizes=splits.sizes,
            batch_size=self.batch_size,
            seed=seed,
            read=examples,
            finish=lambda split, epoch, rows, batch: moved(batch, device),
            workers=self.workers,
            pin_memory=device.type == "cuda"
            and all(can_be_pinned(examples(split, 0, np.arange(1))) for split in parts),
        )
        if not _is_stream(self.train):
            return feed
        from harness.data.streams import StreamFeed

        return StreamFeed(self.train, examples.collate, feed, device)


def _classes(dataset: object) -> tuple[str, ...] | None:
    """Their names, where the dataset has them as torchvision's do."""
    names = getattr(dataset, "classes", None)
    is_names = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return tuple(names) if is_names and names else None


def _is_stream(dataset: object) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(dataset, IterableDataset)
