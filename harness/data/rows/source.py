"""What the data sources that read rows have in common."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from harness.data.paths import config_key
from harness.data.rows.reader import Location, Row, RowReader
from harness.data.source import Source
from harness.data.splits import DEFAULT_VAL_FRACTION, resolve_val_fraction


@dataclass(frozen=True, kw_only=True)
class RowSource(Source):
    """The rows at `path`. Those at `val_path` validate, or else `val_fraction` of them do."""

    path: Location | None = None
    val_path: Location | None = None

    def __post_init__(self) -> None:
        val_fraction = resolve_val_fraction(self.val_fraction, self.val_path, DEFAULT_VAL_FRACTION)
        self._set_field("val_fraction", val_fraction)
        super().__post_init__()

    def stored_size(self) -> int:
        """Return the number of rows. Only the first count of a file is slow."""
        return self._row_count

    @cached_property
    def readers(self) -> dict[str, RowReader]:
        """The reader of each stored part."""
        locations = {"train": self.path}
        if self.val_path:
            locations["val"] = self.val_path
        locations |= self.extra_sets
        return {part: RowReader(config_key(part), path) for part, path in locations.items()}

    @property
    def inherited_preparation(self) -> dict[str, Any]:
        """The `DataInfo.preparation` of the weights that the run starts from, if they have one."""
        return dict(self.history.preparation or {}) if self.history else {}

    @property
    def begins_training(self) -> bool:
        """Whether the data is loaded for a run that begins, and so is worth describing."""
        return self.history is None or self.history.purpose == "train"

    @cached_property
    def _row_count(self) -> int:
        return self.readers["train"].derive(["count"], _count)


def _count(rows: Iterator[Row]) -> int:
    return sum(1 for _ in rows)
