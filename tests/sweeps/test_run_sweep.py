"""`run_sweep` trains ready jobs from Python, with no Hydra application and no printing."""

import signal
from pathlib import Path

import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig

from harness.config.app import App, Job
from harness.errors import InputError
from harness.store.schema import Launch
from harness.sweeps.sweep import SweepContext, run_sweep
from tests.support import assert_same_run, hook, table

BASE = ["model=mlp", "model.width=8", "data.limit=38", "data.batch_size=4", "trainer.device=cpu"]


def ready_jobs(*overrides):
    """Compose a grid's jobs, and then take away all that Hydra keeps in the process."""
    app = App()
    composed = app.compose([*BASE, *overrides])
    jobs = list(app.jobs(composed, app.grid(composed)))
    GlobalHydra.instance().clear()
    HydraConfig.instance().cfg = None
    return jobs


def statuses(sweep):
    return [result.status for result in sweep.results.values()]


def test_it_shares_prefixes_and_reports_as_the_command_line_does_but_silently(cli, capsys):
    grid = ["scheduler=constant", "trainer.duration=13,20", "hooks.progress=null"]
    sweep = run_sweep(ready_jobs(*grid), "api")
    assert tuple(capsys.readouterr()) == ("", "")
    assert sweep.folder == Path("api").absolute()
    assert statuses(sweep) == ["finished", "finished"]
    assert [result.computed_steps for result in sweep.results.values()] == [13, 20 - 12]
    assert len(sweep.ranking.rows) == 2
    assert not HydraConfig.initialized()

    cli("-m", *BASE, *grid, "hydra.sweep.dir=cli")
    assert table("api/report.csv") == table("cli/report.csv")
    for name in sweep.results:
        assert_same_run(Path("api", name), Path("cli", name))


def test_it_prunes_by_halving():
    jobs = ready_jobs("trainer.duration=60", "optimizer.lr=1e-6,0.01,0.02", "sweep.halving=3")
    assert statuses(run_sweep(jobs, "sweep")) == ["pruned", "finished", "finished"]


def test_a_tracker_that_is_added_later_is_sent_the_finished_and_the_pruned_jobs(cli, monkeypatch):
    sent = []

    def note(tracker, run, result):
        sent.append((result.status, run.step))

    monkeypatch.setattr("harness.hooks.MLflow.send_the_rest", note)
    grid = ["trainer.duration=12", "optimizer.lr=1e-6,0.01,0.02", "sweep.halving=3"]
    sweep = run_sweep(ready_jobs(*grid), "sweep")
    (pruned,) = (result for result in sweep.results.values() if result.status == "pruned")
    cli("resume", "sweep", "hooks=mlflow")
    assert sorted(sent) == [("finished", 12), ("finished", 12), ("stopped", pruned.step)]


def test_a_signal_stops_it_and_a_second_call_goes_on():
    jobs = ready_jobs("trainer.duration=10", "seed=0,1", hook("Signal", step=3, name="SIGTERM"))
    Path("armed").touch()
    stopped = run_sweep(jobs, "sweep")
    assert stopped.signal == signal.SIGTERM
    assert [result.step for result in stopped.results.values()] == [4, 0]

    resumed = run_sweep(jobs, "sweep")
    assert resumed.signal == 0
    assert statuses(resumed) == ["finished", "finished"]
    assert [result.computed_steps for result in resumed.results.values()] == [10, 10]


def test_a_launcher_is_given_the_jobs_and_the_command_line_resumes_what_it_left(cli):
    class FirstJobOnly:
        is_local = True

        def launch(self, jobs, grid, names):
            jobs.run(names[0])

    jobs = [Job(job.config, Launch()) for job in ready_jobs("trainer.duration=2", "seed=0,1")]
    sweep = run_sweep(jobs, "sweep", SweepContext(launcher=FirstJobOnly()))
    assert statuses(sweep) == ["finished", "stopped"]
    assert "2 jobs, 1 of them to run" in cli("resume", "sweep").out
    assert table("sweep/report.csv")[0]["status"] == "finished"


def test_a_bad_job_fails_alone():
    sweep = run_sweep(ready_jobs("trainer.duration=2", "optimizer.lr=-1,0.01"), "sweep")
    assert statuses(sweep) == ["failed", "finished"]


def test_it_refuses_when_no_job_can_run_or_the_folder_is_taken():
    with pytest.raises(InputError, match="at least one"):
        run_sweep([], "sweep")
    with pytest.raises(InputError, match="must be at least 0"):
        run_sweep(ready_jobs("optimizer.lr=-1,-2"), "sweep")
    assert not Path("sweep").exists()

    Path("report.csv").write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        run_sweep(ready_jobs("seed=0,1"), ".")
