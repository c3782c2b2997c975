"""The base class of data sources, with the settings that every kind of data has."""

from __future__ import annotations

import copy
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.clock import Clock, Duration, nearest_step, parse
from harness.data.seen_rows import History
from harness.data.splits import DEFAULT_VAL_FRACTION, Selection, Splits
from harness.errors import InputError, check_float, check_int, check_list

if TYPE_CHECKING:
    import torch

    from harness.clock.sampled import SampledEpochs
    from harness.data.row_ledger import RowKeys, RowLedger
    from harness.engine.feed import Feed

MAX_WORKERS = 1024


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """A description of some data, from which `load` builds the feed that the engine reads.

    A subclass adds its settings as fields, and implements `stored_size` and `load`. Only `load`
    may be slow or import torch.
    """

    batch_size: int = 64
    batch_ramp: Sequence[Sequence[Duration]] | None = None
    """[batch size, duration] phases, which come before `batch_size` applies."""
    limit: int | None = None
    """The most examples to use of each split."""
    val_fraction: float | None = None
    """The share of the training set to hold out for validation. None is a tenth, if the data has no
    validation set. At 0 its test set validates."""
    val_limit: int | None = None
    """The most examples to use of each validation set."""
    extra_val: Mapping[str, Any] | None = None
    """Further validation sets, by name."""
    history: History | None = field(default=None, init=False, repr=False, compare=False)
    """Which rows the weights that the run starts from have seen. The run fills this in."""

    def __post_init__(self) -> None:
        self._set_field("batch_size", check_int("batch_size", self.batch_size))
        batch_ramp(self.batch_ramp)  # called for its checks
        if self.limit is not None:
            self._set_field("limit", check_int("limit", self.limit))
        if self.val_limit is not None:
            self._set_field("val_limit", check_int("val_limit", self.val_limit))
        _check_extra_val(self.extra_val)
        if self.val_fraction not in (None, 0):
            check_float("val_fraction", self.val_fraction, 0, 1, strict=True)

    @abstractmethod
    def stored_size(self) -> int | None:
        """Return the number of training examples before any is held out, or None for a stream."""

    @abstractmethod
    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        """Read the data, and return a feed whose batches are on `device`.

        `seed` fixes the order of the examples and their random transforms. `scratch` is a folder
        in which the jobs of a sweep may share decoded data.
        """

    def holds_out_by_default(self) -> bool:
        """Return whether a null `val_fraction` holds rows out. This must be quick."""
        return True

    @property
    def held_out_share(self) -> float:
        """The share of the training set that is held out, be `val_fraction` set or null."""
        if self.val_fraction is not None:
            return self.val_fraction
        return DEFAULT_VAL_FRACTION if self.holds_out_by_default() else 0.0

    @property
    def has_validation(self) -> bool:
        """Whether a run on this data is evaluated. This must be quick."""
        return True

    @property
    def needs_val_split(self) -> bool:
        """Whether some rows must serve as the split `val`, even if only those of the test set."""
        return True

    def sampled_epochs(self, seed: int) -> SampledEpochs | None:
        """Return the lengths of the epochs, if they are not simply that of the training set."""
        return None

    def first_batch_size(self, seed: int) -> int:
        """Return the examples in a full first batch, without any `batch_ramp`."""
        return self.batch_size

    def example_tokens(self) -> int | None:
        """Return the number of tokens in each example, or None if there is no fixed number."""
        return None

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
            source._set_field(name, defaults[name])
        return source

    def units(self) -> Clock:
        """Return a clock that can convert epochs, samples and tokens of this data to updates."""
        size = self.train_size()
        if size == 0:
            raise InputError("", "has no training examples")
        steps_per_epoch = None if size is None else math.ceil(Fraction(size, self.batch_size))
        return Clock(
            steps_per_epoch=steps_per_epoch,
            batch_size=self.batch_size,
            examples=size,
            tokens_per_example=self.example_tokens(),
            ramp=batch_ramp(self.batch_ramp),
        )

    def train_size(self) -> int | None:
        """Return the number of examples in an epoch, or None for a stream."""
        stored_size = self.stored_size()
        if stored_size is None:
            return None
        return self.limited_size("train", stored_size - self.held_out_size(stored_size))

    def held_out_size(self, stored_size: int) -> int:
        """Return how many of `stored_size` training examples `val_fraction` holds out."""
        share = self.held_out_share
        # Going through a string makes 0.1 exactly a tenth.
        count = nearest_step(stored_size * Fraction(str(share)))
        if share and self.val_fraction is None:  # the default must do for the smallest data too
            count = max(count, 1)
        if share and not 0 < count < stored_size:
            raise InputError("val_fraction", f"holds out {count} of {stored_size} examples")
        return count

    def limited_size(self, split: str, size: int) -> int:
        """Return how many of a split's `size` examples `limit` and `val_limit` leave in use."""
        if self.limit is not None:
            size = min(size, self.limit)
        if self.val_limit is not None and split.startswith("val"):
            size = min(size, self.val_limit)
        return size

    @property
    def extra_sets(self) -> dict[str, Any]:
        """The sets in `extra_val` that are not None, by the names of their splits: `val_<name>`."""
        extra_val = self.extra_val or {}
        return {f"val_{name}": data for name, data in extra_val.items() if data is not None}

    def _by_part(self, train: Any, val: Any, test: Any) -> dict[str, Any]:
        """Return `train`, any `val` and `test`, and the extra sets, by their parts' names."""
        parts = {"train": train}
        if val is not None:
            parts["val"] = val
        if test is not None:
            parts["test"] = test
        return parts | self.extra_sets

    def split(
        self, part_sizes: Mapping[str, int], row_keys: RowKeys, reads_slowly: bool = False
    ) -> Splits:
        """Choose the rows of each split, from stored parts of the given sizes.

        This applies `val_fraction` and the limits. The choice is random, since files are often
        sorted by class, and the same for every seed, so that seeds are compared on the same
        examples. `row_keys` tells rows by their content, so that those in the `history` stay on
        their side. If it `reads_slowly`, it is asked for few of them.
        """
        import numpy as np

        from harness.data.row_ledger import RowLedger

        shuffled_parts = {}
        for part, size in part_sizes.items():
            if not size:
                raise InputError("", f"the {part} set is empty")
            shuffled_parts[part] = Selection(part, np.random.RandomState(0).permutation(size))

        ledger = RowLedger(row_keys, self.held_out_share, self.history, reads_slowly)
        selections = {}
        for split, (part, rows) in self._assign_parts(shuffled_parts, ledger).items():
            size = self.limited_size(split, len(rows))
            selections[split] = Selection(part, np.sort(rows[:size]))
        selections, seen_rows = ledger.settle(selections)
        return Splits(selections, seen_rows.stored())

    def _assign_parts(
        self, parts: Mapping[str, Selection], ledger: RowLedger
    ) -> dict[str, Selection]:
        """Decide which of the shuffled `parts` serves as which split."""
        splits = {}
        if "train" in parts:  # a stream has no rows to choose from
            splits["train"] = parts["train"]

        # The first of these validates. The second, if there is one, is the test set.
        unseen = [parts[part] for part in ("val", "test") if part in parts]
        if self.held_out_share:
            if len(unseen) == 2:
                raise InputError("val_fraction", "the data has a validation and a test set already")
            rows = parts["train"].rows
            held_out_rows, training_rows = ledger.hold_out(rows, self.held_out_size(len(rows)))
            splits["train"] = Selection("train", training_rows)
            unseen.insert(0, Selection("train", held_out_rows))
        if self.needs_val_split:
            if not unseen:
                cause = "there is nothing to validate on: set it, say to 0.1"
                raise InputError("val_fraction", cause)
            splits["val"] = unseen.pop(0)
        if unseen:
            splits["test"] = unseen[0]

        for part, selection in parts.items():
            if part.startswith("val_"):
                splits[part] = selection
        return splits

    def _set_field(self, name: str, value: object) -> None:
        """Assign to a field of this frozen dataclass, while it is still being built."""
        object.__setattr__(self, name, value)


def batch_ramp(phases: Any) -> tuple[tuple[int, Duration], ...]:
    """Check the value of `data.batch_ramp`, and return it as (batch size, duration) pairs."""
    if phases in (None, [], ()):
        return ()
    ramp = []
    for index, phase in enumerate(check_list("batch_ramp", phases)):
        key = f"batch_ramp[{index}]"
        if not isinstance(phase, list | tuple) or len(phase) != 2:
            cause = f"must be [batch size, duration], as in [[16,10%],[32,20%]], not {phase!r}"
            raise InputError(key, cause)
        batch_size, duration = phase
        parse(key, duration)  # called for its checks
        ramp.append((check_int(key, batch_size), duration))
    return tuple(ramp)


def _check_extra_val(extra_val: object) -> None:
    if extra_val is None:
        return
    if not isinstance(extra_val, Mapping):
        raise InputError("extra_val", "must map names to validation sets, as in {news: PATH}")
    for name in extra_val:
        if not re.fullmatch(r"\w+", str(name)):
            cause = f"{name!r} must be letters, digits and _, to name a column"
            raise InputError("extra_val", cause)
