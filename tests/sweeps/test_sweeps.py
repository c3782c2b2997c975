"""Sweeps from the command line: shared prefixes, failures, restarts and launchers."""

import shlex
import signal
from concurrent.futures import BrokenExecutor
from itertools import count
from pathlib import Path

import pytest
import torch
import yaml

from harness.config.app import App
from harness.hooks.scheduler import Scheduler
from harness.sweeps.forks import fork_steps
from harness.sweeps.launchers import HydraLauncher
from tests.forking import fork
from tests.support import (
    NOISY,
    TINY,
    assert_same_run,
    checkpoints,
    finish,
    hook,
    plain,
    result,
    scalars,
    spawn,
    table,
    wait_for,
)

BASE = [override for override in TINY if not override.startswith("trainer.duration")]
WSD = [*BASE, *NOISY, "scheduler=wsd", "scheduler.warmup_steps=4"]
JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]


def jobs(folder="sweep"):
    return sorted(path.parent for path in Path(folder).glob("*/config.yaml"))


def computed(folder="sweep"):
    return sum(result(job)["computed_steps"] for job in jobs(folder))


def checkpoint_contents(run):
    """Return each checkpoint of a run, without the count of the updates that it computed itself."""
    return [plain(torch.load(path) | {"cost": 0}) for path in checkpoints(run)]


@pytest.fixture
def sweep(cli):
    """Sweep over some overrides, in the folder `sweep`."""

    def run(*overrides, status=0):
        return cli("-m", *overrides, "hydra.sweep.dir=sweep", status=status)

    return run


@pytest.fixture
def assert_each_as_alone(cli):
    """Train each job of the sweep again as a single run, and check that nothing differs."""

    def check(interrupted=False):
        for job in jobs():
            alone = Path("alone", job.name)
            command = yaml.safe_load((job / "launch.json").read_text())["command"]
            cli(*command, f"hydra.run.dir={alone}")
            assert_same_run(job, alone)
            assert scalars(job, "loss") == scalars(alone, "loss")
            if not interrupted:  # a signal adds a checkpoint
                assert checkpoint_contents(job) == checkpoint_contents(alone)

    return check


def test_cooldowns_share_all_that_comes_before(sweep, assert_each_as_alone):
    output = sweep(
        *WSD,
        "trainer.duration=50",
        "scheduler.shape=linear,cosine,sqrt",
        "scheduler.final_ratio=0,0.1",
    )
    assert computed() == 41 + 6 * 9  # the cooldown's first update is still at the peak
    assert "95 updates were computed for 300" in output.out
    assert not Path("sweep/.shared").exists()
    assert_each_as_alone()


@pytest.mark.parametrize("order", ["20,40,60", "60,40,20", "40,20,60"])
def test_lengths_share_in_any_order(sweep, assert_each_as_alone, order):
    sweep(*WSD, f"trainer.duration={order}", "trainer.checkpoint_every=7")
    assert computed() == 60 + (40 - 33) + (20 - 17)
    assert_each_as_alone()


def test_parallel_jobs_share_too(assert_each_as_alone):
    finish(
        spawn("-m", *WSD, *JOBLIB, "trainer.duration=60,20,40", "seed=0,1", "hydra.sweep.dir=sweep")
    )
    assert computed() == 2 * 70
    assert_each_as_alone()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        # All but the shorter one's last update is shared.
        (["scheduler=constant", "trainer.duration=13,20"], 21),
        (["scheduler=constant", "trainer.duration=20,40", "trainer.eval_every=25%"], 56),
        (
            [
                "scheduler=multistep",
                "trainer.duration=20",
                "scheduler.milestones=[5],[15]",
                "hooks=average",
            ],
            35,
        ),
        (["scheduler=constant", "trainer.duration=13,20", "sweep.share_prefixes=false"], 33),
        (["scheduler=plateau", "trainer.duration=13,20"], 33),
        (["scheduler=constant", "trainer.duration=13,20", hook("Spy")], 33),
        (["trainer.duration=20", "scheduler.warmup_steps=2,4"], 40),
    ],
)
def test_only_what_is_sure_to_be_equal_is_shared(sweep, assert_each_as_alone, overrides, expected):
    sweep(*BASE, *overrides)
    assert computed() == expected
    assert_each_as_alone()


