"""Logging to MLflow and W&B, both to local files, and hooks that only report."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from harness.hooks import MLflow
from tests.support import TINY, assert_same_run, column, hook, result

SWEEP = ["-m", *TINY, "scheduler=multistep", "scheduler.milestones=[12],[15]"]

# W&B's offline log is in blocks. A record is in one or more chunks, each with a header.
WANDB_FILE_HEADER_BYTES = 7
WANDB_BLOCK_BYTES = 2**15
WANDB_CHUNK_HEADER_BYTES = 7  # a checksum of 4, a length of 2 and a type of 1
WANDB_RECORD_ENDING_TYPES = (1, 4)  # a full record, and the last chunk of a longer one


@pytest.fixture(autouse=True)
def _keep_trackers_local(monkeypatch, tmp_path):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))


class MlflowRun(NamedTuple):
    info: Any
    data: Any
    curves: dict[str, list[tuple[int, float]]]


def mlflow_runs():
    """Return the runs in ./mlruns by name, each with the (step, value) pairs of its metrics."""
    from mlflow import MlflowClient

    client = MlflowClient(Path("mlruns").absolute().as_uri())
    experiment = client.get_experiment_by_name("lr-harness")
    runs = {}
    for run in client.search_runs([experiment.experiment_id]):
        curves = {}
        for key in run.data.metrics:
            history = client.get_metric_history(run.info.run_id, key)
            curves[key] = [(metric.step, metric.value) for metric in history]
        runs[run.info.run_name] = MlflowRun(run.info, run.data, curves)
    return runs


def split_wandb_log(content):
    """Yield the bytes of each record in one of W&B's offline logs."""
    position = WANDB_FILE_HEADER_BYTES
    record = b""
    while True:
        left_in_block = -position % WANDB_BLOCK_BYTES
        if left_in_block < WANDB_CHUNK_HEADER_BYTES:  # it is padding
            position += left_in_block
        start = position + WANDB_CHUNK_HEADER_BYTES
        if start > len(content):
            return
        header = content[position:start]
        position = start + int.from_bytes(header[4:6], "little")
        record += content[start:position]
        if header[6] in WANDB_RECORD_ENDING_TYPES:
            yield record
            record = b""


def wandb_records(folder, kind):
    """Return the records of one kind, such as `history`, in a run folder's offline logs."""
    from wandb.proto.wandb_internal_pb2 import Record

    records = []
    for file in sorted(Path(folder).glob("wandb/offline-*/*.wandb")):
        for serialized in split_wandb_log(file.read_bytes()):
            record = Record.FromString(serialized)
            if record.HasField(kind):
                records.append(getattr(record, kind))
    return records


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def wandb_values(folder, kind):
    """Return the run's `config` or `summary`, after all the updates to it."""
    values = {}
    for record in wandb_records(folder, kind):
        values.update(as_dict(record.update))
    return values


def loss_curve(folder):
    return list(enumerate(column(folder, "loss")))


def test_mlflow_has_one_run_with_each_row_once(cli, train):
    train("run", "hooks=mlflow", "trainer.stop_at=13", "trainer.checkpoint_every=4")
    assert mlflow_runs()["run"].info.status == "KILLED"

    Path("run/checkpoints/step-00000013.pt").unlink()  # as after a kill
    cli("resume", "run")
    (run,) = mlflow_runs().values()
    val_losses = column("run", "val_loss", "evals.csv")
    assert run.curves["loss"] == loss_curve("run")
    assert run.curves["val_loss"] == list(zip((10, 20), val_losses, strict=True))
    assert run.info.status == "FINISHED"
    assert run.data.params["model.width"] == "8"
    assert run.data.metrics["best_val_accuracy"] == result("run")["best"]["value"]


def test_trackers_change_no_name_and_no_sharing_and_group_the_jobs(cli):
    cli(*SWEEP, "hydra.sweep.dir=plain")
    output = cli(*SWEEP, "hooks=[mlflow,wandb]", hook("Reporter"), "hydra.sweep.dir=tracked")
    assert not output.err

    runs = mlflow_runs()
    assert len(runs) == 3  # the two jobs and their parent
    for untracked in Path("plain").glob("milestones*"):
        job = Path("tracked", untracked.name)
        assert_same_run(job, untracked)
        assert result(job)["computed_steps"] == result(untracked)["computed_steps"]
        assert runs[job.name].data.tags["mlflow.parentRunId"] == runs["tracked"].info.run_id
        assert runs[job.name].curves["loss"] == loss_curve(job)
        assert {run.run_group for run in wandb_records(job, "run")} == {"tracked"}


def test_wandb_goes_on_under_one_id_and_may_be_added_on_resume(cli, train):
    train("run", "trainer.stop_at=5")
    cli("resume", "run", "hooks=wandb", "trainer.stop_at=13")
    cli("resume", "run", "hooks=wandb")

    assert len({run.run_id for run in wandb_records("run", "run")}) == 1
    rows = [as_dict(history.item) for history in wandb_records("run", "history")]
    assert [(row["update"], row["loss"]) for row in rows if "loss" in row] == loss_curve("run")
    assert [row["update"] for row in rows if "val_loss" in row] == [10, 20]
    assert wandb_values("run", "config")["model.width"] == 8
    assert wandb_values("run", "summary")["status"] == "finished"


def test_a_tracker_that_fails_catches_up_and_never_ends_the_run(train, monkeypatch):
    real_send = MLflow.send
    batches = []

    def fail_on_second_call(self, rows):
        batches.append(rows)
        if len(batches) == 2:
            raise ConnectionError("the server is down")
        real_send(self, rows)

    monkeypatch.setattr(MLflow, "send", fail_on_second_call)
    monkeypatch.setattr("harness.hooks.tracker._SEND_SECONDS", 0)
    train("run", "hooks=mlflow")
    assert train.said.err.count("mlflow failed") == 1
    assert mlflow_runs()["run"].curves["loss"] == loss_curve("run")

    Path("file").touch()  # MLflow can't make its store there
    assert_same_run(train("broken", "hooks=mlflow", "hooks.mlflow.uri=file"), "run")
    assert "mlflow failed" in train.said.err


def test_a_hook_that_reports_hears_of_the_config_saves_and_result_and_may_fail(cli, train):
    train("run", hook("Reporter"), "trainer.stop_at=5")
    cli("resume", "run", "hooks.reporter=null", "trainer.stop_at=10")
    output = cli("resume", "run", "+hooks.reporter.fails=true")
    assert Path("run/heard").read_text().split() == ["8", "step-00000005.pt", "stopped", "8"]
    assert output.err.count("hooks.reporter failed") == 1
    assert_same_run("run", train("straight"))


def test_samples_reach_both_trackers_once(train, cli):
    sampler = "+hooks.sampler._target_=tests.hooks.test_samples.Sampler"
    run = train("run", "hooks=[mlflow,wandb]", sampler, "trainer.stop_at=12")
    cli("resume", run)
    artifacts = sorted(file.name for file in Path("mlruns").glob("*/*/artifacts/samples/*"))
    assert artifacts == sorted(file.name for file in run.glob("samples/*")) and len(artifacts) == 8
    assert len(list(run.glob("wandb/offline-*/files/media/images/**/*.png"))) == 4
    pages = list(run.glob("wandb/offline-*/files/media/html/*.html"))
    assert len(pages) == 4 and "&lt;b&gt;*not* markup" in pages[0].read_text()
