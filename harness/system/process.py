"""Process-wide tuning. It is for processes that the command line owns, never done on import."""

from __future__ import annotations

import ctypes
import gc
import logging
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from functools import cache
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _MADV_HUGEPAGE = -1, -3, -4, 14


def collect_less_often() -> None:
    """Imports and Hydra make many objects and little garbage: collecting it slows start-up."""
    gc.set_threshold(20_000)


@cache
def load_torch() -> None:
    """Import torch, with memory set up for training."""
    if _may_tune_malloc():
        _keep_memory_in_the_heap()
    # The import makes a million objects that never die, which the collector would walk many times.
    collect_less_often()
    gc.disable()
    try:
        import torch

        torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports as much again
    finally:
        gc.freeze()
        gc.enable()


def _may_tune_malloc() -> bool:
    return platform.libc_ver()[0] == "glibc" and os.environ.get("HARNESS_TUNE_MALLOC") != "0"


def hand_memory_back() -> None:
    """For a sharded run, whose gathered blocks would leave the heap full of holes."""
    if _may_tune_malloc():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**24)
        libc.malloc_trim(0)


def _keep_memory_in_the_heap() -> None:
    """By default glibc maps each large activation, faults it in and hands it back, every update."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    # Ask for huge pages on the heap's next stretch, which takes no memory until it is used.
    size, libc.malloc.restype = 2**31 - 2**26, ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        first_page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(first_page, ctypes.c_size_t(size), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def free_memory() -> None:
    """After a run, for the next one: it may be another process's turn on this GPU."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def rank_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), flush=True)


def show_messages(level: int = logging.INFO) -> None:
    """Print what the package logs, plainly, whatever Hydra does with the root logger."""
    logger = logging.getLogger("harness")
    logger.handlers, logger.propagate = [_Messages()], False
    logger.setLevel(level)


@contextmanager
def working_in(folder: str) -> Iterator[None]:
    """Work where a run was first started, if that still exists: its modules and files are there."""
    if not (folder and Path(folder).is_dir()):
        yield
        return
    if folder not in sys.path:
        sys.path.append(folder)
    with chdir(folder):
        yield