def test_forks_are_where_any_two_jobs_part_and_each_job_is_walked_once(monkeypatch):
    app = App()
    axes = ["scheduler.cooldown_steps=5,9,30", "trainer.duration=40,60"]
    points = app.points(["scheduler=wsd", "scheduler.warmup_steps=3", *axes])
    plans = dict(enumerate(job.plan() for job in app.jobs(app.compose([]), points)))

    def first_difference(a, b):
        curve_a = plans[a].scheduler().curve
        curve_b = plans[b].scheduler().curve
        return next(step for step in count() if curve_a(step) != curve_b(step))

    expected = {}
    for job in plans:
        expected[job] = sorted({first_difference(job, other) for other in plans if other != job})

    lookups = []
    scheduled_values = Scheduler.values

    def counted_values(scheduler, step):
        lookups.append(step)
        return scheduled_values(scheduler, step)

    monkeypatch.setattr(Scheduler, "values", counted_values)
    assert fork_steps(plans) == expected
    assert len(lookups) <= 300


def test_failed_jobs_stop_no_other_and_are_reported(sweep):
    output = sweep(*TINY, "seed=0,1,2,3", hook("Fail", seeds="[0,2]"), status=1)
    assert [result(job)["status"] for job in jobs()] == ["failed", "finished"] * 2
    for text in (output.out, Path("sweep/report.html").read_text()):
        assert "seed 0 is unlucky" in text and "seed 2 is unlucky" in text


def test_a_refused_job_fails_alone_and_a_diverged_one_is_a_result(sweep):
    sweep(*TINY, "optimizer=sgd", "optimizer.lr=0.1,1e30")
    assert [row["status"] for row in table("sweep/report.csv")] == ["finished", "diverged"]
    output = sweep(*TINY, "optimizer=sgd", "optimizer.lr=0.1,-1", status=1)
    assert "optimizer.lr: must be at least 0" in output.out


def test_a_widened_grid_runs_only_its_new_points(sweep):
    sweep(*TINY, "optimizer.lr=0.01,0.1")
    stamps = [(job / "steps.csv").stat().st_mtime_ns for job in jobs()]
    old = jobs()
    assert "6 jobs, 4 of them to run" in sweep(*TINY, "seed=1,0", "optimizer.lr=1e-1,0.03,0.01").out
    assert [(job / "steps.csv").stat().st_mtime_ns for job in old] == stamps
    assert len(jobs()) == 6


def test_an_interrupted_sweep_reports_and_continues(cli, sweep, assert_each_as_alone):
    sweep(*TINY, "seed=0", hook("Signal", step=7, name="SIGTERM"))
    Path("armed").touch()
    output = sweep(*TINY, "seed=0,1,2", hook("Signal", step=7, name="SIGTERM"), status=143)
    assert table("sweep/report.csv")[0]["status"] == "1 finished, 1 stopped, 1 not run"
    suggested_command = shlex.split(output.out.splitlines()[-1])
    again = cli(*suggested_command[3:])  # without `python -m harness`
    assert "3 jobs, 2 of them to run" in again.out
    assert "resuming at step 8" in again.out
    assert computed() == 60
    assert_each_as_alone()


