"""A sweep on several ranks: the first runs it, and tells the others of each job that it starts."""

from __future__ import annotations

import gc
import logging
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from harness.config.plan import Plan
from harness.errors import InputError, describe_error
from harness.run.context import Pause, RunContext
from harness.run.start import train
from harness.store.schema import Config, Launch
from harness.system.process import load_torch, rank_count
from harness.system.signals import StopRequest

log = logging.getLogger(__name__)


class Crew:
    """They talk through the launcher's store, so each job can have a process group of its own."""

    def __init__(self) -> None:
        load_torch()
        from harness.distributed.ranks import rendezvous_store

        self._store, self._numbers = rendezvous_store(), count()

    def announce(self, config: Config, path: Path, launch: Launch, pause: Pause | None) -> None:
        self._send((config, path, launch, pause))

    def dismiss(self) -> None:
        self._send(None)
        self._store.wait([f"gone/{rank}" for rank in range(1, rank_count())])  # it may be the host

    def jobs(self) -> Iterator[tuple[Config, Path, Launch, Pause | None]]:
        while job := pickle.loads(self._store.get(f"job/{next(self._numbers)}")):
            yield job
        self._store.set(f"gone/{self._store.add('gone', 1)}", "")

    def _send(self, job: Any) -> None:
        self._store.set(f"job/{next(self._numbers)}", pickle.dumps(job))


@contextmanager
def led() -> Iterator[Crew | None]:
    """On the first rank, around all of a sweep. None if there is no other."""
    crew = Crew() if rank_count() > 1 else None
    try:
        yield crew
    finally:
        if crew:
            crew.dismiss()


def follow() -> int:
    """On any other rank. The first one records how each job ended, and has the exit status."""
    crew = Crew()
    with StopRequest().listening() as stop:
        for config, path, launch, pause in crew.jobs():
            try:
                train(
                    Plan(config, set_by_user=launch.chosen),
                    path,
                    launch,
                    RunContext(stop=stop, pause=pause),
                )
            except Exception as error:
                if not isinstance(error, InputError):
                    log.error(
                        "%s failed on another rank than the first: %s",
                        path.name,
                        describe_error(error),
                    )
            gc.collect()
    return 0
