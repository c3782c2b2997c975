"""Halving prunes hopeless settings, and leaves the survivors as they would have been."""

import json
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.engine.loop import Engine
from harness.schedules import WSD, Cosine
from harness.sweeps.halving import RungResult, to_prune
from scripts import halving_replay
from tests.support import amended, assert_same_run, finish, hook, result, spawn, table

BASE = [
    "model=mlp",
    "model.dropout=0.1",
    "data.batch_size=32",
    "trainer.device=cpu",
    "trainer.duration=24",
    "hooks.tensorboard=null",
]
GRID = [*BASE, "optimizer.lr=1e-5,1e-4,1e-3,0.01,0.02", "seed=0,1"]
SHORT = amended(BASE, "trainer.duration=8")


def jobs(folder):
    return {path.parent.name: path.parent for path in sorted(Path(folder).glob("*/config.yaml"))}


class Decision(NamedTuple):
    status: str
    step: int
    pruned: str | None


def decisions(folder):
    """Return how far each job of a sweep got, and why, by the job's name."""
    by_name = {}
    for name, job in jobs(folder).items():
        outcome = result(job)
        by_name[name] = Decision(outcome["status"], outcome["step"], outcome["pruned"])
    return by_name


def finished_jobs(folder):
    return [name for name, job in decisions(folder).items() if job.status == "finished"]


def assert_same_survivors(folder, reference):
    assert finished_jobs(folder)
    for name in finished_jobs(folder):
        assert_same_run(Path(folder, name), Path(reference, name))


def test_hopeless_settings_are_dropped_with_their_seeds_and_can_be_finished(cli):
    cli("-m", *GRID, "hydra.sweep.dir=whole")
    output = cli("-m", *GRID, "sweep.halving=3", "hydra.sweep.dir=sweep")
    rows = {row["optimizer.lr"]: row for row in table("sweep/report.csv")}
    assert {lr: row["status"] for lr, row in rows.items()} == {
        "0.01": "finished",
        "0.02": "finished",
        **dict.fromkeys(["1e-05", "0.0001", "0.001"], "pruned at 6"),
    }
    assert "at update 6: its training loss" in rows["1e-05"]["pruned"]
    assert "lr=0.001: dropped at update 6" in output.out
    assert [rows[lr]["runs"] for lr in ("0.01", "0.001")] == ["2", "1"]
    assert "the 4 jobs that are left" in output.out
    assert "nothing will be dropped" not in output.err
    assert "114 updates were computed, of the whole grid's 240, saving 52%" in output.out
    assert_same_survivors("sweep", "whole")
    before = decisions("sweep")
    cli("resume", "sweep")
    assert decisions("sweep") == before
    assert not Path("sweep/.shared").exists()
    cli("-m", *GRID, "hydra.sweep.dir=sweep")
    assert decisions("sweep") == decisions("whole")
    assert_same_survivors("sweep", "whole")


def test_a_slow_starter_is_not_judged_by_a_fast_one():
    def at_step(step, schedule, loss):
        return RungResult.from_curve(schedule.bind(90), 90, step, (loss,))

    cooled = {loss: at_step(60, Cosine(), loss) for loss in range(6)}
    still_hot = at_step(60, WSD(), loss=9)
    assert to_prune(cooled | {"hot": still_hot}, 3).keys() == {3, 4, 5}

    early = {loss: at_step(30, Cosine(), loss) for loss in range(6)}
    warming = at_step(30, Cosine(warmup_steps=40), loss=9)
    assert "warming" not in to_prune(early | {"warming": warming}, 3)

    # It is fair to lose to a rival that has its decay still to come.
    pair = {"cooled": at_step(60, Cosine(), loss=9), "hot": at_step(60, WSD(), loss=1)}
    assert "cooled" in to_prune(pair, 3)


def test_the_replay_counts_what_each_rule_would_have_cost(cli):
    cli("-m", *GRID, "trainer.eval_every=6", "hydra.sweep.dir=sweep")
    cells = halving_replay.replay_sweep(Path("sweep"))
    # Both seeds of 5 settings train 6 updates, of 2 settings 6 more, and of 1 the last 12.
    assert cells["Plain successive halving"].endswith(f", {2 * (5 * 6 + 2 * 6 + 12) / 240:.0%}")
    # The real sweep of this grid, above, computes 114 updates.
    assert cells["A like point, seeds for survivors, a clear lead"].endswith(f", {114 / 240:.0%}")


def test_a_sweep_that_is_cut_off_in_each_round_decides_and_ends_alike(cli, monkeypatch):
    """Validation decides here, and the shapes share their prefixes."""
    grid = [
        "-m",
        *BASE,
        "data.limit=64",
        "scheduler=wsd",
        "scheduler.shape=linear,sqrt",
        "optimizer.lr=1e-4,0.003,0.01,0.02",
        "seed=0,1",
        "sweep.halving=1.5",
        "trainer.monitor=val_loss",
    ]
    cli(*grid, "hydra.sweep.dir=straight")
    pruned_at = {job.step for job in decisions("straight").values() if job.status == "pruned"}
    assert pruned_at == {0, 6, 12, 23}
    save = Engine.check_and_save
    seen = Counter()

    def dies_once_a_round(engine):
        save(engine)
        seen[engine.step] += 1
        if engine.step in (6, 12, 23, 24) and seen[engine.step] == 3:
            raise KeyboardInterrupt  # saved, but not yet scored

    monkeypatch.setattr(Engine, "check_and_save", dies_once_a_round)
    for status in (130, 130, 130, 130, 0):
        cli(*grid, "hydra.sweep.dir=sweep", status=status)
    assert decisions("sweep") == decisions("straight")
    assert_same_survivors("sweep", "straight")
    name = finished_jobs("sweep")[0]
    command = json.loads(Path("sweep", name, "launch.json").read_text())["command"]
    cli(*command, "hydra.run.dir=alone")
    assert_same_run(Path("sweep", name), "alone")


