"""TensorBoard event files.

torch's SummaryWriter sends each scalar through a queue and a thread, which costs as much as a small
model's whole update. This writes one record for each step, directly: TensorBoard's own record
writer computes its checksums in Python.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.system.files import as_write_error

_OURS = "events.out.tfevents.*.harness"


def empty_events(folder: Path) -> None:
    """A live TensorBoard goes on from an empty file to the next, and from a missing one to none."""
    for path in folder.glob(_OURS):
        with as_write_error(path):
            path.write_bytes(b"")


def remove_events(folder: Path) -> None:
    """Remove the event files that were written here, and leave anyone else's."""
    for path in folder.glob(_OURS):
        path.unlink()


class EventFile:
    """A new event file in `folder`."""

    def __init__(self, folder: Path) -> None:
        import google_crc32c
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        self._event, self._crc = Event, google_crc32c.value
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.harness"
        self._unwritten: list[bytes] = []
        with as_write_error(self._path):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("wb")
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # This has a live TensorBoard forget what it has read of earlier files.
        self._write(Event(wall_time=time.time(), session_log=SessionLog(status=SessionLog.START)))

    def scalars(self, values: Mapping[str, float], step: int, when: float) -> None:
        event = self._event(wall_time=when, step=step)
        add = event.summary.value.add
        for tag, value in values.items():
            add(tag=tag, simple_value=value)
        self._write(event)

    def summary(self, summary: Any) -> None:
        self._write(self._event(wall_time=time.time(), summary=summary))

    def flush(self) -> None:
        records, self._unwritten = self._unwritten, []
        with as_write_error(self._path):
            self._file.writelines(records)
            self._file.flush()

    def close(self) -> None:
        with as_write_error(self._path), self._file:
            self.flush()

    def _write(self, event: Any) -> None:
        """A TFRecord is a length and then the content, each followed by its masked CRC-32C."""
        content = event.SerializeToString()
        for part in (struct.pack("<Q", len(content)), content):
            crc = self._crc(part)
            masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
            self._unwritten.append(part + struct.pack("<I", masked))
        if len(self._unwritten) > 10_000:
            self.flush()
