import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np

from harness.engine.loop import Engine
from harness.schedules import WSD, Cosine
from harness.sweeps.halving import Standing, losers
from tests.support import assert_same_run, finish, hook, result, spawn, table

BASE = [
    "model=mlp",
    "model.dropout=0.1",
    "data.batch_size=32",
    "trainer.device=cpu",
    "trainer.duration=24",
    "hooks.tensorboard=null",
]
GRID = [*BASE, "optimizer.lr=1e-5,1e-4,1e-3,0.01,0.02", "seed=0,1"]


def jobs(folder):
    return {path.parent.name: path.parent for path in sorted(Path(folder).glob("*/config.yaml"))}


def decisions(folder):
    return {
        name: [result(job)[key] for key in ("status", "step", "pruned")]
        for name, job in jobs(folder).items()
    }


def assert_same_survivors(folder, whole):
    finished = [name for name, job in jobs(folder).items() if result(job)["status"] == "finished"]
    assert finished
    for name in finished:
        assert_same_run(Path(folder, name), Path(whole, name))


def test_hopeless_settings_are_dropped_with_their_seeds_and_can_be_finished(cli):
    cli("-m", *GRID, "hydra.sweep.dir=whole")
    said = cli("-m", *GRID, "sweep.halving=3", "hydra.sweep.dir=sweep")
    rows = {row["optimizer.lr"]: row for row in table("sweep/report.csv")}
    assert {lr: row["status"] for lr, row in rows.items()} == {
        "0.01": "finished",
        "0.02": "finished",
        **dict.fromkeys(["1e-05", "0.0001", "0.001"], "pruned at 6"),
    }
    assert (
        "at update 6: its training loss" in rows["1e-05"]["pruned"]
        and "lr=0.001: dropped at update 6" in said.out
    )
    assert [rows[lr]["runs"] for lr in ("0.01", "0.001")] == ["2", "1"]
    assert "the 4 jobs that are left" in said.out and "nothing will be dropped" not in said.err
    assert "114 updates were computed, of the whole grid's 240, saving 52%" in said.out
    assert_same_survivors("sweep", "whole")
    before = decisions("sweep")
    cli("resume", "sweep")
    assert decisions("sweep") == before and not Path("sweep/.shared").exists()
    cli("-m", *GRID, "hydra.sweep.dir=sweep")
    assert decisions("sweep") == decisions("whole")
    assert_same_survivors("sweep", "whole")


def test_a_slow_starter_is_not_judged_by_a_fast_one():
    def standing(schedule, score, step=60):
        return Standing.on(schedule.bind(90), 90, step, (score,))

    cooled = {i: standing(Cosine(), i) for i in range(6)}
    assert losers(cooled | {"hot": standing(WSD(), 9)}, 3).keys() == {3, 4, 5}
    early = {i: standing(Cosine(), i, 30) for i in range(6)}
    assert "warming" not in losers(early | {"warming": standing(Cosine(warmup_steps=40), 9, 30)}, 3)
    assert 0 in losers({0: standing(Cosine(), 9), 1: standing(WSD(), 1)}, 3)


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
    ]
    cli(*grid, "hydra.sweep.dir=straight")
    assert {step for status, step, _ in decisions("straight").values() if status == "pruned"} == {
        0,
        6,
        12,
        23,
    }
    save, seen = Engine.check_and_save, Counter()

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
    name = next(n for n, (status, _, _) in decisions("sweep").items() if status == "finished")
    cli(
        *json.loads(Path("sweep", name, "launch.json").read_text())["command"],
        "hydra.run.dir=alone",
    )
    assert_same_run(Path("sweep", name), "alone")


def test_side_by_side_and_killed_it_decides_alike(cli):
    grid = [*GRID, "sweep.halving=3", hook("Signal", step=5, name="SIGKILL")]
    cli("-m", *grid, "hydra.sweep.dir=straight")
    Path("armed").touch()
    finish(spawn("-m", *grid, "hydra/launcher=joblib", "hydra.sweep.dir=sweep"))
    assert decisions("sweep") == decisions("straight")
    assert_same_survivors("sweep", "straight")


def test_lengths_do_not_compete_and_a_diverged_seed_drops_its_setting(cli):
    base = [o for o in BASE if "duration" not in o]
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
    assert sorted(row["trainer.duration"] for row in rows if row["status"] == "finished") == [
        "24",
        "24",
        "9",
        "9",
    ]
    assert sum("its first seed diverged" in row["pruned"] for row in rows) == 2


def test_moved_data_redoes_nothing_and_other_data_is_other_jobs(cli):
    x = np.random.default_rng(0).normal(size=(12, 3))
    np.savez("a.npz", x_train=x, y_train=np.arange(12) % 2, x_test=x, y_test=np.arange(12) % 2)
    grid = ["-m", "model=mlp", "data=arrays", "trainer.duration=2", "hydra.sweep.dir=sweep"]
    cli(*grid, "data.path=a.npz", "seed=0,1")
    names = jobs("sweep").keys()
    shutil.move("a.npz", "b.npz")
    assert "3 jobs, 1 of them to run" in cli(*grid, "data.path=b.npz", "seed=0,1,2").out
    assert names < jobs("sweep").keys() and [row["runs"] for row in table("sweep/report.csv")] == [
        "3"
    ]
    np.savez("c.npz", x_train=-x, y_train=np.arange(12) % 2, x_test=x, y_test=np.arange(12) % 2)
    assert "2 jobs, 2 of them to run" in cli(*grid, "data.path=c.npz", "seed=0,1").out


def test_it_judges_by_the_monitored_set_and_other_validation_sets_do_not_compete(cli):
    x, y = np.eye(4, dtype="f")[np.arange(64) % 4], np.arange(64) % 4
    np.savez("a", x_train=x, y_train=y, x_test=x, y_test=y)
    np.savez("contrary", x=x, y=(y + 1) % 4)
    base = [*BASE, "data=arrays", "data.path=a.npz", "sweep.halving=3"]
    watched = ["+data.extra_val.e=contrary.npz", "trainer.monitor=val_e_loss"]
    cli("-m", *base, *watched, "optimizer.lr=1e-5,1e-4,0.01,0.02", "hydra.sweep.dir=extra")
    kept = [name for name, (status, *_) in decisions("extra").items() if status == "finished"]
    assert [name.rsplit("-", 1)[0] for name in kept] == ["lr-0.0001", "lr-1e-05"]
    said = cli("-m", *base, "data.val_fraction=0.1,0.2,0.3,0.6", "hydra.sweep.dir=held")
    assert "sweep.halving: nothing will be dropped" in said.err
    assert [status for status, *_ in decisions("held").values()] == ["finished"] * 4
