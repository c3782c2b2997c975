"""Logging to MLflow and W&B, to files and to servers that fail, and hooks that only report."""

import json
import os
import signal
import socket
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.hooks import MLflow
from harness.hooks.mlflow_keys import assign_key
from tests.forking import fork
from tests.hooks.wandb_server import wandb_server
from tests.support import TINY, assert_same_run, column, finish, hook, result

SWEEP = ["-m", *TINY, "scheduler=multistep", "scheduler.milestones=[12],[15]"]

# W&B's offline log is in blocks. A record is in one or more chunks, each with a header.
WANDB_FILE_HEADER_BYTES = 7
WANDB_BLOCK_BYTES = 2**15
WANDB_CHUNK_HEADER_BYTES = 7  # a checksum of 4, a length of 2 and a type of 1
WANDB_RECORD_ENDING_TYPES = (1, 4)  # a full record, and the last chunk of a longer one


@pytest.fixture(autouse=True)
def _keep_trackers_local(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "mlruns")  # a database takes seconds to make
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))


class MlflowRun(NamedTuple):
    info: Any
    data: Any
    curves: dict[str, list[tuple[int, float]]]


def mlflow_client():
    """Return a client of the store that MLflow's own commands open here."""
    from mlflow import MlflowClient, get_tracking_uri

    uri = get_tracking_uri()
    return MlflowClient(uri if ":" in uri else Path(uri).absolute().as_uri())


def mlflow_runs(experiment_name="lr-harness"):
    """Return an experiment's runs by name, each with the (step, value) pairs of its metrics."""
    client = mlflow_client()
    experiment = client.get_experiment_by_name(experiment_name)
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


def ours(name, **settings):
    """Return the override that adds a hook of this file."""
    arguments = "".join(f",{key}:{value}" for key, value in settings.items())
    return f"+hooks.ours={{_target_:tests.hooks.test_trackers.{name}{arguments}}}"


class OddMetrics(harness.Hook):
    NAMES = ("acc", "acc/", "acc/top5", "acc@1", "acc#1", "../up", "", "é" * 300)

    def on_eval_end(self, engine, metrics):
        metrics.update({name: number for number, name in enumerate(self.NAMES)})
        metrics.update(flag=True, infinite=float("inf"))


def test_mlflow_logs_by_default_to_the_database_that_its_viewer_opens(train, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    train("run", "hooks=mlflow")
    assert Path("mlflow.db").is_file()
    assert not list(Path().glob("mlruns/*/meta.yaml"))  # `mlflow ui` would take that, and refuse it
    assert mlflow_runs()["run"].curves["loss"] == loss_curve("run")


def test_each_metric_has_a_curve_whatever_its_name(cli, train):
    train("run", "hooks=mlflow", ours("OddMetrics"), "trainer.stop_at=12")
    assert "mlflow" not in train.said.err + cli("resume", "run").err
    curves = mlflow_runs()["run"].curves
    for number in range(len(OddMetrics.NAMES)):
        assert [(10, number), (20, number)] in curves.values()
    assert curves["acc_top5"] == [(10, 2), (20, 2)]
    assert curves["flag"] == [(10, 1), (20, 1)]
    assert curves["infinite"] == [(10, float("inf")), (20, float("inf"))]


@given(st.lists(st.text("a/._@é", max_size=4), unique=True), st.booleans())
def test_any_names_get_distinct_keys_that_mlflow_accepts(names, keys_are_files):
    from mlflow.utils.validation import _validate_metric_name

    keys = {}
    for name in names:
        _validate_metric_name(assign_key(name, keys, keys_are_files))
    assert len(set(keys.values())) == len(names)


class Deleter(harness.Hook):
    """Deletes the MLflow run or its experiment in the middle of training."""

    def __init__(self, what):
        self.what = what

    def on_step_end(self, engine):
        if engine.step != 7:
            return
        client = mlflow_client()
        run = client.get_run(json.loads((engine.folder / "mlflow.json").read_text())["id"]).info
        if self.what == "run":
            client.delete_run(run.run_id)
        else:
            client.delete_experiment(run.experiment_id)


@pytest.mark.parametrize(
    ("what", "seconds", "experiment"),
    [("run", 1000, "lr-harness"), ("experiment", 0, "lr-harness-2")],
)
def test_after_a_deletion_a_new_mlflow_run_gets_every_row(
    train, monkeypatch, what, seconds, experiment
):
    monkeypatch.setattr("harness.hooks.tracker._SEND_SECONDS", seconds)
    train("run", "hooks=mlflow", ours("Deleter", what=what))
    (run,) = mlflow_runs(experiment).values()
    assert run.curves["loss"] == loss_curve("run")
    assert (run.info.status, run.data.params["model.width"]) == ("FINISHED", "8")
    assert "no longer has this run" in train.said.err and "failed" not in train.said.err


def test_a_server_that_hangs_holds_no_run_up_and_resume_sends_the_rows(cli, train, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as never_answers:
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", "http://me:hunter2@{}:{}".format(*never_answers.getsockname())
        )
        train("run", "hooks=mlflow")
    assert result("run")["status"] == "finished" and "resume run" in train.said.err
    assert "http://me:???@" in train.said.err and "hunter2" not in train.said.err

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "mlruns")
    cli("resume", "run")
    cli("resume", "run")  # it has nothing more to send
    (run,) = mlflow_runs().values()
    assert run.curves["loss"] == loss_curve("run")
    assert (run.info.status, len(run.curves["best_step"])) == ("FINISHED", 1)


