"""Turn rows of text into token ids, and keep the result in the user's cache."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.data.cache import cached
from harness.data.seen_rows import content_key, key_array

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ROWS_PER_TOKENIZER_CALL = 1000
_CACHE_VERSION = 2  # raise it with any change that turns the same file into other tokens


class TextRow(NamedTuple):
    """One example: a prompt, which may be empty, and the completion that is to be learned."""

    prompt: str
    completion: str


class TokenizedRows(NamedTuple):
    """The token ids of many rows, in flat arrays."""

    tokens: NDArray[Any]
    """Of all rows, end to end."""
    offsets: NDArray[Any]
    """Row i is `tokens[offsets[i] : offsets[i + 1]]`."""
    prompt_lengths: NDArray[Any]
    """How many tokens at the start of each row are not learned."""
    truncated_count: int
    """How many rows were cut short."""
    keys: NDArray[Any]
    """The key of each row's text, which no tokenizer or length changes."""

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(self.prompt_lengths)

    @property
    def arrays(self) -> tuple[NDArray[Any], ...]:
        """The three arrays, in the order in which checksums take them."""
        return self.tokens, self.offsets, self.prompt_lengths

    def count_rows_without_targets(self) -> int:
        """Return how many rows have no token to learn."""
        import numpy as np

        # Even without a prompt, the first token is no target, since nothing comes before it.
        unlearned_lengths = np.maximum(self.prompt_lengths, 1)
        return int((np.diff(self.offsets) <= unlearned_lengths).sum())


def tokenize_with_cache(
    file: Path, rows: Iterable[TextRow], tokenizer: Any, max_length: int, add_eos: bool
) -> TokenizedRows:
    """Return `tokenize_rows` of the `rows` that come from `file`, from the cache if it has them.

    An entry is filed under a hash of all that made it. `rows` is only read if there is no entry.
    """
    from platformdirs import user_cache_path

    def tokenize() -> tuple[Any, ...]:
        # A plain tuple, so that the stored entry names none of our classes.
        return tuple(tokenize_rows(rows, tokenizer, max_length, add_eos))

    digest = _hash_file_and_tokenizer(file, tokenizer, [max_length, add_eos])
    entry = user_cache_path("lr-harness") / "tokens" / f"{digest[:32]}.joblib"
    return TokenizedRows(*cached(entry, tokenize))


def tokenize_rows(
    rows: Iterable[TextRow], tokenizer: Any, max_length: int, add_eos: bool
) -> TokenizedRows:
    """Tokenise `rows`, and cut each to `max_length` tokens. With `add_eos`, each ends in EOS."""
    import numpy as np

    token_chunks = [np.empty(0, np.int32)]  # so that there is one even for no rows
    lengths = []
    prompt_lengths = []
    keys: list[int] = []
    truncated_count = 0
    remaining_rows = iter(rows)
    while chunk := list(islice(remaining_rows, _ROWS_PER_TOKENIZER_CALL)):
        keys += [content_key((row.prompt + row.completion).encode()) for row in chunk]
        chunk_tokens = []
        for ids, prompt_length in _tokenize_chunk(chunk, tokenizer, add_eos):
            if len(ids) > max_length:
                truncated_count += 1
                ids = ids[:max_length]
            chunk_tokens += ids
            lengths.append(len(ids))
            prompt_lengths.append(prompt_length)
        token_chunks.append(np.array(chunk_tokens, np.int32))
    return TokenizedRows(
        tokens=np.concatenate(token_chunks),
        offsets=np.cumsum([0, *lengths]),
        prompt_lengths=np.array(prompt_lengths, np.int64),
        truncated_count=truncated_count,
        keys=key_array(keys),
    )


def _tokenize_chunk(
    rows: list[TextRow], tokenizer: Any, add_eos: bool
) -> list[tuple[list[int], int]]:
    """Return the ids of each row, with the number of them that are its prompt's."""
    ids_of_rows = _encode(tokenizer, [row.prompt + row.completion for row in rows])
    ids_of_prompts = _encode(tokenizer, [row.prompt for row in rows])
    tokenized = []
    for row, ids, prompt_ids in zip(rows, ids_of_rows, ids_of_prompts, strict=True):
        if ids[: len(prompt_ids)] != prompt_ids:
            # A token spans the end of the prompt, as none will when the model generates.
            ids = prompt_ids + _encode(tokenizer, [row.completion], add_special_tokens=False)[0]
        text_ends_in_eos = tokenizer.eos_token and row.completion.endswith(tokenizer.eos_token)
        if add_eos or text_ends_in_eos:
            ids = [*ids, tokenizer.eos_token_id]
        tokenized.append((ids, len(prompt_ids)))
    return tokenized


def _encode(tokenizer: Any, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
    """Return the ids of each text, without a final EOS, which only some tokenizers add."""
    encoded = tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False).input_ids
    return [ids[:-1] if ids[-1:] == [tokenizer.eos_token_id] else ids for ids in encoded]


def _hash_file_and_tokenizer(file: Path, tokenizer: Any, settings: list[object]) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)  # only a fast tokenizer has one
    rules = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    sample_ids = tokenizer("a").input_ids  # shows which special tokens it adds
    identity = [_CACHE_VERSION, type(tokenizer).__name__, rules, tokenizer.eos_token_id, sample_ids]
    digest = hashlib.sha256(ascii(identity + settings).encode())
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: digest).hexdigest()
