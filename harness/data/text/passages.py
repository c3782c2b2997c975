"""Keep the text that a run validates on apart from the text that its weights were trained on.

A long text has no rows, and its windows move when it is edited. So it is known by *passages*: short
runs of tokens, which are looked for at every position of the validation text.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.data.seen_rows import History, SeenRows, key_array
from harness.data.splits import NO_UNTRAINED_ROWS_ADVICE
from harness.errors import InputError

if TYPE_CHECKING:
    from harness.data.seen_rows import Keys

log = logging.getLogger(__name__)

_PASSAGE_TOKENS = 32  # a power of two
_MOST_PASSAGES = 2048
_MOST_TOKENS_SEARCHED = 2**24
_TOKENS_PER_READ = 2**20
_MULTIPLIER = 0x9E3779B97F4A7C15  # any large odd number would do
_LEAKED_SHARE = 0.25
"""Texts have stock phrases in common. Above this share of trained text, it is the same text."""


class Stretch(NamedTuple):
    """The tokens of a text from `start` to `stop`, which `read(start, stop)` returns."""

    read: Callable[[int, int], NDArray[Any]]
    start: int
    stop: int

    @property
    def length(self) -> int:
        """The number of tokens."""
        return self.stop - self.start


class _Matches(NamedTuple):
    """Where some passages occur in a stretch, counted from its start, and their keys."""

    positions: NDArray[np.int64]
    keys: Keys


def separate_text(
    train: Stretch, val: Stretch, share: float, history: History | None, window_tokens: int
) -> tuple[int, SeenRows]:
    """Return how many windows at the start of `val` were trained on, and the run's record.

    `share` is 0 unless `val` is held out of the end of the training text. Trained text that can't
    be left out in that way is refused.
    """
    history = history or History(SeenRows(), "train")
    seen = history.seen
    trained_windows = _count_trained_windows(val, seen, window_tokens) if share else 0
    leaves_none = val.length <= (trained_windows + 1) * window_tokens
    skipped_windows = 0 if leaves_none else trained_windows
    if history.purpose == "resume":
        return skipped_windows, seen

    if trained_windows:
        overlap = f"the weights were trained on {trained_windows:,} of the held-out windows"
        if leaves_none or share > seen.share:
            _refuse_or_warn(overlap, share, history)
        else:
            log.warning("data.val_fraction: %s, which are left out", overlap)

    remaining = val._replace(start=val.start + skipped_windows * window_tokens)
    matched = _search(remaining, seen.passages).keys
    leak = _describe_leak(seen.passage_spacings[np.isin(seen.passages, matched)], remaining)
    if leak:
        _refuse_or_warn(leak, share, history)
    if history.purpose == "evaluate":
        return skipped_windows, seen
    return skipped_windows, _with_passages_of(train, remaining, share, seen)


def _refuse_or_warn(leak: str, share: float, history: History) -> None:
    """Refuse trained text in `val`, unless it decides nothing or was named only to be scored."""
    key = "val_fraction" if share else "val_path"
    is_asked_for = history.purpose == "evaluate" and not share
    if history.ranks_by_val and not is_asked_for:
        advice = NO_UNTRAINED_ROWS_ADVICE.format(share=history.seen.share)
        raise InputError(key, f"{leak}. {advice}")
    log.warning("data.%s: %s", key, leak)


def _count_trained_windows(val: Stretch, seen: SeenRows, window_tokens: int) -> int:
    """Count the windows up to where trained text ended, if that place now lies inside `val`."""
    positions = _search(val, seen.last_passages).positions
    if not len(positions):
        return 0
    # A window's first token is no target, so it may be the last one that was trained on.
    trained_tokens = int(positions.max()) + _PASSAGE_TOKENS - 1
    return -(-trained_tokens // window_tokens)


def _with_passages_of(train: Stretch, val: Stretch, share: float, seen: SeenRows) -> SeenRows:
    """Return the record with evenly spaced passages of `train` added, up to its very last."""
    count = min(_MOST_PASSAGES, train.length // _PASSAGE_TOKENS)
    if count == 0:
        return seen
    spacing = train.length // count
    ends = range(train.stop, train.stop - count * spacing, -spacing)
    keys = _passage_keys(np.stack([train.read(end - _PASSAGE_TOKENS, end) for end in ends]))[:, 0]

    # A passage that this run has on both sides says nothing about where a later run's text is from.
    is_on_both_sides = np.isin(keys, _search(val, np.unique(keys)).keys)
    leak = _describe_leak(np.full(is_on_both_sides.sum(), spacing), val)
    if leak and not share:
        log.warning("data.val_path: %s", leak)
    last_passages = seen.last_passages
    if not is_on_both_sides[0]:
        last_passages = np.union1d(last_passages, keys[:1])

    keys = keys[~is_on_both_sides]
    passages, first_places = np.unique(np.concatenate([seen.passages, keys]), return_index=True)
    spacings = np.concatenate([seen.passage_spacings, np.full(len(keys), spacing)])
    return SeenRows(
        share=share,
        passages=passages,
        passage_spacings=spacings[first_places],
        last_passages=last_passages,
    )


def _describe_leak(spacings: NDArray[np.int64], val: Stretch) -> str:
    """Say how much of `val` is trained text, given what the passages that it has stand for."""
    searched = min(val.length, _MOST_TOKENS_SEARCHED)
    leaked_share = min(1, spacings.sum() / searched)
    if leaked_share <= _LEAKED_SHARE:
        return ""
    leaked = round(leaked_share * val.length)
    return f"about {leaked:,} of the {val.length:,} validation tokens are also training text"


def _search(stretch: Stretch, sorted_keys: Keys) -> _Matches:
    """Find every place in a stretch at which a passage with one of these keys begins."""
    positions = [key_array()]
    matched = [key_array()]
    stop = min(stretch.stop, stretch.start + _MOST_TOKENS_SEARCHED)
    starts = range(stretch.start, stop, _TOKENS_PER_READ) if len(sorted_keys) else ()
    for start in starts:
        tokens = stretch.read(start, min(stop, start + _TOKENS_PER_READ + _PASSAGE_TOKENS - 1))
        keys = _passage_keys(tokens)
        nearest = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
        places = np.flatnonzero(sorted_keys[nearest] == keys)
        positions.append(places + start - stretch.start)
        matched.append(keys[places])
    return _Matches(np.concatenate(positions), np.concatenate(matched))


def _passage_keys(tokens: NDArray[Any]) -> Keys:
    """Return the key of the passage that begins at each position along the last axis.

    It is a polynomial hash, built by doubling. Checkpoints store it, so it must never change.
    """
    keys = tokens.astype(np.uint64)
    length = 1
    while length < _PASSAGE_TOKENS:
        factor = np.uint64(pow(_MULTIPLIER, length, 2**64))
        keys = keys[..., :-length] * factor + keys[..., length:]
        length *= 2
    return keys.view(np.int64)
