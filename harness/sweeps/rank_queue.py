"""In a sweep on several ranks, the first runs the sweep and tells the others of each job."""

from __future__ import annotations

import gc
import logging
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from harness.config.plan import Plan
from harness.errors import InputError, describe_error
from harness.redaction import SecretCarrier
from harness.run.context import Pause, RunContext
from harness.run.start import train
from harness.store.schema import Config, Launch
from harness.system.process import load_torch, rank_count
from harness.system.signals import StopRequest

log = logging.getLogger(__name__)


class QueuedJob(NamedTuple):
    """All that another rank needs to train a job together with the first."""

    config: Config
    path: Path
    launch: Launch
    pause: Pause | None
    secrets: SecretCarrier = SecretCarrier()


class RankQueue:
    """A queue of jobs from the first rank to all the others. Every rank must make one.

    It lives in the rendezvous store, so that each job can have a process group of its own.
    """

    def __init__(self) -> None:
        load_torch()
        from harness.distributed.ranks import rendezvous_store

        self._store = rendezvous_store()
        self._message_numbers = count()

    def put(self, job: QueuedJob | None) -> None:
        """Send a job to the other ranks. None tells them that there are no more."""
        self._store.set(self._next_key(), pickle.dumps(job))

    def shutdown(self) -> None:
        """Tell the other ranks to leave, and wait for them, since this rank may host the store."""
        self.put(None)
        self._store.wait([f"gone/{rank}" for rank in range(1, rank_count())])

    def receive(self) -> Iterator[QueuedJob]:
        """Yield each job that the first rank sends, until it shuts the queue down."""
        while job := pickle.loads(self._store.get(self._next_key())):
            yield job
        num_gone = self._store.add("gone", 1)
        self._store.set(f"gone/{num_gone}", "")

    def _next_key(self) -> str:
        return f"job/{next(self._message_numbers)}"


@contextmanager
def lead_ranks() -> Iterator[RankQueue | None]:
    """Open the queue on the first rank, for a whole sweep. It is None if there is no other rank."""
    if rank_count() <= 1:
        yield None
        return
    queue = RankQueue()
    try:
        yield queue
    finally:
        queue.shutdown()


def follow_first_rank() -> None:
    """Train each job that the first rank sends. That rank records how each one ended."""
    queue = RankQueue()
    with StopRequest().listening() as stop:
        for job in queue.receive():
            try:
                plan = Plan(job.config, set_by_user=job.launch.chosen)
                train(plan, job.path, job.launch, RunContext(stop=stop, pause=job.pause))
            except InputError:
                pass  # the first rank is refused too, and says why
            except Exception as error:
                cause = describe_error(error)
                log.error("%s failed on another rank than the first: %s", job.path.name, cause)
            gc.collect()
