"""Write TensorBoard event files.

torch's SummaryWriter sends each scalar through a queue and a thread, which costs as much as a small
model's whole update, and TensorBoard's own record writer computes its checksums in Python. This
module uses neither, and writes one record for each step.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from harness.system.files import as_write_error

_HARNESS_EVENT_FILES = "events.out.tfevents.*.harness"
"""The suffix tells our files from those that a user's own writer puts in the same folder."""

_FILE_VERSION = "brain.Event:1"
"""In this version, a step that goes back has TensorBoard forget the later points of its own tags.
Version 2 has a restart event for that instead, which would drop a user's images too."""

_MAX_BUFFERED_CHUNKS = 10_000
_PNG_SIZE_OFFSET = 16  # of the width and the height, fixed by the PNG format
_CRC_MASK_DELTA = 0xA282EAD8  # fixed by the TFRecord format


def empty_events(folder: Path) -> None:
    """Truncate the event files that the harness wrote in `folder`.

    They are not removed, because a live TensorBoard goes on from an empty file to the next, but
    stops at a missing one.
    """
    for path in folder.glob(_HARNESS_EVENT_FILES):
        with as_write_error(path):
            path.write_bytes(b"")


def remove_events(folder: Path) -> None:
    """Remove the event files that the harness wrote in `folder`, and leave anyone else's."""
    for path in folder.glob(_HARNESS_EVENT_FILES):
        path.unlink()


class EventFile:
    """A writer of one new event file in `folder`. It buffers events until `flush` or `close`.

    Its points replace those that a live TensorBoard has read under the same tags.
    """

    def __init__(self, folder: Path) -> None:
        import google_crc32c
        from tensorboard.compat.proto.event_pb2 import Event

        # These are kept so that logging an update runs no import statement.
        self._new_event = Event
        self._crc32c = google_crc32c.value

        self._path = folder / f"events.out.tfevents.{time.time_ns()}.harness"
        self._buffer: list[bytes] = []
        self._tags: set[str] = set()
        with as_write_error(self._path):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("wb")
        self._append(Event(wall_time=time.time(), file_version=_FILE_VERSION))

    def scalars(self, values: Mapping[str, float], step: int, wall_time: float) -> None:
        """Add one event with all of a step's values, by tag."""
        if not self._tags.issuperset(values):
            self._begin_tags(values, step)
        event = self._new_event(wall_time=wall_time, step=step)
        add_value = event.summary.value.add
        for tag, value in values.items():
            add_value(tag=tag, simple_value=value)
        self._append(event)

    def summary(self, summary: Any) -> None:
        """Add a `Summary` protocol buffer, such as those of TensorBoard's hparams plugin."""
        self._begin_tags([value.tag for value in summary.value], step=0)
        self._append(self._new_event(wall_time=time.time(), summary=summary))

    def image(self, tag: str, png: bytes, step: int) -> None:
        """Add an image."""
        event = self._sample_event(tag, step)
        width, height = struct.unpack_from(">II", png, _PNG_SIZE_OFFSET)
        image = {"width": width, "height": height, "encoded_image_string": png}
        event.summary.value.add(tag=tag, image=image)
        self._append(event)

    def text(self, tag: str, text: str, step: int) -> None:
        """Add a text. It is indented as code, which TensorBoard does not read as Markdown."""
        event = self._sample_event(tag, step)
        as_code = "\n".join(f"    {line}" for line in text.splitlines())
        event.summary.value.add(
            tag=tag,
            metadata={"plugin_data": {"plugin_name": "text"}},
            tensor={"dtype": "DT_STRING", "string_val": [as_code.encode()]},
        )
        self._append(event)

    def flush(self) -> None:
        """Write the buffered events, so that TensorBoard can read them."""
        chunks = self._buffer
        self._buffer = []
        with as_write_error(self._path):
            self._file.writelines(chunks)
            self._file.flush()

    def close(self) -> None:
        """Write the buffered events, and close the file even if that fails."""
        with as_write_error(self._path), self._file:
            self.flush()

    def _sample_event(self, tag: str, step: int) -> Any:
        if tag not in self._tags:
            self._begin_tags([tag], step)
        return self._new_event(wall_time=time.time(), step=step)

    def _begin_tags(self, tags: Collection[str], step: int) -> None:
        """Add an empty summary at a later step, so that the first event of `tags` goes back."""
        self._tags.update(tags)
        self._append(self._new_event(wall_time=time.time(), step=step + 1, summary={}))

    def _append(self, event: Any) -> None:
        """Buffer an event as a TFRecord: its length, then its content, each with a checksum."""
        content = event.SerializeToString()
        length = struct.pack("<Q", len(content))
        self._buffer.append(length + self._masked_checksum(length))
        self._buffer.append(content + self._masked_checksum(content))
        if len(self._buffer) > _MAX_BUFFERED_CHUNKS:
            self.flush()

    def _masked_checksum(self, data: bytes) -> bytes:
        crc = self._crc32c(data)
        rotated = crc >> 15 | crc << 17
        return struct.pack("<I", (rotated + _CRC_MASK_DELTA) & 0xFFFFFFFF)
