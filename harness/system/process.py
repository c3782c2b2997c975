"""Read and change the state of the whole process: its memory, rank, messages and directory.

The tuning is for processes that the command line owns. None of it is done on import, since a
script that imports the harness has its own settings.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import logging
import mmap
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path

from harness.redaction import redact

# glibc's options for `mallopt`, from <malloc.h>.
_M_TRIM_THRESHOLD = -1  # free memory beyond this, at the top of the heap, goes back to the system
_M_MMAP_THRESHOLD = -3  # a block of this size or more gets a mapping of its own
_M_MMAP_MAX = -4  # how many blocks may have mappings of their own
# Linux's advice for `madvise`, from <sys/mman.h>.
_MADV_HUGEPAGE = 14

_STDOUT = 1
_STDERR = 2

_MIB = 2**20
_LARGEST_C_INT = 2**31 - 1
_DEFAULT_MMAP_MAX = 2**16
_HUGE_PAGE_SPAN = 2**31 - 64 * _MIB
"""It is a little under the trim threshold, so that freeing it does not shrink the heap again."""

_ALLOCATIONS_PER_COLLECTION = 20_000

_is_guest = threading.Event()


def collect_less_often() -> None:
    """Have the garbage collector run less often, which shortens start-up.

    Imports and Hydra make many objects and little garbage.
    """
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)


def leave_process_as_it_is() -> None:
    """Keep `load_torch` from tuning this process, which is a script's or a notebook's."""
    _is_guest.set()


@cache  # so that it runs once in a process
def load_torch() -> None:
    """Import torch, with the allocator and the garbage collector set up for training."""
    if _is_guest.is_set():
        return
    if _may_tune_malloc():
        _keep_memory_in_the_heap()
    collect_less_often()
    # The import makes a million objects that never die, which the collector would walk many times.
    gc.disable()
    try:
        import torch

        torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports as much again
    finally:
        gc.freeze()
        gc.enable()
    # Frozen objects are never freed, which saves half a second at the exit. But the triton that
    # comes with these versions would print each of its own as a leak.
    if torch.__version__ >= "2.15":
        atexit.register(gc.unfreeze)


def hand_memory_back() -> None:
    """Have the allocator return large blocks to the system, undoing what `load_torch` set.

    A sharded run needs this, since the blocks that it gathers would leave the heap full of holes.
    """
    if not _may_tune_malloc():
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
    libc.mallopt(_M_MMAP_THRESHOLD, _MIB)
    libc.mallopt(_M_TRIM_THRESHOLD, 16 * _MIB)
    libc.malloc_trim(0)


def free_memory() -> None:
    """Release a finished run's memory, since it may be another process's turn on this GPU."""
    gc.collect()
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.cuda.empty_cache()


def _may_tune_malloc() -> bool:
    library, _ = platform.libc_ver()
    return library == "glibc" and os.environ.get("HARNESS_TUNE_MALLOC") != "0"


def _keep_memory_in_the_heap() -> None:
    """Have glibc reuse freed memory.

    By default it maps each large activation, faults it in and hands it back, in every update.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _LARGEST_C_INT)

    # Ask for huge pages on the heap's next stretch, which takes no memory until it is used.
    libc.malloc.restype = ctypes.c_void_p
    size = ctypes.c_size_t(_HUGE_PAGE_SPAN)
    address = libc.malloc(size)
    if address:
        first_page = address - address % mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(first_page), size, _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


def rank_count() -> int:
    """Return the number of ranks that the launcher started, which is 1 without a launcher."""
    if "RANK" not in os.environ:
        return 1
    return int(os.environ.get("WORLD_SIZE", 1))


def is_first_rank() -> bool:
    """Return whether this process is rank 0, or the only one."""
    return os.environ.get("RANK", "0") == "0"


class _PlainHandler(logging.Handler):
    """A handler that prints warnings to stderr and the rest to stdout, with no time or name."""

    def emit(self, record: logging.LogRecord) -> None:
        message = redact(record.getMessage())
        if record.levelno >= logging.WARNING:
            print(f"warning: {message}", file=sys.stderr, flush=True)
        else:
            print(message, flush=True)


def show_messages(level: int = logging.INFO) -> None:
    """Print what the package logs from `level` up, whatever Hydra does with the root logger."""
    logger = logging.getLogger("harness")
    logger.handlers = [_PlainHandler()]
    logger.propagate = False
    logger.setLevel(level)


@contextmanager
def redacting_logs() -> Iterator[None]:
    """Keep secrets out of what the root logger's handlers write, whichever library logs them."""
    handlers = list(logging.root.handlers)
    for handler in handlers:
        handler.addFilter(_redact_record)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    with suppress(TypeError, ValueError):  # a handler reports a bad format string by itself
        message = record.getMessage()
        if redact(message) != message:
            record.msg = redact(message)
            record.args = None
    if record.exc_info:
        record.exc_text = redact(logging.Formatter().formatException(record.exc_info))
    return True


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Send all that is printed to standard error, so that standard output can hold data alone.

    The file descriptor is redirected too, since compiled libraries and child processes use that.
    """
    sys.stdout.flush()
    original = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()  # a logging handler may have kept hold of it
        os.dup2(original, _STDOUT)
        os.close(original)


@contextmanager
def messages_from(level: int, package: str = "harness") -> Iterator[None]:
    """Drop what a package logs below `level`, for the length of a block."""
    logger = logging.getLogger(package)
    earlier_level = logger.level
    logger.setLevel(max(level, earlier_level))
    try:
        yield
    finally:
        logger.setLevel(earlier_level)


@contextmanager
def working_in(folder: str) -> Iterator[None]:
    """Change to the directory where a run was first started, if it is known and still exists.

    The run's modules and files are there. The directory stays on `sys.path` afterwards.
    """
    if not folder or not Path(folder).is_dir():
        yield
        return
    if folder not in sys.path:
        sys.path.append(folder)
    with chdir(folder):
        yield
