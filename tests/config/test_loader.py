"""Composing reuses earlier work, and yet gives what Hydra would give now."""

import os
from datetime import datetime
from pathlib import Path

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.types import RunMode
from omegaconf import OmegaConf

from harness.config.app import App


def optimizer_lr(*overrides, **flags):
    return App(flags).compose(overrides).optimizer.lr


def write_optimizer(name, lr):
    path = Path("conf/optimizer", f"{name}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"lr: {lr}\n")
    os.utime(path, (0, 0))  # so that only its text tells that it has changed
    return path


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=mlp", "model.width=3", "~hooks.progress"],
        ["experiment=warmup_sweep", "hydra/launcher=joblib", "hydra.launcher.n_jobs=3"],
        ["scheduler=linear", "+scheduler@scheduler.groups.head=linear", "hooks=[average,thaw]"],
    ],
)
def test_each_composition_equals_hydras_own(overrides):
    app = App()
    hydras_loader = ConfigLoaderImpl(app.loader.get_search_path())
    expected = hydras_loader.load_configuration("config", overrides, RunMode.MULTIRUN)
    for _ in range(2):
        composed = app.compose(overrides)
        assert OmegaConf.to_yaml(composed) == OmegaConf.to_yaml(expected)
        composed.trainer.duration = "changed"  # which must not reach the next one


def test_an_edited_file_is_noticed():
    for lr in (1, 2):
        write_optimizer("mine", lr)
        assert optimizer_lr("optimizer=mine", config_dir="conf") == lr
        assert optimizer_lr("optimizer=mine", "hydra.searchpath=[file://conf]") == lr


def test_a_file_that_hides_a_shipped_one_is_noticed_as_it_comes_and_goes():
    Path("conf").mkdir()
    shipped = optimizer_lr(config_path="conf")
    file = write_optimizer("adamw", 7)
    assert optimizer_lr(config_path="conf") == 7
    file.unlink()
    assert optimizer_lr(config_path="conf") == shipped


def test_a_timestamp_is_that_of_the_latest_composition(monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls):
            return datetime(2100, 1, 2)

    overrides = ["hydra.run.dir=${now:%Y-%m-%d}"]
    App().compose(overrides)
    monkeypatch.setattr("harness.config.loader.datetime", Later)
    monkeypatch.setattr("hydra.core.utils.datetime", Later)
    assert App().compose(overrides).hydra.run.dir == "2100-01-02"
