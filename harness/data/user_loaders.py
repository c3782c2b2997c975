"""The data source for the user's own torch `DataLoader`s."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.clock import Clock
from harness.data.datasets import Datasets, OwnBatching, is_stream
from harness.data.paths import config_key
from harness.data.source import Source
from harness.engine.feed import Feed
from harness.errors import InputError

if TYPE_CHECKING:
    import torch

    from harness.clock.sampled import SampledEpochs


@dataclass(frozen=True, kw_only=True)
class Loaders(Source):
    """Your own torch `DataLoader`s, to train, validate and test on.

    One batch of `train` is one update, and one pass over it is an epoch. Each loader's dataset,
    sampler, batch size and collate function are used, and the workers of `train`. So `batch_size`,
    `batch_ramp`, `limit` and `val_fraction` are refused.

    Without `val` there are no evaluations. `test` is scored once, at the end, and `extra_val` takes
    further loaders, by name. `num_classes` is the number of classes, and `tokens_per_example`
    allows durations in tokens.

    >>> import torch
    >>> examples = torch.utils.data.TensorDataset(torch.randn(100, 4), torch.randn(100, 1))
    >>> data = Loaders(train=torch.utils.data.DataLoader(examples, batch_size=16, shuffle=True))
    """

    train: Any
    val: Any = None
    test: Any = None
    num_classes: int | None = None
    tokens_per_example: int | None = None
    datasets: Datasets = field(init=False, repr=False, compare=False)
    """The loaders' datasets and settings, as the source that does all the work."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("batch_size", "batch_ramp", "limit"):
            if getattr(self, key) != getattr(Source, key):
                raise InputError(key, "has no effect, since the loaders decide the batches")
        if self.val_fraction:
            raise InputError("val_fraction", "can't divide a loader. Give another one as val")
        for part, loader in self._loaders().items():
            _check_loader(self._key(part), loader)
        self._set_field("datasets", self._as_datasets())

    @property
    def has_validation(self) -> bool:
        """Whether there is a loader to validate on."""
        return self.datasets.has_validation

    def holds_out_by_default(self) -> bool:
        """Return False, since a loader's rows are its sampler's to choose."""
        return False

    def stored_size(self) -> int | None:
        """Return the length of the training loader's dataset, or None if it is a stream."""
        return self.datasets.stored_size()

    def units(self) -> Clock:
        """Return a clock with the training loader's batch size."""
        return self.datasets.units()

    def sampled_epochs(self, seed: int) -> SampledEpochs | None:
        """Return the epochs of the training loader's sampler."""
        return self.datasets.sampled_epochs(seed)

    def first_batch_size(self, seed: int) -> int:
        """Return the examples in the training loader's first batch."""
        return self.datasets.first_batch_size(seed)

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        """Return a feed that gives the loaders' batches."""
        batching = {}
        for part, loader in self._loaders().items():
            if part != "train":
                batching[part] = _evaluation_batching(self._key(part), loader)
        datasets = self.datasets.with_defaults({"history": self.history})
        assert isinstance(datasets, Datasets)
        return datasets.load_with(seed, device, batching, self.train.worker_init_fn)

    def _as_datasets(self) -> Datasets:
        train = self.train
        settings: dict[str, Any] = {"batch_size": train.batch_size or 1}
        if not is_stream(train.dataset):
            settings = _sampling_of(train)
        datasets = Datasets(
            **settings,
            train=train.dataset,
            val=None if self.val is None else self.val.dataset,
            test=None if self.test is None else self.test.dataset,
            extra_val={
                part.removeprefix("val_"): loader.dataset
                for part, loader in self.extra_sets.items()
            },
            collate=_collate_of(train),
            workers=train.num_workers,
            val_fraction=self.val_fraction,
            val_limit=self.val_limit,
            num_classes=self.num_classes,
            tokens_per_example=self.tokens_per_example,
        )
        datasets._set_field("_sampler_setting", "data.train")
        return datasets

    def _loaders(self) -> dict[str, Any]:
        return self._by_part(self.train, self.val, self.test)

    def _key(self, part: str) -> str:
        return config_key(part) if part in self.extra_sets else part


def _check_loader(key: str, loader: Any) -> None:
    from torch.utils.data import DataLoader

    if not isinstance(loader, DataLoader):
        name = type(loader).__name__
        raise InputError(key, f"must be a DataLoader, and is a {name}. Datasets takes a dataset")
    if type(loader).__iter__ is not DataLoader.__iter__:
        cause = "has an __iter__ of its own, which would not be called. Give a plain DataLoader"
        raise InputError(key, f"{type(loader).__name__} {cause}")


def _sampling_of(loader: Any) -> dict[str, Any]:
    """Return the settings of `Datasets` that give a loader's batches."""
    from torch.utils.data import BatchSampler

    batches = loader.batch_sampler
    if batches is None:  # each item of the dataset is a whole batch
        return {"sampler": loader.sampler, "batch_size": 1}
    if type(batches) is not BatchSampler:
        return {"batch_sampler": batches}
    return {
        "sampler": batches.sampler,
        "batch_size": batches.batch_size,
        "drop_last": batches.drop_last or None,
    }


def _collate_of(loader: Any) -> Callable[[list[Any]], Any]:
    if loader.batch_sampler is None:
        return partial(_convert_only_item, loader.collate_fn)
    collate: Callable[[list[Any]], Any] = loader.collate_fn
    return collate


def _convert_only_item(convert: Callable[[Any], Any], items: list[Any]) -> Any:
    return convert(items[0])


def _evaluation_batching(key: str, loader: Any) -> OwnBatching:
    """List a loader's batches once. They are the same in every evaluation, and for every seed."""
    import numpy as np

    from harness.data.sampling import Sampling

    settings = _sampling_of(loader)
    batch_size = settings.get("batch_size")
    sampling = Sampling(
        f"data.{key}",
        loader.dataset,
        settings["sampler" if batch_size else "batch_sampler"],
        size=len(loader.dataset),
        batch_size=batch_size,
        drop_last=bool(settings.get("drop_last")),
        seed=0,
    )
    sampled = sampling.first_pass()
    sizes = [len(rows) for rows in sampled.batches(batch_size or 1)]
    batch_numbers = np.repeat(np.arange(len(sizes)), sizes)
    return OwnBatching(sampled.rows, batch_numbers, _collate_of(loader))
