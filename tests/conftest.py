"""The environment of every test, and the fixtures that run command lines."""

import gc
import logging
import os
import shutil
import socket
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

# Libraries read these as they are imported, and child processes inherit them.
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
os.environ["HF_HUB_OFFLINE"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HARNESS_KEY_FILE"] = str(Path(tempfile.mkdtemp(), "signing.key"))  # not the user's own
os.environ.pop("HYDRA_FULL_ERROR", None)
if "HARNESS_TEST_DEVICE" not in os.environ:  # tests that leave the device at auto expect the CPU
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
from hypothesis import settings

from harness.cli.main import main
from harness.system.process import collect_less_often
from tests.support import Outcome, skip_fsync, tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "pictures: really draw curves.png and report.png")
    skip_fsync()
    collect_less_often()
    _schedule_as_batch_work()
    config.add_cleanup(partial(shutil.rmtree, Path(os.environ["HARNESS_KEY_FILE"]).parent))


def _schedule_as_batch_work():
    """Keep a thread that wakes from displacing one that runs, here and in child processes.

    With more ranks than idle cores, a small gloo collective then takes a third of the CPU time.
    """
    with suppress(AttributeError, OSError):  # only Linux has this policy
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(autouse=True, scope="module")
def _earlier_imports_frozen():
    """Keep the collector, which runs after each job of a sweep, from walking large libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _scratch_directory(tmp_path, monkeypatch):
    """Work in an empty folder, with an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache" / name)


@pytest.fixture(autouse=True)
def _fresh_logging():
    """Put logging back as a script finds it, since a command line and Hydra take it over."""
    logger = logging.getLogger("harness")
    logger.handlers = []
    logger.propagate = True
    logger.setLevel(logging.NOTSET)
    for handler in list(logging.root.handlers):
        if handler.name in ("console", "file"):  # Hydra's
            logging.root.removeHandler(handler)
    logging.root.setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch, request):
    """Draw nothing unless the test is marked `pictures`: drawing takes longer than a tiny run."""
    if not request.node.get_closest_marker("pictures"):
        monkeypatch.setattr("harness.run.lifecycle.draw_curves", lambda *args: None)
        monkeypatch.setattr("harness.report.write.draw", lambda _, path: path.touch())
        monkeypatch.setattr("harness.tuning.figure.draw", lambda path, *args: path.touch())


@pytest.fixture
def cli(capsys):
    """A function that runs a command line in this process, and returns what it printed.

    It checks the exit status against `status`.
    """

    def run(*arguments, status=0):
        capsys.readouterr()
        actual_status = main([str(argument) for argument in arguments])
        outcome = Outcome(*capsys.readouterr())
        assert actual_status == status, outcome
        return outcome

    return run


@pytest.fixture
def train(cli):
    """A function that trains the `TINY` run with some overrides, and returns its folder.

    What the latest call printed is in `train.said`.
    """

    def run(folder, *overrides, status=0):
        run.said = cli(*tiny(*overrides), f"hydra.run.dir={folder}", status=status)
        return Path(folder).absolute()

    return run
