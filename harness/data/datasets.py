"""The data source for the user's own torch datasets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.paths import config_key
from harness.data.source import MAX_WORKERS, Source
from harness.engine.feed import Feed
from harness.errors import InputError, check_int

if TYPE_CHECKING:
    import torch

    from harness.data.examples import ExampleReader
    from harness.store.schema import DataInfo


@dataclass(frozen=True, kw_only=True)
class Datasets(Source):
    """Your own torch datasets, to train, validate and test on.

    Each is map-style, except that `train` may be a stream: an `IterableDataset`, which has no
    epochs. With `test` and no `val`, a tenth of `train` is held out to validate on. `collate`
    turns a list of examples into a batch, and `workers` is the number of processes that read them.
    `num_classes` is passed to a model that takes it, and `tokens_per_example` allows durations in
    tokens.
    """

    train: Any
    val: Any = None
    test: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    workers: int = 0
    num_classes: int | None = None
    tokens_per_example: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_field("workers", check_int("workers", self.workers, 0, MAX_WORKERS))
        if self.num_classes is not None:
            self._set_field("num_classes", check_int("num_classes", self.num_classes))
        if self.tokens_per_example is not None:
            tokens = check_int("tokens_per_example", self.tokens_per_example)
            self._set_field("tokens_per_example", tokens)
        if self.collate is not None and not callable(self.collate):
            cause = "must be a function: {_target_: module.name, _partial_: true}"
            raise InputError("collate", cause)

        for part, dataset in self._datasets().items():
            key = config_key(part) if part in self.extra_sets else part
            _check_dataset(key, dataset)
        if _is_stream(self.train):
            cause = "needs a training set with a length, and this is a stream"
            if self.limit:
                raise InputError("limit", cause)
            if self.val_fraction:
                raise InputError("val_fraction", cause)

    def example_tokens(self) -> int | None:
        """Return `tokens_per_example`."""
        return self.tokens_per_example

    def holds_out_by_default(self) -> bool:
        """Return whether there is a test set to spare, and a training set that has rows to give."""
        return self.val is None and self.test is not None and not _is_stream(self.train)

    def stored_size(self) -> int | None:
        """Return the length of `train`, or None if it is a stream."""
        return None if _is_stream(self.train) else len(self.train)

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        """Return a feed that reads examples from the datasets as they are needed."""
        from torch.utils.data import default_collate

        from harness.data.examples import ExampleReader, example_keys
        from harness.data.feeds import WorkerFeed
        from harness.data.transfer import batch_to_device

        map_style = self._datasets()
        if _is_stream(self.train):
            del map_style["train"]
            self._refuse_to_validate_on_the_test_set_unasked()
        sizes = {part: len(dataset) for part, dataset in map_style.items()}
        splits = self.split(sizes, partial(example_keys, map_style), reads_slowly=True)
        reader = ExampleReader(map_style, splits, self.collate or default_collate, seed)
        feed = WorkerFeed(
            info=self._describe(reader),
            sizes=splits.sizes,
            batch_size=self.batch_size,
            seed=seed,
            read=reader.read_batch,
            finish=lambda split, epoch, rows, batch: batch_to_device(batch, device),
            workers=self.workers,
            pin_memory=device.type == "cuda" and _can_pin_batches(reader),
        )
        if not _is_stream(self.train):
            return feed

        # Only a stream needs torchdata.
        from harness.data.streams import StreamFeed

        return StreamFeed(self.train, reader.collate, feed, device)

    def _refuse_to_validate_on_the_test_set_unasked(self) -> None:
        if self.val is None and self.test is not None and self.val_fraction is None:
            raise InputError(
                "val",
                "is required, since nothing can be held out of a stream. To choose the best "
                "checkpoint on the test set, set val_fraction to 0",
            )

    def _datasets(self) -> dict[str, Any]:
        """Return `train` and each other dataset that was given, by the name of its part."""
        datasets = {"train": self.train}
        if self.val is not None:
            datasets["val"] = self.val
        if self.test is not None:
            datasets["test"] = self.test
        return datasets | self.extra_sets

    def _describe(self, reader: ExampleReader) -> DataInfo:
        from harness.data.examples import describe_examples

        info = describe_examples(reader)
        if _is_stream(self.train):  # its order depends on how many workers read it
            fingerprint = f"{info.fingerprint}, streamed by {self.workers} workers"
            info = replace(info, fingerprint=fingerprint)
        return replace(info, num_classes=self.num_classes, classes=_class_names(self.train))


def _check_dataset(key: str, dataset: object) -> None:
    if hasattr(dataset, "batch_sampler"):
        raise InputError(key, "is a DataLoader. Give its dataset: batches are made here")
    is_map_style = hasattr(dataset, "__len__") and not isinstance(dataset, str | dict)
    if not (is_map_style or _is_stream(dataset)):
        raise InputError(key, f"must be a dataset, {{_target_: module.Class}}, not {dataset!r}")
    if key != "train" and _is_stream(dataset):
        raise InputError(key, "must be map-style, so that each example counts once")


def _can_pin_batches(reader: ExampleReader) -> bool:
    """Judge by the first example of each split whether batches can go to pinned memory."""
    import numpy as np

    from harness.data.transfer import can_be_pinned

    first_row = np.arange(1)
    splits = reader.splits.selections
    return all(can_be_pinned(reader.read_batch(split, 0, first_row)) for split in splits)


def _class_names(dataset: object) -> tuple[str, ...] | None:
    """Return the names of the classes, if the dataset lists them as torchvision's datasets do."""
    names = getattr(dataset, "classes", None)
    if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
        return tuple(names)
    return None


def _is_stream(dataset: object) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(dataset, IterableDataset)
