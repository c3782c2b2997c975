"""TensorBoard event files.

torch's SummaryWriter sends each scalar through a queue and a thread, which costs as much as a small
model's whole update. This writes TensorBoard's own records directly, one for each step.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def remove_events(folder: Path) -> None:
    """Remove the event files that were written here, and leave anyone else's."""
    for path in folder.glob("events.out.tfevents.*.harness"):
        path.unlink()


class EventFile:
    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(parents=True, exist_ok=True)
        self._event = Event
        self._records = RecordWriter(
            (folder / f"events.out.tfevents.{time.time_ns()}.harness").open("wb")
        )
        self._records.write(
            Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
        )

    def scalars(self, values: Mapping[str, float], step: int, when: float) -> None:
        event = self._event(wall_time=when, step=step)
        add = event.summary.value.add
        for tag, value in values.items():
            add(tag=tag, simple_value=value)
        self._records.write(event.SerializeToString())

    def summary(self, summary: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), summary=summary).SerializeToString())

    def flush(self) -> None:
        self._records.flush()

    def close(self) -> None:
        self._records.close()
