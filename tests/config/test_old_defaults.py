"""How an older folder gets its defaults back, on a made-up table of changes.

tests/formats/test_defaults.py has the real table, on the folders that the releases stored.
"""

from pathlib import Path

import pytest

from harness.config.app import App
from harness.store.migrate import UNSET, ChangedDefault

CHANGES = (
    ChangedDefault(format=2, options=("optimizer/adamw",), key="optimizer.eps", old=0.1),
    ChangedDefault(format=3, options=("optimizer/adamw",), key="optimizer.eps", old=0.2),
    ChangedDefault(format=3, options=("optimizer/adamw",), key="optimizer.groups", old={"a": {}}),
    ChangedDefault(format=3, options=("config",), key="sweep.rank_by", old="best"),
    ChangedDefault(format=3, options=("config",), key="trainer.grad_clip", old=5),
    ChangedDefault(format=3, options=("model/gpt",), key="model.width", old=7),
    ChangedDefault(format=3, options=("data/text",), key="trainer.duration", old=UNSET),
    ChangedDefault(
        format=3, options=("data/tokens",), key="defaults", old=[{"override /model": "mlp"}]
    ),
)


@pytest.fixture(autouse=True)
def _made_up_changes(monkeypatch):
    monkeypatch.setattr("harness.store.migrate.CHANGED_DEFAULTS", CHANGES)
    monkeypatch.setattr("harness.config.repository._parsed", {})
    monkeypatch.setattr("harness.config.loader._merged", {})


def compose(version, *overrides, **flags):
    app = App(flags)
    app.defaults_format = version
    return app.job(app.compose(overrides)).config


@pytest.mark.parametrize(("version", "eps"), [(1, 0.1), (2, 0.2), (3, 1e-8)])
def test_each_format_has_the_default_of_its_time(version, eps):
    assert compose(version)["optimizer"]["eps"] == eps
    assert compose(version, "optimizer=adamw_finetune")["optimizer"]["eps"] == eps
    assert compose(version, "optimizer=adam")["optimizer"]["eps"] == 1e-8


def test_any_key_of_an_option_can_have_changed():
    config = compose(2, "data=text")
    assert config["optimizer"]["groups"] == {"a": {}}
    assert config["sweep"]["rank_by"] == "best"
    assert config["trainer"]["grad_clip"] == 5
    assert config["model"]["width"] == 7
    assert config["trainer"]["duration"] == 600  # config.yaml's
    assert compose(2, "data=tokens")["model"]["_target_"] == "harness.models.MLP"


def test_what_the_user_set_wins_even_if_it_is_the_new_default():
    assert compose(2, "optimizer.eps=1e-8")["optimizer"]["eps"] == 1e-8
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("trainer: {grad_clip: null}")
    assert compose(2, "experiment=mine", config_dir="conf")["trainer"]["grad_clip"] is None


def test_an_option_that_is_swapped_into_a_stored_config_has_that_configs_defaults():
    old = compose(2, "optimizer=sgd")
    new = compose(3, "optimizer=sgd")
    app = App()
    assert app.amend(old, ["optimizer=adamw"])["optimizer"]["eps"] == 0.2
    assert app.amend(new, ["optimizer=adamw"])["optimizer"]["eps"] == 1e-8
