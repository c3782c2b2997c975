"""What the tests have a process with the stand-in device do."""

import contextlib
import io
import os
import sys
import warnings

import harness
from harness.cli.main import main
from tests.support import skip_fsync


def take_environment(environment):
    """The server that this process was forked from has that of whichever test started it."""
    os.environ.clear()
    os.environ.update(environment)


def call(folder, function, *arguments, has_doubles=True, free_bytes=2**40, **named):
    from tests.device.standin import state

    os.chdir(folder)
    state.has_doubles = has_doubles
    state.free_bytes = free_bytes
    import harness.report.write
    import harness.run.lifecycle
    import harness.system.tensors

    harness.system.tensors._has_doubles.cache_clear()
    harness.run.lifecycle.draw_curves = lambda *arguments: None
    harness.report.write.draw = lambda _, path: path.touch()
    skip_fsync()
    with warnings.catch_warnings(action="ignore"):
        return function(*arguments, **named)


def command(*arguments):
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        status = main([str(argument) for argument in arguments])
    assert status == 0, said.getvalue()


def without_hub_kernels():
    """transformers asks the `kernels` package, which refuses a device that it does not know."""
    import transformers.modeling_utils

    transformers.modeling_utils.kernelize = lambda *arguments, **named: None


def zoo(name, folder, hooks=None, **trainer):
    from tests.zoo.loops import by_harness

    by_harness(name, folder, hooks, device="standin", **trainer)


class Reads(harness.Hook):
    """Logs the reads from the device since the update before, where no log came in between."""

    def on_fit_start(self, engine):
        self.before = None

    def on_step_start(self, engine):
        self.before = self.count() if self.before is None else self.before

    def on_step_end(self, engine):
        engine.record["reads"], self.before = self.count() - self.before, self.count()

    def on_log(self, engine, records):
        self.before = None

    def count(self):
        return sys.modules["tests.device.standin"].state.reads