@pytest.mark.parametrize(
    "first", [[], ["hooks=wandb"], ["hooks=wandb", "hooks.wandb.mode=disabled"]]
)
def test_a_run_that_finished_without_a_tracker_can_be_sent_to_it(cli, train, first):
    train("run", "trainer.stop_at=5")
    cli("resume", "run", *first, "trainer.stop_at=8")
    cli("resume", "run")
    cli("resume", "run", "hooks=wandb")
    rows = [as_dict(history.item) for history in wandb_records("run", "history")]
    assert wandb_curve(rows, "loss") == loss_curve("run")


class Killer(harness.Hook):
    reports_only = True

    def on_save(self, engine, path):
        os.kill(os.getpid(), signal.SIGKILL)


def wandb_curve(rows, name):
    return [(row["update"], row[name]) for row in rows if name in row]


def test_wandb_offline_has_each_row_once_after_a_kill(cli, train):
    train("run", "trainer.stop_at=5")
    killed = fork("resume", "run", "hooks=wandb", ours("Killer"), env={"WANDB_SERVICE": ""})
    finish(killed, status=-signal.SIGKILL)
    cli("resume", "run", "hooks=wandb")
    rows = [as_dict(history.item) for history in wandb_records("run", "history")]
    assert wandb_curve(rows, "loss") == loss_curve("run")
    assert [step for step, _ in wandb_curve(rows, "val_loss")] == [10, 20]


@pytest.fixture
def server(monkeypatch):
    """A W&B server. W&B reads its environment once, so it is made to start afresh."""
    import wandb

    wandb.teardown()
    with wandb_server() as server:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield server
        wandb.teardown()


def test_wandb_is_later_sent_just_the_rows_that_its_server_lacks(cli, train, server, monkeypatch):
    train("run", "hooks=wandb", "trainer.stop_at=12")
    # The file is as after a kill: it does not know of the rows that reached the server.
    Path("run/wandb.json").write_text(json.dumps({"id": server.run_id, "ended_as": None}))

    server.is_down_for_rows = True
    with monkeypatch.context() as outage:
        outage.setenv("WANDB_FINISH_TIMEOUT", "0.3")
        assert "Timed out" in cli("resume", "run").err
    assert result("run")["status"] == "finished"
    assert len(wandb_curve(server.rows, "loss")) == 12

    server.is_down = True
    with monkeypatch.context() as outage:
        outage.setenv("WANDB_INIT_TIMEOUT", "0.3")
        assert "wandb failed" in cli("resume", "run").err

    server.is_down = False
    server.is_down_for_rows = False
    assert "failed" not in cli("resume", "run").err
    assert wandb_curve(server.rows, "loss") == loss_curve("run")
    assert [step for step, _ in wandb_curve(server.rows, "val_loss")] == [10, 20]
