"""Texts, or prompts with their completions, one JSON object a line."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.data.source import Source, checksum, existing, held_out_share, key_of_part
from harness.engine.feed import Feed
from harness.errors import InputError, check_bool, check_int
from harness.store.schema import DataInfo
from harness.system.tokenizers import load_tokenizer

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from harness.data.feeds import Rows

log = logging.getLogger(__name__)

_EXPECTED = 'a file with a JSON object on each line, which has "text", or "prompt" and "completion"'
_ROWS_AT_ONCE = 1000


@dataclass(frozen=True, kw_only=True)
class Jsonl(Source):
    """A batch has `input_ids` and `labels`, in which prompts and padding are -100.

    It is padded on the right, where a causal model needs no attention mask.
    """

    path: str | Path | None = None
    val_path: str | Path | None = None
    tokenizer: str | Path | None = None
    max_length: int | None = None
    add_eos: bool = True
    batch_size: int = 8
    val_fraction: float = None  # type: ignore[assignment]
    val_limit: int | None = 1024

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "val_fraction", held_out_share(self.val_fraction, self.val_path, 0.1)
        )
        super().__post_init__()
        check_bool("add_eos", self.add_eos)
        if self.max_length is not None:
            object.__setattr__(self, "max_length", check_int("max_length", self.max_length, 2))

    def stored_size(self) -> int:
        return self._row_count

    @cached_property
    def _row_count(self) -> int:
        return sum(1 for _ in _lines(existing(self.path, _EXPECTED), "path"))

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        from harness.data.examples import moved
        from harness.data.feeds import WorkerFeed

        if self.tokenizer is None:
            raise InputError("tokenizer", "is required, since this model has none of its own")
        tokenizer, longest = load_tokenizer(str(self.tokenizer)), self.max_length or 1024
        if self.add_eos and tokenizer.eos_token_id is None:
            raise InputError(
                "add_eos", "the tokenizer has no token that ends a text: set it to false"
            )
        files = {
            "train": self.path,
            **({"val": self.val_path} if self.val_path else {}),
            **self.extra_sets,
        }
        stored = {
            part: _cached(
                existing(file, _EXPECTED, key_of_part(part)),
                key_of_part(part),
                tokenizer,
                longest,
                self.add_eos,
            )
            for part, file in files.items()
        }
        splits = self.split({part: len(own.prompts) for part, own in stored.items()})
        info = DataInfo(
            fingerprint=checksum(*(array for own in stored.values() for array in own[:3])),
            training_checksum=checksum(*stored["train"][:3]),
            input_shape=(longest,),
            num_classes=1
            + max(
                tokenizer.vocab_size - 1,
                *(int(own.tokens.max(initial=0)) for own in stored.values()),
            ),
            targets="tokens",
            **splits.info,
        )
        return WorkerFeed(
            info=info,
            sizes=splits.sizes,
            batch_size=self.batch_size,
            seed=seed,
            read=_Padded(
                {split: (stored[part], rows) for split, (part, rows) in splits.parts.items()}
            ),
            finish=lambda split, epoch, rows, batch: moved(batch, device),
            workers=0,
            pin_memory=device.type == "cuda",
        )


class _Encoded(NamedTuple):
    tokens: NDArray[Any]
    """Of all rows, end to end."""
    edges: NDArray[Any]
    prompts: NDArray[Any]
    """How many tokens at the start of each row are not learned."""
    truncated: int


@dataclass(frozen=True)
class _Padded:
    splits: Mapping[str, tuple[_Encoded, Rows]]

    def __call__(self, split: str, epoch: int, rows: Rows) -> dict[str, torch.Tensor]:
        import numpy as np
        import torch

        own, places = self.splits[split]
        starts, ends = own.edges[places[rows]], own.edges[places[rows] + 1]
        across = np.arange(max(2, (ends - starts).max()))
        real = across < (ends - starts)[:, None]
        inputs = np.zeros(real.shape, np.int64)
        inputs[real] = own.tokens[(starts[:, None] + across)[real]]
        labels = np.where(real & (across >= own.prompts[places[rows], None]), inputs, -100)
        return {"input_ids": torch.from_numpy(inputs), "labels": torch.from_numpy(labels)}


def _cached(file: Path, key: str, tokenizer: Any, longest: int, add_eos: bool) -> _Encoded:
    """The file's tokens, which are kept in the user's cache under a hash of all that made them."""
    import numpy as np
    from filelock import FileLock
    from joblib import Memory
    from platformdirs import user_cache_path

    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    made_by = ascii(
        [type(tokenizer).__name__, rules, tokenizer.eos_token_id, tokenizer("a").input_ids]
    )
    with file.open("rb") as stream:
        name = hashlib.file_digest(stream, lambda: hashlib.sha256(made_by.encode())).hexdigest()
    (cache := user_cache_path("lr-harness") / "tokens").mkdir(parents=True, exist_ok=True)
    encode = Memory(cache, mmap_mode="r", verbose=0).cache(
        _encode, ignore=["file", "key", "tokenizer"]
    )
    with FileLock(cache / f"{name[:16]}.lock"):
        own = _Encoded(*encode(name, longest, add_eos, file, key, tokenizer))
    rows, idle = len(own.prompts), int((np.diff(own.edges) <= np.maximum(own.prompts, 1)).sum())
    if rows and idle == rows:
        raise InputError(
            key, f"no row of {file} has a token to learn within data.max_length, {longest}"
        )
    log.log(
        logging.WARNING if idle else logging.INFO,
        "%s: %s rows, %s of them truncated to %d tokens%s",
        *(file.name, f"{rows:,}", f"{own.truncated:,}", longest),
        f". {idle:,} have no token left to learn" if idle else "",
    )
    return own


def _encode(
    name: str, longest: int, add_eos: bool, file: Path, key: str, tokenizer: Any
) -> tuple[Any, ...]:
    """`name` stands for the file and the tokenizer."""
    import numpy as np

    def encoded(texts: list[str], special: bool = True) -> list[list[int]]:
        rows = tokenizer(texts, add_special_tokens=special, verbose=False).input_ids
        return [row[:-1] if row[-1:] == [tokenizer.eos_token_id] else row for row in rows]

    pieces, lengths, unlearned, truncated = [np.empty(0, np.int32)], [0], [], 0
    pairs = (_pair(text, f"{file}, line {line}", key) for line, text in _lines(file, key))
    while batch := list(islice(pairs, _ROWS_AT_ONCE)):
        joined, heads = encoded([p + c for p, c in batch]), encoded([p for p, _ in batch])
        tokens = []
        for (_, completion), row, head in zip(batch, joined, heads, strict=True):
            if row[: len(head)] != head:  # a token spans the seam, as none will when generating
                row = head + encoded([completion], special=False)[0]
            ends = add_eos or completion.endswith(tokenizer.eos_token or "\0")
            row = row + [tokenizer.eos_token_id] * ends
            truncated += len(row) > longest
            tokens += row[:longest]
            lengths.append(min(len(row), longest))
            unlearned.append(len(head))
        pieces.append(np.array(tokens, np.int32))
    return np.concatenate(pieces), np.cumsum(lengths), np.array(unlearned, np.int64), truncated


def _lines(file: Path, key: str) -> Iterator[tuple[int, str]]:
    try:
        with file.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            yield from ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    except OSError as error:
        raise InputError(key, f"{file}: {error.strerror}. It should be {_EXPECTED}") from error


def _pair(line: str, where: str, key: str) -> tuple[str, str]:
    """A row's prompt and completion. A `text` is all completion."""
    try:
        row = json.loads(line.encode().decode(), strict=False)
        if not isinstance(row, dict):
            raise ValueError(f"is not an object. It should be {_EXPECTED}")
        named = {name.strip().lower(): value for name, value in row.items() if value is not None}
        names = [name for name in ("text", "prompt", "completion") if name in named]
        if names not in (["text"], ["prompt", "completion"]):
            has = ", ".join(named) or "nothing"
            raise ValueError(f'needs either "text", or "prompt" and "completion", and has {has}')
        for name in names:
            if not isinstance(named[name], str):
                raise ValueError(
                    f'its "{name}" must be a string, not {json.dumps(named[name]):.40}'
                )
            named[name].encode()
    except UnicodeError:
        raise InputError(key, f"{where}: is not UTF-8 text. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        cause = f"is not a whole JSON object ({error.msg}, at column {error.colno})"
        raise InputError(key, f"{where}: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(key, f"{where}: {error}") from None
    return named.get("prompt", ""), named[names[-1]]
