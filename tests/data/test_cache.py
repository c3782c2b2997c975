"""The cache of tokens and of a sweep's decoded data: a fault in it never reaches the data."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

from harness.data.cache import cached

FILE = Path("cache/entry.joblib")
VALUES = list(range(1, 5000))


def read_through_cache():
    """Return the values that the cache gives, and how often it computed them."""
    calls = []

    def compute():
        calls.append(None)
        return np.array(VALUES)

    return cached(FILE, compute).tolist(), len(calls)


def fail_with(number):
    def fail(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("start", [0, 8192])
def test_an_entry_with_a_zeroed_block_is_made_anew(caplog, start):
    assert read_through_cache() == (VALUES, 1)
    with FILE.open("r+b") as file:
        file.seek(start)
        file.write(bytes(4096))
    assert read_through_cache() == (VALUES, 1)
    assert f"{FILE} is damaged" in caplog.text
    assert read_through_cache() == (VALUES, 0)


def test_a_read_only_cache_is_used_if_it_has_the_entry(monkeypatch, caplog):
    read_through_cache()
    # Permissions don't bind root, as which tests often run.
    monkeypatch.setattr("filelock.FileLock.acquire", fail_with(errno.EACCES))
    monkeypatch.setattr("harness.data.cache.atomic_write", fail_with(errno.EACCES))
    assert read_through_cache() == (VALUES, 0) and not caplog.text
    FILE.unlink()
    assert read_through_cache() == (VALUES, 1)
    assert f"could not write {FILE}: Permission denied" in caplog.text


def test_on_a_full_disk_the_file_is_named_and_nothing_of_it_stays(monkeypatch, caplog):
    monkeypatch.setattr("os.fsync", fail_with(errno.ENOSPC))
    assert read_through_cache() == (VALUES, 1)
    assert f"could not write {FILE}: No space left on device" in caplog.text
    assert not list(FILE.parent.glob("*joblib*"))
