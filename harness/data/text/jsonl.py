"""The data source for a language model's rows: texts, prompts with completions, and chats."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.array_checksum import array_checksum
from harness.data.rows.reader import RowReader
from harness.data.rows.source import RowSource
from harness.data.splits import Splits
from harness.data.text.encoding import Encoder
from harness.data.text.examples import FIELDS
from harness.data.text.tokenizing import TokenizedRows, tokenize_with_cache
from harness.engine.feed import Feed
from harness.errors import InputError, check_bool, check_int, check_name, join_names
from harness.store.schema import DataInfo
from harness.system.tokenizers import load_tokenizer

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

_DEFAULT_MAX_LENGTH = 1024


@dataclass(frozen=True, kw_only=True)
class Jsonl(RowSource):
    """Rows of `text`, of `prompt` and `completion`, of Alpaca's instructions, or of chats.

    `path` is a JSON Lines, JSON, CSV or Parquet file, several, a saved data set, or one on the hub.
    `columns` maps those names to the file's, as in `{"prompt": "question"}`. The rows at `val_path`
    validate, or else `val_fraction` of the rows does, which defaults to 0.1.

    `tokenizer` names a Hugging Face tokenizer, and defaults to a pretrained model's. A chat goes
    through its template. With `add_eos` any other row ends in the end-of-text token. Rows are cut
    to `max_length` tokens. `tokens_per_example` lets a duration be given in tokens.

    A batch has `input_ids` and `labels`, in which prompts and padding are -100. It is padded on the
    right, where a causal model needs no attention mask.

    >>> data = Jsonl(path="chats.jsonl", tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    """

    columns: Mapping[str, str] | None = None
    tokenizer: str | Path | None = None
    max_length: int | None = None
    add_eos: bool = True
    tokens_per_example: int | None = None
    batch_size: int = 8
    val_limit: int | None = 1024
    tokenizer_loader: Callable[[str], Any] | None = field(default=None, init=False, repr=False)
    """Loads a tokenizer with the hub's arguments that the model has. The run fills this in."""
    takes_text_as_plain: bool | None = field(default=None, init=False, repr=False)
    """See `Encoder`. It is true only for an older folder."""
    rounds_lengths: bool | None = field(default=None, init=False, repr=False)
    """Whether training batches are padded to one of a few lengths. The run fills this in."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bool("add_eos", self.add_eos)
        if self.max_length is not None:
            self._set_field("max_length", check_int("max_length", self.max_length, 2))
        if self.tokens_per_example is not None:
            tokens = check_int("tokens_per_example", self.tokens_per_example)
            self._set_field("tokens_per_example", tokens)
        if not isinstance(self.columns, Mapping | None):
            raise InputError("columns", "must be like {prompt:question,completion:answer}")
        for name in self.columns or ():
            check_name("columns", name, FIELDS)

    def example_tokens(self) -> int | None:
        """Return the number of tokens that the user says an average row has."""
        return self.tokens_per_example

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        """Tokenise the files, and return a feed of padded batches."""
        from harness.data.feeds import WorkerFeed
        from harness.data.text.padding import PaddedReader
        from harness.data.transfer import batch_to_device

        encoder = self._make_encoder()
        parts = {part: self._tokenize(reader, encoder) for part, reader in self.readers.items()}
        sizes = {part: rows.row_count for part, rows in parts.items()}
        splits = self.split(sizes, lambda part, rows: parts[part].keys[rows])
        if self.begins_training:
            _show_what_is_learned(parts["train"], splits, encoder)
        return WorkerFeed(
            info=self._describe(parts, splits, encoder),
            sizes=splits.sizes,
            batch_size=self.batch_size,
            seed=seed,
            read=PaddedReader(parts, splits, bool(self.rounds_lengths)).read_batch,
            finish=lambda split, epoch, rows, batch: batch_to_device(batch, device),
            workers=0,
            pin_memory=device.type == "cuda",
        )

    @property
    def _max_tokens(self) -> int:
        return self.max_length or _DEFAULT_MAX_LENGTH

    def _make_encoder(self) -> Encoder:
        if self.tokenizer is None:
            raise InputError("tokenizer", "is required, since this model has none of its own")
        load = self.tokenizer_loader or load_tokenizer
        tokenizer = load(str(self.tokenizer))
        if self.add_eos and tokenizer.eos_token_id is None:
            cause = "the tokenizer has no token that ends a text: set it to false"
            raise InputError("add_eos", cause)
        first_day = self.inherited_preparation.get("date")
        return Encoder(
            tokenizer=tokenizer,
            add_eos=self.add_eos,
            today=date.fromisoformat(first_day) if first_day else date.today(),
            takes_text_as_plain=bool(self.takes_text_as_plain),
        )

    def _tokenize(self, reader: RowReader, encoder: Encoder) -> TokenizedRows:
        """Return the tokens of a part's rows, and log what of them is not used."""
        columns = dict(self.columns) if self.columns else None
        rows = tokenize_with_cache(reader, encoder, self._max_tokens, columns)

        without_targets = int((rows.target_counts == 0).sum())
        if rows.row_count and without_targets == rows.row_count:
            cause = f"no row of {reader.name} has a token to learn within data.max_length"
            raise InputError(reader.key, f"{cause}, {self._max_tokens}")
        if rows.has_turns and encoder.template and not self.add_eos:
            raise InputError("add_eos", "has no effect on a chat, whose template ends each turn")
        summary = (
            f"{reader.name}: {rows.row_count:,} rows, "
            f"{rows.truncated_count:,} of them truncated to {self._max_tokens} tokens"
        )
        if without_targets:
            log.warning("%s. %s have no token left to learn", summary, f"{without_targets:,}")
        else:
            log.info("%s", summary)
        if rows.unused_columns and not self.columns:
            unused = join_names(rows.unused_columns, 8)
            log.warning("%s: these columns are not used: %s. See data.columns", reader.name, unused)
        return rows

    def _describe(
        self, parts: Mapping[str, TokenizedRows], splits: Splits, encoder: Encoder
    ) -> DataInfo:
        tokenizer = encoder.tokenizer
        fingerprinted: list[Any] = []
        num_classes = tokenizer.vocab_size
        for rows in parts.values():
            fingerprinted += rows.arrays
            # Tokens that were added to a tokenizer lie beyond its `vocab_size`.
            num_classes = max(num_classes, int(rows.tokens.max(initial=0)) + 1)

        end_tokens = [tokenizer.eos_token_id] if self.add_eos else []
        if (
            parts["train"].has_chats
            and encoder.template
            and encoder.template.end_of_turn is not None
        ):
            end_tokens = [encoder.template.end_of_turn]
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
            end_tokens=tuple(end_tokens),
            added_tokens=(tokenizer.vocab_size, len(tokenizer)),
            preparation={"date": encoder.today.isoformat()},
        )


def _show_what_is_learned(part: TokenizedRows, splits: Splits, encoder: Encoder) -> None:
    """Log the first training row as the model reads it, and how much of all of them is learned."""
    rows = splits.selections["train"].rows
    tokens = int((part.offsets[rows + 1] - part.offsets[rows]).sum())
    log.info("a row, with what is learned in [[ ]]: %s", part.show(rows[0], encoder.tokenizer))
    log.info(
        "the training rows have %s tokens, %s a row, of which %s are learned",
        f"{tokens:,}",
        f"{tokens / len(rows):,.0f}",
        f"{int(part.target_counts[rows].sum()):,}",
    )
    if part.has_chats and encoder.template and encoder.template.end_of_turn is None:
        log.warning("the chat template ends a turn with no special token, so no answer will stop")
