"""The record of which rows some weights were trained on, and which they were only scored on.

Checkpoints carry it. A branch, an evaluation or a run with `init_from` reads it, so that it never
validates on a row that those weights have learned, however the data was grown, cut or shuffled.
A row is known by its *key*, a 64-bit hash of its content.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Keys = NDArray[np.int64]

Purpose = Literal["resume", "train", "evaluate"]
"""Why a record is read: its own run goes on, another run trains on, or the weights are scored."""

_KEY_BYTES = 8


def content_key(content: Any) -> int:
    """Return the key of some bytes. Checkpoints store keys, so this must never change."""
    return int.from_bytes(hashlib.sha256(content).digest()[:_KEY_BYTES], "little", signed=True)


def key_array(keys: Iterable[int] = ()) -> Keys:
    """Return keys as an array."""
    import numpy as np

    return np.fromiter(keys, np.int64)


@dataclass(frozen=True, kw_only=True, eq=False)
class SeenRows:
    """What a run, and the runs that its weights came from, did with the rows of their data."""

    share: float = 0.0
    """The share of its training part that the latest of those runs held out."""
    trained: Keys = field(default_factory=key_array)
    """The keys of the rows that any of them trained on."""
    is_sample: bool = False
    """Whether `trained` has only some of those, since reading them all could take hours."""
    scored: Keys = field(default_factory=key_array)
    """The keys of the rows that the latest run validated or tested on."""
    stored_size: int = 0
    """The number of rows in its training part."""
    held_out_rows: Keys = field(default_factory=key_array)
    """Which of those it held out."""
    held_out_keys: Keys = field(default_factory=key_array)
    """Their keys, in the same order. In a sample, only the first ones have theirs."""
    passages: Keys = field(default_factory=key_array)
    """For text that has no rows: the sorted keys of some passages that were trained on."""
    passage_spacings: Keys = field(default_factory=key_array)
    """For how many trained tokens each of those stands."""
    last_passages: Keys = field(default_factory=key_array)
    """The keys of the passages with which trained text ended, and held-out text began."""

    def stored(self) -> dict[str, Any]:
        """Return the record as a checkpoint holds it: with tensors, which load safely."""
        import numpy as np
        import torch

        content = {}
        for name, value in vars(self).items():
            content[name] = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        return content

    @classmethod
    def from_stored(cls, content: Mapping[str, Any]) -> SeenRows:
        """Return the record that `stored` was called on."""
        import torch

        values: dict[str, Any] = {}
        for name, value in content.items():
            # A copy, since the tensor may be mapped from a checkpoint that will be pruned.
            values[name] = value.numpy().copy() if torch.is_tensor(value) else value
        return cls(**values)


@dataclass(frozen=True)
class History:
    """The record of the weights that a run or an evaluation starts from."""

    seen: SeenRows
    purpose: Purpose
    ranks_by_val: bool = True
    """Whether the monitored metric is of the `val` split. If it is of another set, a `val` that
    can only be had from trained rows decides nothing, and so gets a warning and no refusal."""
    preparation: Mapping[str, Any] | None = None
    """The `DataInfo.preparation` of the data that the weights were trained on."""
