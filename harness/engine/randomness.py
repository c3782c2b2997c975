"""Randomness as a function of (seed, position), so that there is no generator state to lose."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def reseed(*position: object, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and torch, on the CPU and on `device`.

    The seed is a hash of `position`, such as the run's seed, an update and a rank. So the values
    that callers pass decide the bits of every stored run, and must never change.
    """
    digest = hashlib.blake2s(repr(position).encode(), digest_size=4).digest()
    seed = int.from_bytes(digest)
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed visits every backend, which costs more than a small model's update.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def preserve_generators(device: torch.device | None = None) -> Iterator[None]:
    """Put back the state of the generators that `reseed` sets."""
    backend = None
    if device is not None and device.type != "cpu":
        backend = torch.get_device_module(device)
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    cpu_state = torch.get_rng_state()
    device_state = backend.get_rng_state(device) if backend else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(cpu_state)
        if backend:
            backend.set_rng_state(device_state, device)
