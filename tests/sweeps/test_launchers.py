"""How many workers joblib starts."""

from pathlib import Path

import pytest
from omegaconf import OmegaConf

from harness.store.sweep import SweepFolder
from harness.sweeps.launchers import tune
from tests.support import TINY, result


@pytest.mark.parametrize(
    ("gpus", "devices", "typed", "workers"),
    [
        (1, {"auto"}, [], 1),
        (4, {"auto"}, [], 4),
        (8, {"cuda"}, [], 6),  # one for each job
        (4, {"cuda:2"}, [], 1),
        (4, {"cuda:0", "cuda:1", "cpu"}, [], 2),
        (1, {"cpu"}, [], 6),
        (0, {"auto"}, [], 6),
        (1, {"auto"}, ["hydra.launcher.n_jobs=-1"], 6),
    ],
)
def test_there_is_a_worker_for_each_gpu_unless_told(monkeypatch, gpus, devices, typed, workers):
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    monkeypatch.setattr("harness.sweeps.launchers.load_torch", lambda: None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: gpus > 0)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    monkeypatch.setattr("harness.sweeps.launchers.preload_report_libraries", lambda: None)
    launcher = {"_target_": "joblib_launcher.JoblibLauncher", "n_jobs": -1, "batch_size": "auto"}
    composed = OmegaConf.create({"hydra": {"launcher": launcher, "overrides": {"hydra": typed}}})
    tune(composed, SweepFolder(Path()), 6, devices)
    assert composed.hydra.launcher.n_jobs == workers


def test_a_single_worker_trains_every_job(cli, monkeypatch):
    monkeypatch.setattr("harness.sweeps.launchers._count_gpus", lambda devices: 1)
    cli("-m", *TINY, "seed=0,1", "hydra/launcher=joblib", "hydra.sweep.dir=sweep")
    assert [result(job)["status"] for job in Path("sweep").glob("seed*")] == ["finished"] * 2
