"""Keep the worker processes of evaluations alive, where they are slow to start.

Linux forks a worker in milliseconds. macOS and Windows start a new Python, which imports torch.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

_scope: ContextVar[ExitStack | None] = ContextVar("scope", default=None)


@contextmanager
def keeping_workers() -> Iterator[None]:
    """Let workers persist inside the block, and end them as it ends.

    They ignore SIGTERM, so Python would wait for ever on any that are left when it exits.
    """
    with ExitStack() as cleanup:
        cleanup.callback(_scope.reset, _scope.set(cleanup))
        yield


def should_keep_workers() -> bool:
    """Return whether new workers are slow to start, and there is a block to end them with."""
    # The first method is the platform's default. To ask for the method outright would fix it.
    method = multiprocessing.get_start_method(allow_none=True)
    method = method or multiprocessing.get_all_start_methods()[0]
    return _scope.get() is not None and method != "fork"


class PersistentLoader:
    """A `DataLoader` whose workers serve one lot of requests after another, until it is closed."""

    def __init__(self, make_loader: Callable[[Iterable[Any]], Iterable[Any]]) -> None:
        """`make_loader` takes a sampler, and gives a loader with `persistent_workers`."""
        self._sampler = _Requests()
        self._loader: Iterable[Any] | None = make_loader(self._sampler)
        self._is_serving = False
        scope = _scope.get()
        assert scope is not None, "only inside `keeping_workers`"
        scope.callback(self.close)

    @property
    def is_free(self) -> bool:
        """Whether it is open, and in the middle of no other requests."""
        return self._loader is not None and not self._is_serving

    @contextmanager
    def serving(self, requests: Iterable[Any]) -> Iterator[PersistentLoader]:
        """Yield this loader, set to answer `requests` when it is iterated."""
        self._sampler.requests = requests
        self._is_serving = True
        try:
            yield self
        finally:
            self._is_serving = False
            self._sampler.requests = ()

    def __iter__(self) -> Iterator[Any]:
        assert self._loader is not None
        return iter(self._loader)

    def close(self) -> None:
        """End the workers, which torch does when their loader is freed."""
        self._loader = None


class _Requests:
    """A sampler whose requests can be replaced between two passes."""

    requests: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.requests)
