"""A run whose length is a time. How long it really takes is for the benchmark to say."""

from pathlib import Path

import pytest
import torch
import yaml

import harness
from harness.config.app import App
from harness.data import Digits
from harness.models import MLP
from harness.run.pace import Costs
from harness.schedules import Cosine
from harness.tasks import Classification
from tests.commands import all_on_two_ranks
from tests.support import NOISY, assert_same_run, column, result, table, tiny


@pytest.fixture(autouse=True)
def _known_costs(monkeypatch):
    """The rehearsal is run, and yet the length does not depend on this machine."""
    monkeypatch.setattr("harness.run.pace._LONGEST_REHEARSAL", 0)
    monkeypatch.setattr("harness.run.pace.Stopwatch.costs", lambda _: Costs(100, 0, 0, 50))


def stored_pace(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())["trainer"]["seconds_per_update"]


def test_the_length_allows_for_evaluations_and_saves():
    app = App()
    plan = app.job(app.compose(["trainer.eval_every=100", "trainer.checkpoint_every=500"])).plan()
    costs = Costs(update=0.01, evaluation=1, save=2, fixed=6)
    # 1,000 updates take 10 s, their 10 evaluations 10 s, and 10 + 2 saves 24 s.
    assert costs.updates_within(plan, seconds=50.001) == 1000


def test_a_time_becomes_a_whole_schedule_that_a_resume_keeps(train, cli, monkeypatch):
    train("paused", *NOISY, "trainer.duration=1h", "trainer.stop_at=10")
    assert "1h is 35 updates" in train.said.out
    assert not Path("paused/.pace").exists()
    monkeypatch.setattr("harness.run.pace.Stopwatch.costs", lambda _: Costs(1, 0, 0, 0))
    train("paused", *NOISY, "trainer.duration=1h", "trainer.stop_at=20")
    cli("resume", "paused")
    train("counted", *NOISY, "trainer.duration=35")
    assert_same_run("paused", "counted")

    cli("branch", "paused", "trainer.duration=2h", "hydra.run.dir=longer")
    assert result("longer")["step"] == 70


def test_a_stated_pace_is_not_measured(train):
    train("run", "trainer.duration=1.5min", "trainer.seconds_per_update=7.5")
    assert result("run")["step"] == 12
    assert "measuring" not in train.said.out


def test_each_job_of_a_sweep_keeps_its_pace_and_seeds_share_a_row(cli):
    command = ["-m", *tiny("trainer.duration=1h"), "seed=0,1", "hydra.sweep.dir=sweep"]
    cli(*command)
    jobs = list(Path("sweep").glob("seed-*"))
    assert [stored_pace(job) for job in jobs] == pytest.approx([3600 / 35] * 2, rel=1e-5)
    assert "0 of them to run" in cli(*command).out
    assert len(table("sweep/report.csv")) == 1


def test_fit_measures_on_a_copy_and_trains_the_users_model_from_its_start():
    def fit(folder, duration):
        torch.manual_seed(0)
        model = MLP((1, 8, 8), 10, width=4, batch_norm=True)
        harness.fit(
            model=model,
            optimizer=torch.optim.AdamW(model.parameters(), 0.01),
            schedule=Cosine(),
            data=Digits(),
            task=Classification(),
            trainer=harness.Trainer(duration=duration, device="cpu"),
            folder=folder,
        )

    fit("timed", "1h")
    fit("counted", 35)
    assert_same_run("timed", "counted")
    fit("timed", "1h")


def test_the_ranks_agree_on_one_length():
    all_on_two_ranks([*tiny("trainer.duration=1min", "trainer.stop_at=1"), "hydra.run.dir=run"])
    assert result("run")["total_steps"] == round(60 / stored_pace("run"))
    assert column("run", "step") == [0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trainer.duration=0h"], "above 0"),
        (["trainer.duration=1min"], "too short"),
        (["scheduler.warmup_steps=5min"], "only a trainer's duration"),
        (["trainer.seconds_per_update=1"], "has no effect"),
        (["preview", "trainer.duration=2h"], "give trainer.seconds_per_update"),
    ],
)
def test_a_time_that_cant_be_used_is_refused(cli, arguments, message):
    assert message in cli(*arguments, status=2).err
    assert not list(Path().glob("outputs/*/*"))
