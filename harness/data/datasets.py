"""The data source for the user's own torch datasets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.data.paths import config_key
from harness.data.source import MAX_WORKERS, Source
from harness.engine.feed import Feed
from harness.errors import InputError, as_input_error, check_bool, check_int

if TYPE_CHECKING:
    import torch

    from harness.data.examples import ExampleReader
    from harness.data.sampling import Sampling
    from harness.data.splits import Rows, Splits
    from harness.store.schema import DataInfo

SAMPLED = "sampled as"
"""These words in a fingerprint say that a sampler chose the rows, and precede their checksum."""


class OwnBatching(NamedTuple):
    """How a user's loader goes through a set that is scored."""

    rows: Rows
    batch_numbers: Rows
    """For each of `rows`, the batch that it is in."""
    collate: Callable[[list[Any]], Any]


@dataclass(frozen=True, kw_only=True)
class Datasets(Source):
    """Your own torch datasets, to train, validate and test on.

    Each is map-style, except that `train` may be a stream: an `IterableDataset`, which has no
    epochs. With `test` and no `val`, a tenth of `train` is held out to validate on. `collate`
    turns a list of examples into a batch, and `workers` is the number of processes that read them.
    `num_classes` is passed to a model that takes it, and `tokens_per_example` allows durations in
    tokens.

    `sampler` and `batch_sampler` are torch's, or functions that make one from `train`. `drop_last`
    leaves out an epoch's short last batch. `val_collate` replaces `collate` where a set is scored.
    With neither `val` nor `test`, there are no evaluations.

    >>> import torch
    >>> examples = torch.utils.data.TensorDataset(torch.randn(100, 4), torch.randn(100, 1))
    >>> data = Datasets(train=examples, val_fraction=0.2, batch_size=16)
    """

    train: Any
    val: Any = None
    test: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    workers: int = 0
    num_classes: int | None = None
    tokens_per_example: int | None = None
    sampler: Any = None
    batch_sampler: Any = None
    drop_last: bool | None = None
    val_collate: Callable[[list[Any]], Any] | None = None
    _sampler_setting: str | None = field(default=None, init=False, repr=False, compare=False)
    """The setting to blame for the sampler, if it came with a loader."""
    _sets_epoch: bool | None = field(default=None, init=False, repr=False, compare=False)
    """False if a stream is not told of its epochs. The run fills this in."""
    _samplings: dict[int, Sampling] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_field("workers", check_int("workers", self.workers, 0, MAX_WORKERS))
        if self.num_classes is not None:
            self._set_field("num_classes", check_int("num_classes", self.num_classes))
        if self.tokens_per_example is not None:
            tokens = check_int("tokens_per_example", self.tokens_per_example)
            self._set_field("tokens_per_example", tokens)
        for key, collate in {"collate": self.collate, "val_collate": self.val_collate}.items():
            if collate is not None and not callable(collate):
                cause = "must be a function: {_target_: module.name, _partial_: true}"
                raise InputError(key, cause)

        for part, dataset in self._datasets().items():
            key = config_key(part) if part in self.extra_sets else part
            _check_dataset(key, dataset)
        if is_stream(self.train):
            cause = "needs a training set with a length, and this is a stream"
            if self.limit:
                raise InputError("limit", cause)
            if self.val_fraction:
                raise InputError("val_fraction", cause)
        self._check_batching()

    def example_tokens(self) -> int | None:
        """Return `tokens_per_example`."""
        return self.tokens_per_example

    def holds_out_by_default(self) -> bool:
        """Return whether there is a test set to spare, and a training set that has rows to give."""
        has_rows_to_give = not is_stream(self.train) and self._sampler() is None
        return self.val is None and self.test is not None and has_rows_to_give

    @property
    def needs_val_split(self) -> bool:
        """Whether there is `val`, or rows to hold out, or a test set that is to validate."""
        test_set_validates = self.test is not None and self.val_fraction == 0
        return self.val is not None or bool(self.held_out_share) or test_set_validates

    @property
    def has_validation(self) -> bool:
        """Whether there is any set to validate on."""
        return self.needs_val_split or bool(self.extra_sets)

    def stored_size(self) -> int | None:
        """Return the length of `train`, or None if it is a stream."""
        return None if is_stream(self.train) else len(self.train)

    def sampled_epochs(self, seed: int) -> Sampling | None:
        """Return the epochs that the sampler or `drop_last` gives, if either is set."""
        sampler = self._sampler()
        if sampler is None and not self.drop_last:
            return None
        if seed not in self._samplings:
            from harness.data.sampling import Sampling

            is_batch_sampler = self.batch_sampler is not None
            self._samplings[seed] = Sampling(
                self._sampler_setting or f"data.{self._batching_keys()[0]}",
                self.train,
                sampler if isinstance(sampler, Iterable | None) else self._make_sampler(sampler),
                size=self.train_size() or 0,
                batch_size=None if is_batch_sampler else self.batch_size,
                drop_last=bool(self.drop_last),
                seed=seed,
            )
        return self._samplings[seed]

    def first_batch_size(self, seed: int) -> int:
        """Return the examples in the first batch."""
        sampling = self.sampled_epochs(seed)
        return sampling.first_batch_size() if sampling else self.batch_size

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        """Return a feed that reads examples from the datasets as they are needed."""
        return self.load_with(seed, device, own_batching={}, worker_init=None)

    def load_with(
        self,
        seed: int,
        device: torch.device,
        own_batching: Mapping[str, OwnBatching],
        worker_init: Callable[[int], None] | None,
    ) -> Feed:
        """As `load`, with what a user's loaders add: the batches of some parts, by their names."""
        from harness.data.feeds import WorkerFeed
        from harness.data.sampled_feed import SampledFeed
        from harness.data.transfer import batch_to_device

        sampling = self.sampled_epochs(seed)
        reader = self._make_reader(seed, sampling, own_batching)
        make_feed = partial(SampledFeed, sampling=sampling) if sampling else WorkerFeed
        feed = make_feed(
            info=self._describe(reader, sampling),
            sizes=reader.splits.sizes,
            batch_size=self.batch_size,
            seed=seed,
            eval_batches=_eval_batches(reader.splits, own_batching),
            read=reader.read_batch,
            finish=lambda split, epoch, rows, batch: batch_to_device(batch, device),
            workers=self.workers,
            pin_memory=device.type == "cuda" and _can_pin_batches(reader),
            worker_init=worker_init,
        )
        if not is_stream(self.train):
            return feed

        # Only a stream needs torchdata.
        from harness.data.streams import StreamFeed

        return StreamFeed(self.train, reader.collate, feed, device, self._sets_epoch is not False)

    def _make_reader(
        self, seed: int, sampling: Sampling | None, own_batching: Mapping[str, OwnBatching]
    ) -> ExampleReader:
        """Choose the rows and the collate function of each split."""
        import numpy as np
        from torch.utils.data import Subset, default_collate

        from harness.data.examples import ExampleReader, example_keys
        from harness.data.random_collate import warn_of_random_collate

        map_style = self._datasets()
        if is_stream(self.train):
            del map_style["train"]
            self._refuse_to_validate_on_the_test_set_unasked()
        for part, batching in own_batching.items():
            map_style[part] = Subset(map_style[part], batching.rows.tolist())
        sizes = {part: len(dataset) for part, dataset in map_style.items()}

        # A sampler may keep to some rows of a dataset whose other rows validate.
        keyed = dict(map_style)
        if sampling and self._sampler() is not None:
            trained_rows = np.resize(np.unique(sampling.first_pass().rows), sizes["train"])
            keyed["train"] = Subset(self.train, np.sort(trained_rows).tolist())
        splits = self.split(sizes, partial(example_keys, keyed), reads_slowly=True)

        scored = {split: part for split, (part, _) in splits.selections.items() if split != "train"}
        collates = {}
        for split, part in scored.items():
            collate = own_batching[part].collate if part in own_batching else self.val_collate
            if collate:
                collates[split] = collate
        reader = ExampleReader(map_style, splits, self.collate or default_collate, seed, collates)
        if self.collate and scored and not collates:
            warn_of_random_collate(reader, next(iter(scored)))
        return reader

    def _sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def _make_sampler(self, factory: Callable[[Any], Any]) -> Any:
        from harness.engine.randomness import preserve_generators, reseed

        with as_input_error(self._batching_keys()[0]), preserve_generators():
            reseed("sampler")  # it may draw random numbers as it is built
            return factory(self.train)

    def _batching_keys(self) -> list[str]:
        """Return those of the keys that decide an epoch's batches which are set."""
        keys = [key for key in ("sampler", "batch_sampler") if getattr(self, key) is not None]
        if self.drop_last:
            keys.append("drop_last")
        return keys

    def _check_batching(self) -> None:
        if self.drop_last is not None:
            self._set_field("drop_last", check_bool("drop_last", self.drop_last) or None)
        if self.val_collate is not None and not self.has_validation and self.test is None:
            raise InputError("val_collate", "has no effect, since there is no set to score")
        if self.val_limit is not None and not self.has_validation:
            raise InputError("val_limit", "has no effect, since there is no validation set")
        keys = self._batching_keys()
        if not keys:
            return
        if is_stream(self.train):
            raise InputError(keys[0], "needs a training set with a length, and this is a stream")
        if self.batch_ramp:
            raise InputError("batch_ramp", f"can't be combined with {keys[0]}")
        if "batch_sampler" in keys and len(keys) > 1:
            keys.remove("batch_sampler")
            raise InputError(keys[0], "has no effect, since batch_sampler makes the batches")
        sampler = self._sampler()
        if sampler is None:
            return
        is_sampler = isinstance(sampler, Iterable) and not isinstance(sampler, str | dict)
        if not (is_sampler or callable(sampler)):
            raise InputError(keys[0], f"must be like {{_target_: module.Class}}, not {sampler!r}")
        if self.limit or self.val_fraction:
            cause = f"would take away rows that {keys[0]} chooses from. Give other datasets"
            raise InputError("limit" if self.limit else "val_fraction", cause)

    def _refuse_to_validate_on_the_test_set_unasked(self) -> None:
        if self.val is None and self.test is not None and self.val_fraction is None:
            raise InputError(
                "val",
                "is required, since nothing can be held out of a stream. To choose the best "
                "checkpoint on the test set, set val_fraction to 0",
            )

    def _datasets(self) -> dict[str, Any]:
        """Return `train` and each other dataset that was given, by the name of its part."""
        return self._by_part(self.train, self.val, self.test)

    def _describe(self, reader: ExampleReader, sampling: Sampling | None) -> DataInfo:
        from harness.data.array_checksum import array_checksum
        from harness.data.examples import describe_examples

        info = describe_examples(reader)
        if is_stream(self.train):  # its order depends on how many workers read it
            fingerprint = f"{info.fingerprint}, streamed by {self.workers} workers"
            info = replace(info, fingerprint=fingerprint)
        if sampling and self._sampler() is not None:
            first_pass = [array for array in sampling.first_pass() if array is not None]
            fingerprint = f"{info.fingerprint}, {SAMPLED} {array_checksum(*first_pass)}"
            info = replace(info, fingerprint=fingerprint)
        return replace(info, num_classes=self.num_classes, classes=_class_names(self.train))


def _eval_batches(splits: Splits, own_batching: Mapping[str, OwnBatching]) -> dict[str, list[Rows]]:
    """Return the rows of each batch of the splits that come from a loader."""
    import numpy as np

    batches = {}
    for split, (part, rows) in splits.selections.items():
        if part in own_batching:
            batch_starts = np.flatnonzero(np.diff(own_batching[part].batch_numbers[rows])) + 1
            batches[split] = np.split(np.arange(len(rows)), batch_starts)
    return batches


def _check_dataset(key: str, dataset: object) -> None:
    if hasattr(dataset, "batch_sampler"):
        raise InputError(key, "is a DataLoader. Give its dataset, or use harness.data.Loaders")
    is_map_style = hasattr(dataset, "__len__") and not isinstance(dataset, str | dict)
    if not (is_map_style or is_stream(dataset)):
        raise InputError(key, f"must be a dataset, {{_target_: module.Class}}, not {dataset!r}")
    if key != "train" and is_stream(dataset):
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


def is_stream(dataset: object) -> bool:
    """Return whether a dataset is an `IterableDataset`."""
    from torch.utils.data import IterableDataset

    return isinstance(dataset, IterableDataset)
