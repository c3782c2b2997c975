"""Read the scalars in TensorBoard's event files. Each tag is a column, beside one called `step`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.logs.table import Cell, Log, collect_columns
from harness.logs.trainer import FIRST_TO_LOG_USED_RATE, as_trainer_log

# The Trainer begins its file with these two texts.
_TRAINER_ARGUMENTS = "args/text_summary"
_TRAINER_MODEL = "model_config/text_summary"
_TRANSFORMERS_VERSION = re.compile(rb'"transformers_version": "(\d+)\.(\d+)')

# Keras logs `epoch_loss` against the epoch, and the same values again under the second pattern.
_KERAS_BY_EPOCH = re.compile(r"(train|validation)/epoch_.*")
_KERAS_COPY = re.compile(r"validation/evaluation_.*_vs_iterations")


def is_event_file(path: Path) -> bool:
    """Return whether TensorBoard would take the file for an event file, which it does by name."""
    return "tfevents" in path.name and not path.name.endswith(".profile-empty")


def read_events(files: Sequence[Path], folder: Path) -> Log:
    """Read one run's files, oldest first. A tag from below `folder` gets its subfolder's name."""
    texts: dict[str, bytes] = {}

    def records() -> Iterator[dict[str, Cell]]:
        for file in files:
            prefix = "" if file.parent == folder else f"{file.parent.name}/"
            yield from _records(file, prefix, texts)

    columns, rows = collect_columns(enumerate(records(), start=1))
    log = Log("events", columns, rows, row_word="row")
    if _TRAINER_ARGUMENTS not in texts or log.column("train/epoch") is None:
        return log
    version = _TRANSFORMERS_VERSION.search(texts.get(_TRAINER_MODEL, b""))
    is_old = version is not None and tuple(map(int, version.groups())) < FIRST_TO_LOG_USED_RATE
    return as_trainer_log(log, logs_next_rate=is_old)


def _records(file: Path, prefix: str, texts: dict[str, bytes]) -> Iterator[dict[str, Cell]]:
    """Yield a row for each stretch of scalars at one step, and put the file's texts in `texts`."""
    record: dict[str, Cell] = {}
    for event in _events(file):
        for value in event.summary.value:
            scalar = _scalar(value)
            name = prefix + value.tag
            if scalar is None:
                texts[name] = b"".join(value.tensor.string_val)
                continue
            counter = "step"
            if prefix and _KERAS_COPY.fullmatch(name):
                continue
            if prefix and _KERAS_BY_EPOCH.fullmatch(name):
                counter = "epoch"
            if name in record or record.get(counter) != event.step:
                if record:
                    yield record
                record = {counter: event.step}
            record.setdefault(name, scalar)  # a tag called `step` must not replace the event's
    if record:
        yield record


def _events(file: Path) -> Iterator[Any]:
    """Yield a file's events, up to a last one that is still being written or that a kill cut.

    TensorBoard's loaders are built on this reader, but end without a word at any damage.
    """
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

    reader = pywrap_tensorflow.PyRecordReader_New(str(file.absolute()))
    while True:
        try:
            reader.GetNext()
            event = Event.FromString(reader.record())
        except errors.OutOfRangeError:
            return
        except (errors.DataLossError, DecodeError) as error:
            if " has truncated record in " in str(error):
                return
            raise ValueError(f"{file.name} is damaged, or is not an event file") from error
        yield event


def _scalar(value: Any) -> float | None:
    """Return a summary's number, or None if it is an image, a text or the like."""
    if value.HasField("simple_value"):
        return float(value.simple_value)
    if not value.HasField("tensor") or value.tensor.string_val:
        return None
    if any(dimension.size != 1 for dimension in value.tensor.tensor_shape.dim):
        return None
    from tensorboard.util.tensor_util import make_ndarray

    return float(make_ndarray(value.tensor).item())
