import json
from pathlib import Path

import pytest

from tests.support import TINY, assert_same_run, column, hook, result

SWEEP = ["-m", *TINY, "scheduler=multistep", "scheduler.milestones=[12],[15]"]


@pytest.fixture(autouse=True)
def _local(monkeypatch, tmp_path):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))


def mlflow_runs():
    """By name: each run, and the (step, value) pairs of its metrics."""
    from mlflow import MlflowClient

    client = MlflowClient(Path("mlruns").absolute().as_uri())
    runs = client.search_runs([client.get_experiment_by_name("lr-harness").experiment_id])
    return {
        run.info.run_name: (
            run,
            {
                key: [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, key)]
                for key in run.data.metrics
            },
        )
        for run in runs
    }


def wandb_records(folder):
    """Of W&B's offline logs: blocks of 32 KiB, of pieces that each have 7 bytes of header."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(Path(folder).glob("wandb/offline-*/*.wandb")):
        content, at, pieces = file.read_bytes(), 7, b""
        while (at := at + (-at % 2**15 if -at % 2**15 < 7 else 0)) + 7 <= len(content):
            end = at + 7 + int.from_bytes(content[at + 4 : at + 6], "little")
            pieces += content[at + 7 : end]
            if content[at + 6] in (1, 4):
                yield Record.FromString(pieces)
                pieces = b""
            at = end


def items(entries):
    return {entry.key or entry.nested_key[0]: json.loads(entry.value_json) for entry in entries}


def test_mlflow_has_one_run_with_each_row_once(cli, train):
    train("run", "hooks=mlflow", "trainer.stop_at=13", "trainer.checkpoint_every=4")
    assert mlflow_runs()["run"][0].info.status == "KILLED"
    Path("run/checkpoints/step-00000013.pt").unlink()  # as after a kill
    cli("resume", "run")
    ((run, curves),) = mlflow_runs().values()
    assert curves["loss"] == list(enumerate(column("run", "loss")))
    assert curves["val_loss"] == list(
        zip((10, 20), column("run", "val_loss", "evals.csv"), strict=True)
    )
    assert (run.info.status, run.data.params["model.width"]) == ("FINISHED", "8")
    assert run.data.metrics["best_val_accuracy"] == result("run")["best"]["value"]


def test_trackers_change_no_name_and_no_sharing_and_group_the_jobs(cli):
    cli(*SWEEP, "hydra.sweep.dir=plain")
    assert not cli(*SWEEP, "hooks=[mlflow,wandb]", hook("Reporter"), "hydra.sweep.dir=tracked").err
    runs = mlflow_runs()
    for plain in Path("plain").glob("milestones*"):
        job, (run, curves) = Path("tracked", plain.name), runs[plain.name]
        assert_same_run(job, plain)
        assert result(job)["computed_steps"] == result(plain)["computed_steps"]
        assert run.data.tags["mlflow.parentRunId"] == runs["tracked"][0].info.run_id
        assert curves["loss"] == list(enumerate(column(job, "loss")))
        assert {r.run.run_group for r in wandb_records(job) if r.HasField("run")} == {"tracked"}
    assert len(runs) == 3


def test_wandb_goes_on_under_one_id_and_may_be_added_on_resume(cli, train):
    train("run", "trainer.stop_at=5")
    cli("resume", "run", "hooks=wandb", "trainer.stop_at=13")
    cli("resume", "run", "hooks=wandb")
    records = list(wandb_records("run"))
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    rows = [items(record.history.item) for record in records if record.HasField("history")]
    assert [(r["update"], r["loss"]) for r in rows if "loss" in r] == list(
        enumerate(column("run", "loss"))
    )
    assert [row["update"] for row in rows if "val_loss" in row] == [10, 20]
    assert items(e for record in records for e in record.config.update)["model.width"] == 8
    assert items(e for record in records for e in record.summary.update)["status"] == "finished"


def test_a_tracker_that_fails_catches_up_and_never_ends_the_run(train, monkeypatch):
    from harness.hooks import MLflow

    send, calls = MLflow.send, []

    def flaky(self, rows):
        calls.append(rows)
        return send(self, rows) if len(calls) != 2 else 1 / 0

    monkeypatch.setattr(MLflow, "send", flaky)
    monkeypatch.setattr("harness.hooks.tracker._SEND_SECONDS", 0)
    train("run", "hooks=mlflow")
    assert train.said.err.count("mlflow failed") == 1
    assert mlflow_runs()["run"][1]["loss"] == list(enumerate(column("run", "loss")))
    Path("file").touch()
    assert_same_run(train("broken", "hooks=mlflow", "hooks.mlflow.uri=file"), "run")
    assert "mlflow failed" in train.said.err


def test_a_hook_that_reports_hears_of_the_config_saves_and_result_and_may_fail(cli, train):
    train("run", hook("Reporter"), "trainer.stop_at=5")
    cli("resume", "run", "hooks.reporter=null", "trainer.stop_at=10")
    said = cli("resume", "run", "+hooks.reporter.fails=true")
    assert Path("run/heard").read_text().split() == ["8", "step-00000005.pt", "stopped", "8"]
    assert said.err.count("hooks.reporter failed") == 1
    assert_same_run("run", train("straight"))