def test_a_job_that_fails_as_a_round_begins_is_tried_again(cli, monkeypatch):
    command = ["-m", *SHORT, "optimizer.lr=1e-5,0.001,0.002", "sweep.halving=3"]
    fit = Engine.fit

    def fail_the_winner_after_its_pause(engine, *arguments):
        if engine.step and engine.config["optimizer"]["lr"] == 0.002:
            raise RuntimeError("the node is out of memory")
        fit(engine, *arguments)

    with monkeypatch.context() as outage:
        outage.setattr(Engine, "fit", fail_the_winner_after_its_pause)
        cli(*command, "hydra.sweep.dir=sweep", status=1)
    cli("resume", "sweep")
    assert [job.status for job in decisions("sweep").values()] == ["finished", "finished", "pruned"]


def test_jobs_of_two_starts_still_compete_on_resume(cli):
    command = ["-m", *SHORT, "sweep.tune=optimizer.lr", "hydra.sweep.dir=sweep"]
    cli(*command, "optimizer.lr=0.002", "trainer.stop_at=1", hook("Reporter"))
    cli(*command, "optimizer.lr=1e-5,0.001,0.002", "sweep.halving=3")
    cli("resume", "sweep")
    assert [job.status for job in decisions("sweep").values()] == ["finished", "finished", "pruned"]
    assert list(table("sweep/report.csv")[0])[:3] == ["rank", "optimizer.lr", "val_accuracy"]


def test_side_by_side_and_killed_it_decides_alike(cli):
    grid = [*GRID, "sweep.halving=3", hook("Signal", step=5, name="SIGKILL")]
    cli("-m", *grid, "hydra.sweep.dir=straight")
    Path("armed").touch()
    finish(spawn("-m", *grid, "hydra/launcher=joblib", "hydra.sweep.dir=sweep"))
    assert decisions("sweep") == decisions("straight")
    assert_same_survivors("sweep", "straight")


def test_lengths_do_not_compete_and_a_diverged_seed_drops_its_setting(cli):
    base = [override for override in BASE if "duration" not in override]
    cli(
        "-m",
        *base,
        "optimizer=sgd",
        "trainer.duration=9,24",
        "optimizer.lr=1e-5,0.03,0.1,1e30",
        "seed=0,1",
        "sweep.halving=3",
        "hydra.sweep.dir=sweep",
    )
    rows = table("sweep/report.csv")
    finished = [row["trainer.duration"] for row in rows if row["status"] == "finished"]
    assert sorted(finished) == ["24", "24", "9", "9"]
    assert sum("its first seed diverged" in row["pruned"] for row in rows) == 2


def test_moved_data_redoes_nothing_and_other_data_is_other_jobs(cli):
    x = np.random.default_rng(0).normal(size=(12, 3))
    np.savez("a.npz", x_train=x, y_train=np.arange(12) % 2, x_test=x, y_test=np.arange(12) % 2)
    grid = ["-m", "model=mlp", "data=arrays", "trainer.duration=2", "hydra.sweep.dir=sweep"]
    cli(*grid, "data.path=a.npz", "seed=0,1")
    names = jobs("sweep").keys()
    shutil.move("a.npz", "b.npz")
    assert "3 jobs, 1 of them to run" in cli(*grid, "data.path=b.npz", "seed=0,1,2").out
    assert names < jobs("sweep").keys()
    assert [row["runs"] for row in table("sweep/report.csv")] == ["3"]
    np.savez("c.npz", x_train=-x, y_train=np.arange(12) % 2, x_test=x, y_test=np.arange(12) % 2)
    assert "2 jobs, 2 of them to run" in cli(*grid, "data.path=c.npz", "seed=0,1").out


def test_it_judges_by_the_monitored_set_and_other_validation_sets_do_not_compete(cli):
    y = np.arange(64) % 4
    x = np.eye(4, dtype="f")[y]
    np.savez("a", x_train=x, y_train=y, x_test=x, y_test=y)
    np.savez("contrary", x=x, y=(y + 1) % 4)
    base = [*BASE, "data=arrays", "data.path=a.npz", "sweep.halving=3"]
    watched = ["+data.extra_val.e=contrary.npz", "trainer.monitor=val_e_loss"]
    cli("-m", *base, *watched, "optimizer.lr=1e-5,1e-4,0.01,0.02", "hydra.sweep.dir=extra")
    survivors = [name.rsplit("-", 1)[0] for name in finished_jobs("extra")]
    assert survivors == ["lr-0.0001", "lr-1e-05"]
    output = cli("-m", *base, "data.val_fraction=0.1,0.2,0.3,0.6", "hydra.sweep.dir=held")
    assert "sweep.halving: nothing will be dropped" in output.err
    assert [job.status for job in decisions("held").values()] == ["finished"] * 4
