"""The data source for a column of text, with a class, a number or another text to predict."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.array_checksum import array_checksum
from harness.data.rows.cells import is_missing
from harness.data.rows.columns import Columns
from harness.data.rows.labelled import LabelledRows, count_classes
from harness.data.splits import Splits
from harness.engine.feed import Feed
from harness.errors import InputError, check_int, join_names
from harness.store.schema import DataInfo
from harness.store.settings import as_list
from harness.system.tokenizers import load_tokenizer

if TYPE_CHECKING:
    import torch

    from harness.data.text.encoded_texts import EncodedTexts

log = logging.getLogger(__name__)

_DEFAULT_MAX_LENGTH = 512
_MOST_CHARACTERS_SHOWN = 300


@dataclass(frozen=True, kw_only=True)
class TextTable(LabelledRows):
    """A table whose column `text` is read by a language model, to predict the column `target`.

    `path` is a CSV, Parquet or JSON file, several, a saved data set, or one on the Hugging Face
    hub. The rows at `val_path` validate, or else a tenth of the rows does.

    `text` may be two columns, which are joined as a pair. For a sequence-to-sequence model the
    target is a text to generate. Otherwise it holds classes or numbers. `tokenizer` names a Hugging
    Face tokenizer, and defaults to a pretrained model's. Texts are cut to `max_length` tokens.

    A batch has `input_ids`, `attention_mask` and `labels`, and is padded on the right.

    >>> data = TextTable(path="news.csv", text="description", target="topic")
    """

    text: str | Sequence[str] | None = None
    tokenizer: str | Path | None = None
    max_length: int | None = None
    batch_size: int = 16
    # The run fills these in, from the model and the task.
    tokenizer_loader: Callable[[str], Any] | None = field(default=None, init=False, repr=False)
    pad_token: int | None = field(default=None, init=False, repr=False)
    generates_text: bool | None = field(default=None, init=False, repr=False)
    model_labels: Sequence[str] | None = field(default=None, init=False, repr=False)
    """The classes of a published classifier, in the order of its outputs."""
    loss_is_a_mean: bool | None = field(default=None, init=False, repr=False)
    """Whether the loss is known to stay the same however a batch is divided."""
    rounds_lengths: bool | None = field(default=None, init=False, repr=False)
    """Whether training batches are padded to one of a few lengths."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length is not None:
            self._set_field("max_length", check_int("max_length", self.max_length, 2))
        if self.text is not None and len(as_list(self.text)) not in (1, 2):
            raise InputError("text", "must be one column, or two for a pair of texts")

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        """Tokenise the table, and return a feed of padded batches."""
        from harness.data.text.encoded_texts import TextBatches
        from harness.data.text.length_groups import LengthGroupedFeed
        from harness.data.transfer import batch_to_device

        self.warn_of_rows_without_target()
        names = self._text_columns()
        tokenizer = self._load_tokenizer()
        generates = bool(self.generates_text and not self.task_targets)
        classes = None if generates else self._classes()
        encoded = {}
        keys = {}
        for name, part in self.parts.items():
            encoded[name] = self._encode(part, names, tokenizer, generates, classes)
            keys[name] = part.keys([*names, part.target])
        sizes = {part: len(part_keys) for part, part_keys in keys.items()}
        splits = self.split(sizes, lambda part, rows: keys[part][rows])

        info = self._describe(encoded, splits, tokenizer, generates, classes)
        if self.begins_training:
            self._show_a_row(encoded["train"], splits, tokenizer, info)
        batches = TextBatches(encoded, splits, info.pad_token or 0, bool(self.rounds_lengths))
        # On a GPU, a further pass of a few rows costs more than the padding that it saves.
        groups_by_length = self.loss_is_a_mean and device.type == "cpu" and not self.rounds_lengths
        return LengthGroupedFeed(
            info=info,
            sizes=splits.sizes,
            batch_size=self.batch_size,
            seed=seed,
            read=batches.read_batch,
            finish=lambda split, epoch, rows, batch: batch_to_device(batch, device),
            workers=0,
            pin_memory=device.type == "cuda",
            lengths=batches.lengths("train") if groups_by_length else None,
        )

    @property
    def _max_tokens(self) -> int:
        return self.max_length or _DEFAULT_MAX_LENGTH

    def _text_columns(self) -> list[str]:
        part = self.parts["train"]
        if self.text is None:
            raise InputError(
                "text", f"is required: one of the columns {join_names(part.names, 20)}"
            )
        names = [part.find("text", name) for name in as_list(self.text)]
        if part.target in names:
            raise InputError("text", f"has {part.target}, which is the target")
        unused = [name for name in part.names if name not in (*names, part.target)]
        if unused:
            log.info("%s: these columns are not used: %s", part.reader.name, join_names(unused, 8))
        return names

    def _load_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise InputError("tokenizer", "is required, since this model has none of its own")
        return (self.tokenizer_loader or load_tokenizer)(str(self.tokenizer))

    def _classes(self) -> list[str] | None:
        """Return the classes as the data spells them, in a published classifier's order if that
        has them all, by name or by number."""
        classes = self.choose_classes(most_numbered_classes=math.inf)
        if not (classes and self.model_labels) or "classes" in self.inherited_preparation:
            return classes
        spellings = {name.lower(): name for name in classes}
        by_name = [spellings.get(label.lower(), label) for label in self.model_labels]
        by_number = [str(index) for index in range(len(self.model_labels))]
        if set(classes) <= set(by_name):
            return by_name
        return by_number if set(classes) == set(by_number) else classes

    def _encode(
        self,
        part: Columns,
        names: Sequence[str],
        tokenizer: Any,
        generates: bool,
        classes: Sequence[str] | None,
    ) -> EncodedTexts:
        from harness.data.text.encoded_texts import encode_texts

        labels: Any
        if generates:
            labels = _texts(part, part.target)
        elif classes:
            labels = self.class_indices(part, classes)
        else:
            labels = self.target_values(part).astype("float32")
        columns = [_texts(part, name) for name in names]
        empty_rows = [row for row, texts in enumerate(zip(*columns, strict=True)) if not any(texts)]
        if empty_rows:
            first = part.rows[empty_rows[0]].place
            log.warning("data.text: is empty in %s rows. The first is %s", len(empty_rows), first)

        encoded = encode_texts(columns, labels, tokenizer, self._max_tokens)
        for row, ids in enumerate(encoded.sequences["input_ids"]):
            if not len(ids):
                raise part.refusal(row, "its text has no tokens, so the model has nothing to read")
        log.info(
            "%s: %s rows, %s of them truncated to %d tokens",
            part.reader.name,
            f"{len(part.rows):,}",
            f"{encoded.truncated_count:,}",
            self._max_tokens,
        )
        return encoded

    def _describe(
        self,
        encoded: Mapping[str, EncodedTexts],
        splits: Splits,
        tokenizer: Any,
        generates: bool,
        classes: list[str] | None,
    ) -> DataInfo:
        class_counts = None
        kind = "texts" if generates else "values"
        if classes:
            kind = "classes"
            training_labels = encoded["train"].labels[splits.selections["train"].rows]
            class_counts = count_classes(training_labels, classes)
        pad_tokens = (self.pad_token, tokenizer.pad_token_id, tokenizer.eos_token_id)
        columns = {"text": as_list(self.text), "target": {"column": self.parts["train"].target}}
        return DataInfo(
            fingerprint=array_checksum(*(a for part in encoded.values() for a in part.arrays())),
            training_checksum=array_checksum(*encoded["train"].arrays()),
            input_shape=(self._max_tokens,),
            num_classes=None if generates else len(classes or [kind]),
            targets=kind,
            classes=tuple(classes) if classes else None,
            class_counts=class_counts,
            validated_on=splits.validated_on,
            has_test=splits.has_test,
            seen_rows=splits.seen_rows,
            added_tokens=(tokenizer.vocab_size, len(tokenizer)),
            largest_token=max(part.largest_token() for part in encoded.values()),
            pad_token=next((token for token in pad_tokens if token is not None), 0),
            preparation=columns if generates else columns | {"classes": classes},
        )

    def _show_a_row(
        self, part: EncodedTexts, splits: Splits, tokenizer: Any, info: DataInfo
    ) -> None:
        rows = splits.selections["train"].rows
        text = tokenizer.decode(part.sequences["input_ids"][rows[0]].tolist())
        if info.targets == "texts":
            answers = part.sequences["labels"]
            target = tokenizer.decode(answers[rows[0]].tolist())
            learned = sum(len(answers[row]) for row in rows.tolist())
            log.info("the training rows have %s tokens that are learned", f"{learned:,}")
        else:
            label = part.labels[rows[0]]
            target = info.classes[label] if info.classes else f"{label:g}"
            log.info("%s", self.describe_target(info.classes))
        shown = [repr(words[:_MOST_CHARACTERS_SHOWN])[1:-1] for words in (text, target)]
        log.info("a row, with what is learned in [[ ]]: %s [[%s]]", *shown)


def _texts(part: Columns, name: str) -> list[str]:
    texts = []
    for row, cell in enumerate(part.cells(name)):
        if isinstance(cell, list | dict | bytes):
            raise part.refusal(row, f"its {name} must be a text, not {cell!r:.40}")
        texts.append("" if is_missing(cell) else str(cell))
    return texts
