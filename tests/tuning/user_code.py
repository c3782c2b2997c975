"""Hooks for the tests of `tune`, most of which make something go wrong in one of its runs."""

import signal
from pathlib import Path

import torch

from harness import Hook


class Interrupt(Hook):
    """Signals its process in the run whose folder begins as the file `armed` says, once."""

    def __init__(self, name="SIGKILL"):
        self.number = getattr(signal, name)

    def on_step_end(self, engine):
        armed = Path("armed")
        is_halfway = engine.step == engine.clock.total * 6 // 10
        if is_halfway and armed.exists() and engine.folder.name.startswith(armed.read_text()):
            armed.unlink()
            signal.raise_signal(self.number)


class Wreck(Hook):
    """Scales the weights at update `step`, in as many runs as the file `wrecks` has characters."""

    def __init__(self, step, factor):
        self.step = step
        self.factor = float(factor)

    def on_step_end(self, engine):
        wrecks = Path("wrecks")
        if engine.step == self.step and wrecks.read_text():
            wrecks.write_text(wrecks.read_text()[1:])
            with torch.no_grad():
                for parameter in engine.model.parameters():
                    parameter.mul_(self.factor)


class Keyed(Hook):
    """Takes a secret."""

    def __init__(self, api_key):
        assert len(api_key) > 10, "the key itself must arrive"
