"""What every feed that uses a torch `DataLoader` needs."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Generator, Iterable
from typing import Any

from harness.system.signals import ignore_stopping_signals


def iterate_loader(loader: Iterable[Any]) -> Generator[Any, None, None]:
    """Yield a loader's items, and make sure that an error does not keep its workers alive.

    The workers ignore SIGTERM, and end only when the loader's iterator is freed. So the frames of
    a traceback must not hold on to that iterator.
    """
    try:
        yield from loader
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        raise


def start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    """Prepare a worker process, and call the `worker_init_fn` of a user's loader, if it has one."""
    ignore_stopping_signals(worker)
    if users_init:
        users_init(worker)


def no_collate(item: Any) -> Any:
    """Return `item` as it is. Unlike a lambda, this `collate_fn` can be pickled for a worker."""
    return item
