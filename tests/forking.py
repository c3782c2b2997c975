"""Child processes that start at once, being forked from a server that has imported torch.

Such a child is a real process, which can be signalled, killed or made a rank. It skips `fsync`.
It can't start joblib's workers, since it would wait for them for minutes as it exits.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support import skip_fsync

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        "torch._dynamo",  # which the first optimizer would import
        "torch.distributed.fsdp",
        "matplotlib.figure",
        "transformers.models.gpt2.modeling_gpt2",
        "harness.cli.train",
        __name__,
    ]
)


def fork(*arguments, module="harness", env=None, cwd=".", path=None):
    """Start what `python -m module` would run, with the variables in `env` added.

    `path` is the folder that comes first in `sys.path`, if that is not `cwd`.
    """
    launch = _Launch(
        module=module,
        arguments=[str(argument) for argument in arguments],
        environment=os.environ | (env or {}),
        cwd=Path(cwd).absolute(),
        path=Path(path or cwd).absolute(),
    )
    return ForkedProcess(launch)


class _Launch(NamedTuple):
    """What a new interpreter would have been started with."""

    module: str
    arguments: list[str]
    environment: dict[str, str]
    cwd: Path
    path: Path


class ForkedProcess:
    """A running module, with as much of `subprocess.Popen` as `tests.support.finish` needs."""

    def __init__(self, launch):
        descriptor, name = tempfile.mkstemp(suffix=".log")
        os.close(descriptor)
        self._log = Path(name)
        self._process = _SERVER.Process(target=_run_module, args=(launch, self._log))
        self._process.start()

    @property
    def returncode(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()

    def communicate(self, timeout=None):
        """Wait for the end. Returns stdout and stderr as one text, and then None."""
        self._process.join(timeout)
        output = self._log.read_text()
        self._log.unlink()
        if self._process.is_alive():
            raise subprocess.TimeoutExpired(self._process.name, timeout, output)
        return output, None


def _run_module(launch, log):
    """Make this child like a new interpreter, and run the module in it."""
    os.environ.clear()
    os.environ.update(launch.environment)
    os.chdir(launch.cwd)
    sys.path.insert(0, str(launch.path))
    sys.argv[1:] = launch.arguments
    multiprocessing.set_start_method(None, force=True)  # or its own workers would need a server
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    skip_fsync()
    gc.freeze()  # or a collection would touch, and so copy, every page of the server's
    runpy.run_module(launch.module, run_name="__main__", alter_sys=True)
