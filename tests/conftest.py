import logging
import os
import socket
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
os.environ.pop("HYDRA_FULL_ERROR", None)
os.environ["HF_HUB_OFFLINE"] = os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

import pytest
from hypothesis import settings

from harness.cli.main import main
from tests.support import TINY, Outcome

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "pictures: really draw curves.png and report.png")


@pytest.fixture(autouse=True)
def _scratch_directory(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache" / name)
    logger = logging.getLogger("harness")  # as a script finds it: a command line takes it over
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)
    for hydras in [
        handler for handler in logging.root.handlers if handler.name in ("console", "file")
    ]:
        logging.root.removeHandler(hydras)
    logging.root.setLevel(logging.WARNING)
    if not request.node.get_closest_marker("pictures"):  # drawing takes longer than a tiny run
        monkeypatch.setattr("harness.run.lifecycle.draw_curves", lambda *args: None)
        monkeypatch.setattr("harness.report.write.draw", lambda _, path: path.touch())


@pytest.fixture
def cli(capsys):
    """Run a command line in this process, and check its exit status."""

    def run(*arguments, status=0):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        outcome = Outcome(*capsys.readouterr())
        assert code == status, outcome
        return outcome

    return run


@pytest.fixture
def train(cli):
    """Train a tiny model in `folder`: 20 updates, 10 an epoch, unless overridden."""

    def run(folder, *overrides, status=0):
        keys = {override.partition("=")[0] for override in overrides}
        base = [override for override in TINY if override.partition("=")[0] not in keys]
        run.said = cli(*base, *overrides, f"hydra.run.dir={folder}", status=status)
        return Path(folder).absolute()

    return run
