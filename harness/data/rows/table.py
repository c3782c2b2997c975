"""The data source for a table of numbers and words, with a column to predict."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.array_checksum import array_checksum
from harness.data.rows.labelled import LabelledRows, count_classes
from harness.data.splits import Splits
from harness.engine.feed import Feed
from harness.errors import InputError, join_names
from harness.store.schema import DataInfo
from harness.store.settings import as_list

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from harness.data.splits import Rows

log = logging.getLogger(__name__)

_MOST_COLUMNS_SHOWN = 12


@dataclass(frozen=True, kw_only=True)
class Table(LabelledRows):
    """A table of numbers and words, with the column `target` to predict.

    `path` is a CSV, Parquet or JSON file, several, a saved data set, or one on the Hugging Face
    hub. The rows at `val_path` validate, or else a tenth of the rows does.

    The columns in `features` are the inputs. By default they are all the others, except those in
    `ignore`, identifiers and free text. Numbers are standardised on the training rows, as is a
    target that is no class, and words are one-hot. A batch is (inputs, targets).

    >>> data = Table(path="houses.csv", target="price", ignore=["seller"])
    """

    features: str | Sequence[str] | None = None
    ignore: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.features is not None and self.ignore is not None:
            raise InputError("ignore", "has no effect, since data.features names the columns")

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        """Read the table, and return a feed of its rows, which are kept on the device."""
        from harness.data.feeds import MemoryFeed
        from harness.data.rows.features import apply_rules
        from harness.data.transfer import array_to_device, storage_device
        from harness.system.tensors import to_device

        self.warn_of_rows_without_target()
        for rows in self.parts.values():
            rows.refuse_row_of_totals()
        names = self._choose_features()
        keys = {part: rows.keys([*names, rows.target]) for part, rows in self.parts.items()}
        sizes = {part: len(part_keys) for part, part_keys in keys.items()}
        splits = self.split(sizes, lambda part, rows: keys[part][rows])
        preparation = self.inherited_preparation
        if "features" not in preparation:
            preparation = self._fit(names, splits.selections["train"].rows)

        arrays = {}
        for part, rows in self.parts.items():
            inputs = apply_rules(rows, preparation["features"])
            arrays[part] = (inputs, self._targets(part, preparation))
        storage = storage_device(chain.from_iterable(arrays.values()), device)
        tensors = {}
        for part, pair in arrays.items():
            tensors[part] = [array_to_device(array, storage) for array in pair]

        def fetch(split: str, epoch: int, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
            part, stored_rows = splits.selections[split]
            indices = array_to_device(stored_rows[rows], storage)
            inputs, targets = tensors[part]
            return to_device(inputs[indices], device), to_device(targets[indices], device)

        return MemoryFeed(
            info=_describe(arrays, splits, preparation),
            sizes=splits.sizes,
            batch_size=self.batch_size,
            seed=seed,
            fetch=fetch,
        )

    def _choose_features(self) -> list[str]:
        """Return the columns that are inputs, and name those that are left out unasked."""
        from harness.data.rows.features import why_unfit

        part = self.parts["train"]
        chosen = [part.find("features", name) for name in as_list(self.features or [])]
        ignored = [part.find("ignore", name) for name in as_list(self.ignore or [])]
        if part.target in chosen:
            raise InputError("features", f"has {part.target}, which is the target")
        if "features" in self.inherited_preparation:
            rules = self.inherited_preparation["features"]
            inherited = [part.find("path", rule["column"]) for rule in rules]
            if (chosen and set(chosen) != set(inherited)) or {*ignored, part.target} & {*inherited}:
                cause = f"the weights were trained on the columns {', '.join(inherited)}"
                raise InputError("features", f"{cause}, and need just those")
            return inherited
        if chosen:
            return chosen

        left_out = []
        for name in part.names:
            if name == part.target or name in ignored:
                continue
            reason = why_unfit(part, name)
            if reason:
                left_out.append(f"{name} ({reason})")
            else:
                chosen.append(name)
        if left_out:
            unused = join_names(left_out, _MOST_COLUMNS_SHOWN)
            log.warning("%s: these columns are not used: %s", part.reader.name, unused)
        if not chosen:
            cause = "has no column of numbers or categories. For a text, use data=text_table"
            raise InputError("path", f"{part.reader.name} {cause}")
        return chosen

    def _fit(self, names: Sequence[str], training_rows: Rows) -> dict[str, Any]:
        """Return how to prepare the inputs and the target, and log that."""
        from harness.data.rows.features import fit_rule, fit_scale

        part = self.parts["train"]
        rules = [fit_rule(part, name, training_rows) for name in names]
        classes = self.choose_classes()
        target: dict[str, Any] = {"column": part.target}
        if classes is None:
            target |= fit_scale(self.target_values(part)[training_rows])

        log.info(
            "%s: %s rows. %s",
            part.reader.name,
            f"{len(part.rows):,}",
            self.describe_target(classes),
        )
        groups = {"numbers": "mean", "words": "categories", "numbers with gaps": "marks_empty"}
        for label, key in groups.items():
            columns = [rule["column"] for rule in rules if rule.get(key, False) is not False]
            if columns:
                log.info("columns of %s: %s", label, join_names(columns, _MOST_COLUMNS_SHOWN))
        return {"features": rules, "target": target, "classes": classes}

    def _targets(self, part: str, preparation: Mapping[str, Any]) -> NDArray[Any]:
        if preparation["classes"]:
            return self.class_indices(self.parts[part], preparation["classes"])
        target = preparation["target"]
        values = (self.target_values(self.parts[part]) - target["mean"]) / target["std"]
        scaled: NDArray[Any] = values.astype("float32")[:, None]
        return scaled


def _describe(
    arrays: Mapping[str, tuple[NDArray[Any], NDArray[Any]]],
    splits: Splits,
    preparation: dict[str, Any],
) -> DataInfo:
    inputs, targets = arrays["train"]
    classes = preparation["classes"]
    training_targets = targets[splits.selections["train"].rows]
    return DataInfo(
        fingerprint=array_checksum(*(array for pair in arrays.values() for array in pair)),
        training_checksum=array_checksum(inputs, targets),
        input_shape=inputs.shape[1:],
        num_classes=len(classes) if classes else 1,
        targets="classes" if classes else "values",
        classes=classes and tuple(classes),
        class_counts=classes and count_classes(training_targets, classes),
        validated_on=splits.validated_on,
        has_test=splits.has_test,
        seen_rows=splits.seen_rows,
        preparation=preparation,
        target_scale=preparation["target"].get("std"),
    )
