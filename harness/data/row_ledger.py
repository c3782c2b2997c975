"""Keep the rows that a run validates on apart from those that its weights were trained on."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from harness.data.seen_rows import History, SeenRows, key_array
from harness.data.splits import NO_UNTRAINED_ROWS_ADVICE, Selection
from harness.errors import InputError

if TYPE_CHECKING:
    from harness.data.seen_rows import Keys
    from harness.data.splits import Rows

    RowKeys = Callable[[str, Rows], Keys]
    """Takes a stored part and some of its rows, and gives the key of each."""

log = logging.getLogger(__name__)

# Where rows are slow to read, only so many get their keys.
_SAMPLED_ROWS = 64
_SAMPLED_HELD_OUT_ROWS = 2048


class RowLedger:
    """Chooses the rows to hold out, checks all splits for trained rows, and writes the record.

    `share` is the share to hold out. With `is_sample`, rows are slow to read, so all of them are
    only looked at if the data differs from that of the `history`.
    """

    def __init__(
        self, row_keys: RowKeys, share: float, history: History | None, is_sample: bool
    ) -> None:
        self._row_keys = row_keys
        self._share = share
        self._seen = history.seen if history else SeenRows()
        self._purpose = history.purpose if history else "train"
        self._ranks_by_val = history.ranks_by_val if history else True
        self._is_sample = is_sample
        self._stored_size = 0
        self._held_out_rows = key_array()

    def hold_out(self, shuffled_rows: Rows, count: int) -> tuple[Rows, Rows]:
        """Divide the training part's rows into up to `count` to validate on, and those to train on.

        There are always as many to train on, since the length of an epoch is known beforehand.
        """
        self._stored_size = len(shuffled_rows)
        if not len(self._seen.trained):
            held_out = shuffled_rows[:count]
        elif self._has_the_same_held_out_rows():
            held_out = self._seen.held_out_rows
        else:
            held_out = self._untrained_rows(shuffled_rows)[:count]
            if len(held_out) < count and not self._ranks_by_val:
                held_out = shuffled_rows[:count]
            self._check_enough(len(held_out), count)
        self._held_out_rows = held_out
        others = shuffled_rows[~np.isin(shuffled_rows, held_out)]
        return held_out, others[count - len(held_out) :]

    def settle(self, splits: Mapping[str, Selection]) -> tuple[dict[str, Selection], SeenRows]:
        """Return the splits, less any trained rows that are new in `val`, and the run's record."""
        splits = dict(splits)
        is_stored_set = "val" in splits and not self._share
        if is_stored_set and len(self._seen.trained) and not self._is_sample:
            splits["val"] = self._without_trained_rows(splits["val"])
        if self._purpose == "resume":
            return splits, self._seen

        keys = {split: self._keys(selection) for split, selection in splits.items()}
        trained = self._seen.trained
        training_keys = keys.pop("train", key_array())
        if self._purpose == "train":
            trained = np.union1d(trained, training_keys)
        for split, split_keys in keys.items():
            self._warn_of_trained_rows(split, split_keys, trained)

        keyed_rows = self._held_out_rows
        if self._is_sample:
            keyed_rows = keyed_rows[:_SAMPLED_HELD_OUT_ROWS]
        lacks_some_keys = self._is_sample and len(training_keys) == _SAMPLED_ROWS
        return splits, SeenRows(
            share=self._share,
            trained=trained,
            is_sample=self._seen.is_sample or lacks_some_keys,
            scored=np.unique(np.concatenate([key_array(), *keys.values()])),
            stored_size=self._stored_size,
            held_out_rows=self._held_out_rows.copy(),
            held_out_keys=self._row_keys("train", keyed_rows) if self._share else key_array(),
        )

    def _has_the_same_held_out_rows(self) -> bool:
        seen = self._seen
        if (seen.share, seen.stored_size) != (self._share, self._stored_size):
            return False
        if self._purpose == "resume":  # the data's fingerprint will show if it has changed
            return True
        keyed_rows = seen.held_out_rows[: len(seen.held_out_keys)]
        return np.array_equal(self._row_keys("train", keyed_rows), seen.held_out_keys)

    def _untrained_rows(self, rows: Rows) -> Rows:
        """Return the rows that were not trained on, with those that were held out before first."""
        keys = self._row_keys("train", rows)
        was_trained = np.isin(keys, self._seen.trained)
        was_held_out = np.isin(keys, self._seen.held_out_keys)
        is_related = was_trained.any() or was_held_out.any()
        if (
            self._seen.is_sample and is_related
        ):  # any row that is not on record may be a trained one
            was_trained |= ~was_held_out
        untrained = ~was_trained
        return np.concatenate([rows[untrained & was_held_out], rows[untrained & ~was_held_out]])

    def _check_enough(self, available: int, wanted: int) -> None:
        if available == wanted or self._purpose == "resume":
            return
        shortage = (
            f"holds out {wanted:,} rows, and this data has only {available:,} that the weights are "
            "known not to have been trained on"
        )
        if available == 0 or self._share > self._seen.share:
            advice = NO_UNTRAINED_ROWS_ADVICE.format(share=self._seen.share)
            raise InputError("val_fraction", f"{shortage}. {advice}")
        log.warning("data.val_fraction: %s. Only those validate", shortage)

    def _without_trained_rows(self, selection: Selection) -> Selection:
        """Leave out the trained rows of a stored validation set, but for those it always had."""
        keys = self._row_keys(*selection)
        has_crossed = np.isin(keys, self._seen.trained) & ~np.isin(keys, self._seen.scored)
        count = int(has_crossed.sum())
        if count == len(keys):
            if self._purpose == "train" and self._ranks_by_val:
                cause = f"the weights were trained on all {count:,} rows of this validation set"
                raise InputError("", f"{cause}. Validate on other rows")
            return selection  # a score of the training set may be wanted, and gets a warning
        if count and self._purpose != "resume":
            log.warning(
                "data: the weights were trained on %s of %s validation rows, which are left out",
                f"{count:,}",
                f"{len(keys):,}",
            )
        return Selection(selection.part, selection.rows[~has_crossed])

    def _keys(self, selection: Selection) -> Keys:
        part, rows = selection
        if self._is_sample and len(rows) > _SAMPLED_ROWS:
            rows = rows[np.linspace(0, len(rows) - 1, _SAMPLED_ROWS).astype(int)]
        return self._row_keys(part, rows)

    def _warn_of_trained_rows(self, split: str, keys: Keys, trained: Keys) -> None:
        count = int(np.isin(keys, trained).sum())
        if count:
            is_partial = self._is_sample and len(keys) == _SAMPLED_ROWS
            log.warning(
                "data: %s of the %s %srows of the %s set are also training rows",
                f"{count:,}",
                f"{len(keys):,}",
                "sampled " if is_partial else "",
                "validation" if split == "val" else split,
            )
