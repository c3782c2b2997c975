"""The data source for texts, or prompts with their completions, as one JSON object a line."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.array_checksum import array_checksum
from harness.data.paths import check_path, config_key
from harness.data.source import Source
from harness.data.splits import DEFAULT_VAL_FRACTION, Splits, resolve_val_fraction
from harness.data.text.jsonl_reader import EXPECTED, count_rows, read_rows
from harness.data.text.tokenizing import TokenizedRows, tokenize_with_cache
from harness.engine.feed import Feed
from harness.errors import InputError, check_bool, check_int
from harness.store.schema import DataInfo
from harness.system.tokenizers import load_tokenizer

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

_DEFAULT_MAX_LENGTH = 1024


@dataclass(frozen=True, kw_only=True)
class Jsonl(Source):
    """The rows of the JSON Lines file at `path`, each with `text`, or `prompt` and `completion`.

    `tokenizer` names a Hugging Face tokenizer, and defaults to a pretrained model's. With `add_eos`
    each row ends in the end-of-text token. Rows are cut to `max_length` tokens. The file at
    `val_path` validates, or else `val_fraction` of the rows does, which defaults to 0.1.

    A batch has `input_ids` and `labels`, in which prompts and padding are -100. It is padded on the
    right, where a causal model needs no attention mask.
    """

    path: str | Path | None = None
    val_path: str | Path | None = None
    tokenizer: str | Path | None = None
    max_length: int | None = None
    add_eos: bool = True
    batch_size: int = 8
    val_limit: int | None = 1024
    tokenizer_loader: Callable[[str], Any] | None = field(default=None, init=False, repr=False)
    """Loads a tokenizer with the hub's arguments that the model has. The run fills this in."""

    def __post_init__(self) -> None:
        val_fraction = resolve_val_fraction(self.val_fraction, self.val_path, DEFAULT_VAL_FRACTION)
        self._set_field("val_fraction", val_fraction)
        super().__post_init__()
        check_bool("add_eos", self.add_eos)
        if self.max_length is not None:
            self._set_field("max_length", check_int("max_length", self.max_length, 2))

    def stored_size(self) -> int:
        """Return the number of rows in the file, without tokenising them."""
        return self._row_count

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        """Tokenise the files, and return a feed of padded batches."""
        from harness.data.feeds import WorkerFeed
        from harness.data.text.padding import PaddedReader
        from harness.data.transfer import batch_to_device

        tokenizer = self._load_tokenizer()
        parts = {}
        for part, file in self._files().items():
            parts[part] = self._tokenize_file(config_key(part), file, tokenizer)
        sizes = {part: rows.row_count for part, rows in parts.items()}
        splits = self.split(sizes, lambda part, rows: parts[part].keys[rows])
        return WorkerFeed(
            info=self._describe(parts, splits, tokenizer),
            sizes=splits.sizes,
            batch_size=self.batch_size,
            seed=seed,
            read=PaddedReader(parts, splits).read_batch,
            finish=lambda split, epoch, rows, batch: batch_to_device(batch, device),
            workers=0,
            pin_memory=device.type == "cuda",
        )

    @cached_property
    def _row_count(self) -> int:
        return count_rows(check_path("path", self.path, EXPECTED), "path")

    @property
    def _max_tokens(self) -> int:
        return self.max_length or _DEFAULT_MAX_LENGTH

    def _files(self) -> dict[str, str | Path | None]:
        """Return the file of each stored part, as the user gave it."""
        files = {"train": self.path}
        if self.val_path:
            files["val"] = self.val_path
        return files | self.extra_sets

    def _load_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise InputError("tokenizer", "is required, since this model has none of its own")
        load = self.tokenizer_loader or load_tokenizer
        tokenizer = load(str(self.tokenizer))
        if self.add_eos and tokenizer.eos_token_id is None:
            cause = "the tokenizer has no token that ends a text: set it to false"
            raise InputError("add_eos", cause)
        return tokenizer

    def _tokenize_file(self, key: str, path: str | Path | None, tokenizer: Any) -> TokenizedRows:
        """Return the tokens of a file's rows, and log how much of them `max_length` cut off."""
        file = check_path(key, path, EXPECTED)
        rows = read_rows(file, key)
        tokenized = tokenize_with_cache(file, rows, tokenizer, self._max_tokens, self.add_eos)

        without_targets = tokenized.count_rows_without_targets()
        if tokenized.row_count and without_targets == tokenized.row_count:
            cause = f"no row of {file} has a token to learn within data.max_length"
            raise InputError(key, f"{cause}, {self._max_tokens}")
        summary = (
            f"{file.name}: {tokenized.row_count:,} rows, "
            f"{tokenized.truncated_count:,} of them truncated to {self._max_tokens} tokens"
        )
        if without_targets:
            log.warning("%s. %s have no token left to learn", summary, f"{without_targets:,}")
        else:
            log.info("%s", summary)
        return tokenized

    def _describe(
        self, parts: Mapping[str, TokenizedRows], splits: Splits, tokenizer: Any
    ) -> DataInfo:
        fingerprinted: list[Any] = []
        num_classes = tokenizer.vocab_size
        for rows in parts.values():
            fingerprinted += rows.arrays
            # Tokens that were added to a tokenizer lie beyond its `vocab_size`.
            num_classes = max(num_classes, int(rows.tokens.max(initial=0)) + 1)
        return DataInfo(
            fingerprint=array_checksum(*fingerprinted),
            training_checksum=array_checksum(*parts["train"].arrays),
            input_shape=(self._max_tokens,),
            num_classes=num_classes,
            targets="tokens",
            labels_are_inputs=True,
            validated_on=splits.validated_on,
            has_test=splits.has_test,
            seen_rows=splits.seen_rows,
        )