def alive(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().split()[2] != "Z"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_workers_end_with_their_parent_and_the_sweep_resumes(cli, assert_each_as_alone, number):
    Path("hold").touch()
    grid = [
        *WSD,
        "trainer.duration=30,40",
        "seed=0,1",
        hook("Hold", step=27),
        "hydra.sweep.dir=sweep",
    ]
    parent = spawn("-m", *grid, *JOBLIB)
    try:
        wait_for(lambda: len(list(Path().glob("held-*"))) == 2)
    finally:
        parent.send_signal(number)
    finish(parent, -9 if number == signal.SIGKILL else 143)
    wait_for(
        lambda: not any(alive(path.name.removeprefix("held-")) for path in Path().glob("held-*"))
    )
    assert Path("sweep/report.csv").exists() == (number == signal.SIGTERM)
    Path("hold").unlink()
    cli("resume", "sweep", "hydra/launcher=basic")
    assert len(jobs()) == 4
    assert_each_as_alone(interrupted=number == signal.SIGTERM)


def test_a_dead_worker_costs_one_job():
    Path("armed").touch()
    fatal = hook("Signal", step=25, name="SIGKILL", rearm="true")
    finish(
        spawn("-m", *BASE, *JOBLIB, "trainer.duration=30,20,10", fatal, "hydra.sweep.dir=sweep"), 1
    )
    assert [result(job)["status"] for job in jobs()] == ["finished", "finished", "failed"]
    assert "its worker died" in result(jobs()[2])["error"]


def test_a_dead_worker_does_not_cost_failed_jobs_their_retry(sweep):
    grid = [*TINY, "seed=0,1,2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness.run.lifecycle.Run.train", lambda *args: 1 / 0)
        sweep(*grid, status=1)
    launch_batch = HydraLauncher._launch_batch

    def dies_once(*args):
        patch.setattr(HydraLauncher, "_launch_batch", launch_batch)
        raise BrokenExecutor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HydraLauncher, "_launch_batch", dies_once)
        sweep(*grid)
    assert [result(job)["status"] for job in jobs()] == ["finished"] * 3


def test_optuna_searches_in_the_monitors_direction_and_survives_bad_trials(sweep):
    search = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=6",
        "hydra.sweeper.n_jobs=1",
        "hydra.sweeper.sampler.seed=0",
    ]
    sweep(
        *TINY,
        *search,
        "optimizer=sgd",
        "optimizer.lr=choice(1e30,0.05)",
        "optimizer.momentum=interval(0,0.9)",
    )
    rows = table("sweep/report.csv")
    assert len(rows) == 6
    assert {row["status"] for row in rows} == {"finished", "diverged"}
    folders = [path for path in Path("sweep").iterdir() if path.is_dir()]
    assert [path.name for path in folders if not (path / "result.json").exists()] == ["hparams"]
    best = max(result(job)["metrics"].get("val_accuracy", 0) for job in jobs())
    optimum = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert optimum["best_value"] == float(rows[0]["val_accuracy"]) == best


def test_submitits_local_executor_gives_the_same_folders(assert_each_as_alone):
    finish(
        fork(
            "-m",
            *WSD,
            "hydra/launcher=submitit_local",
            "trainer.duration=20,40",
            "hydra.sweep.dir=sweep",
        )
    )
    assert computed() == 43
    assert len(table("sweep/report.csv")) == 2
    assert_each_as_alone()


def test_a_refused_job_stays_refused_on_resume(cli, sweep):
    sweep(*TINY, "scheduler=noam,cosine", "optimizer.lr=0.01", status=1)
    assert "optimizer.lr: has no effect" in cli("resume", "sweep", status=1).out


def test_a_sweep_notices_new_rates_and_a_new_way_to_rank(sweep):
    Path("rates.csv").write_text("lr\n0.01\n")
    grid = [*TINY, "scheduler=explicit", "scheduler.file=rates.csv"]
    sweep(*grid, "seed=0,1")
    assert "best val_accuracy" in sweep(*grid, "seed=0,1", "sweep.rank_by=best").out
    Path("rates.csv").write_text("lr\n0.02\n")
    assert "the content has changed" in sweep(*grid, "seed=0,1,2", status=2).err


def test_a_swept_key_of_ones_own_reaches_others_by_interpolation(sweep):
    sweep(*TINY, "+rate=0.01,0.02", "optimizer.lr=${rate}")
    assert [table(job / "steps.csv")[0]["lr"] for job in jobs()] == ["0.01", "0.02"]
    assert next(iter(table("sweep/report.csv"))).keys() >= {"rate", "val_accuracy"}


def test_ctrl_c_outside_training_still_prints_the_report(sweep, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    sweep(*TINY, "seed=0")
    monkeypatch.setattr(HydraLauncher, "launch", interrupt)
    assert sweep(*TINY, "seed=0,1", status=130).out.count("Report: ") == 1
    monkeypatch.setattr(App, "jobs", interrupt)
    assert sweep(*TINY, "seed=0,1,2", status=130).out.count("Report: ") == 1
