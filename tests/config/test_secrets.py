"""A secret reaches the code that needs it, and no file, tracker or message."""

import json
import logging
import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml
from hydra.experimental.callback import Callback

import harness
from harness import redaction
from harness.config.app import App
from harness.config.secrets import reveal_secrets
from harness.data import Digits
from harness.models import MLP
from harness.schedules import Cosine
from harness.tasks import Classification
from tests.formats.stored import copy_stored_folders
from tests.support import assert_same_run, result, table, tiny

SECRET = "made-up-4f9c2e71"
OTHER = "made-up-b83d05aa"
HERE = "tests.config.test_secrets"
CLIENT = f"+hooks.mine._target_={HERE}.Client"
SHORT = ["trainer.duration=4", "hooks.tensorboard=null"]


def note(settings):
    """Write down what some code was given, reversed so that the note is no leak."""
    with Path("received.txt").open("a") as file:
        print(json.dumps(settings)[::-1], file=file)


class Notifier(Callback):
    def __init__(self, token):
        note({"token": token})


class Client(harness.Hook):
    def __init__(self, fails=False, **settings):
        self.fails = fails
        self.settings = settings

    def on_fit_start(self, engine):
        note(self.settings)
        logging.getLogger("a_library").warning("connecting with %s", self.settings)
        if self.fails:
            raise ConnectionError(f"{self.settings} was turned down")


class Reporter(Client):
    reports_only = True


class KeyedModel(MLP):
    def __init__(self, api_key, input_shape=(1, 8, 8), num_classes=10):
        super().__init__(input_shape=input_shape, num_classes=num_classes, width=4)
        self.api_key = api_key


@dataclass(frozen=True, kw_only=True)
class KeyedDigits(Digits):
    hf_token: str = ""


@pytest.fixture(autouse=True)
def _no_secret_outlives_its_test():
    yield
    forget_secrets()


def forget_secrets():
    """Leave this process knowing as little as a new one."""
    redaction._known_values.clear()
    redaction._variables.clear()
    for name in list(os.environ):
        if name.startswith("HARNESS_SECRET_"):
            del os.environ[name]


def received():
    return [json.loads(line[::-1]) for line in Path("received.txt").read_text().splitlines()]


def assert_no_leak(*outcomes, but="conf"):
    """Look in what was printed, and in the name and the bytes of every file."""
    for secret in (SECRET, OTHER):
        assert secret not in str(outcomes)
        for path in Path().rglob("*"):
            assert secret not in str(path)
            if path.is_file() and not path.is_relative_to(but):
                assert secret.encode() not in path.read_bytes(), path


@pytest.mark.parametrize(
    "key",
    [
        "token",
        "hf_token",
        "api_key",
        "apiKey",
        "secret",
        "password",
        "client_secret",
        "AWS_SECRET_ACCESS_KEY",
        "slack_token",
        "headers.Authorization",
        "headers.X-Api-Key",
        "secrets.wandb",
        "api_keys.0",
    ],
)
def test_these_keys_hold_secrets(key):
    assert redaction.is_secret(f"hooks.mine.{key}", "text")


@pytest.mark.parametrize(
    "key",
    [
        "pad_token",
        "eos_token",
        "placeholder_token",
        "tokenizer",
        "max_tokens",
        "key",
        "label_key",
        "password_file",
        "token_type",
        "secrets._target_",
    ],
)
def test_these_keys_hold_none(key):
    assert not redaction.is_secret(f"data.{key}", "text")


def test_a_reference_is_stored_unresolved_and_its_value_may_change(cli, train, monkeypatch):
    overrides = [*SHORT, CLIENT, "+hooks.mine.api_key=${oc.env:MY_API_KEY}"]
    monkeypatch.setenv("MY_API_KEY", SECRET)
    train("straight", *overrides)
    train("run", *overrides, "trainer.stop_at=2")
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    assert stored["hooks"]["mine"]["api_key"] == "${oc.env:MY_API_KEY}"

    monkeypatch.delenv("MY_API_KEY")
    assert "MY_API_KEY" in cli("resume", "run", status=2).err
    cli("evaluate", "run")  # no hook is built
    monkeypatch.setenv("MY_API_KEY", OTHER)
    said = cli("resume", "run")
    assert [settings["api_key"] for settings in received()] == [SECRET, SECRET, OTHER]
    assert_same_run("run", "straight")
    assert_no_leak(train.said, said)


@pytest.mark.parametrize("plus", ["", "+"])
def test_a_literal_is_given_again_on_resume(cli, train, plus):
    train("run", *SHORT, CLIENT, f"+hooks.mine.password={SECRET}", "trainer.stop_at=1")
    assert "resume run 'hooks.mine.password=???'" in train.said.out
    forget_secrets()
    refusal = cli("resume", "run", status=2)
    assert "hooks.mine.password: is a secret" in refusal.err and result("run")["step"] == 1
    paused = cli("resume", "run", f"{plus}hooks.mine.password={OTHER}", "trainer.stop_at=2")
    branched = cli("branch", "run", f"{plus}hooks.mine.password={OTHER}", "hydra.run.dir=child")
    assert [settings["password"] for settings in received()] == [SECRET, OTHER, OTHER]
    assert_no_leak(train.said, paused, branched)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([f"+hooks.mine.login={{user:me,token:'{SECRET}'}}"], {"user": "me", "token": SECRET}),
        ([f"+hooks.mine.login=https://me:{SECRET}@host/a"], f"https://me:{SECRET}@host/a"),
        ([f"+hooks.mine.login.token=${{oc.env:UNSET,{SECRET}}}"], {"token": SECRET}),
        ([f"+hub={SECRET}", "+hooks.mine.login.token=${hub}"], {"token": SECRET}),
        ([f"+token={SECRET}", "+hooks.mine.login='Bearer ${token}'"], f"Bearer {SECRET}"),
        ([f"+hooks.mine.login.api_keys=[{SECRET},{OTHER}]"], {"api_keys": [SECRET, OTHER]}),
    ],
    ids=["nested", "in a URL", "a default", "under another name", "copied", "a list"],
)
def test_a_secret_is_found_however_it_is_given(cli, overrides, expected):
    named_by_overrides = "hydra.run.dir=run/${hydra.job.override_dirname}"
    said = cli(*tiny(*SHORT, CLIENT, *overrides), named_by_overrides)
    assert received() == [{"login": expected}]
    assert_no_leak(said)


@pytest.mark.parametrize(
    "overrides",
    [
        [f"+my.token={SECRET}", "+my.first=${my.token}", "+my.second=${my.first}"],
        [f"+my.uri=https://me:{SECRET}@host/a", "+my.copy=${my.uri}"],
        [f"+my.token={SECRET}", "+my.copy=${oc.select:my.token,none}"],
        [f"+my.api_keys=[{SECRET}]", "+my.copy=${my.api_keys[0]}"],
    ],
    ids=["copied twice", "in a URL", "through a resolver", "from a list"],
)
def test_a_folder_is_named_after_the_overrides_that_lead_to_no_secret(overrides):
    composed = App().compose([*overrides, "seed=7", "+my.number=${seed}"])
    assert composed.hydra.job.override_dirname == "+my.number=7,seed=7"


def test_an_error_that_quotes_a_secret_is_redacted(train, monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    train("run", *SHORT, CLIENT, "+hooks.mine.fails=true", f"+hooks.mine.token={SECRET}", status=1)
    assert "{'token': '???'} was turned down" in Path("run/traceback.txt").read_text()
    assert "connecting with" in Path("run/harness.log").read_text()
    assert_no_leak(train.said)


@pytest.mark.parametrize(
    "arguments",
    [
        [f"model.token={SECRET}"],
        [f"+model.token={SECRET}", f"+model.token={OTHER}"],
        [f"+hooks.mine={{api_key:{SECRET}"],
        [f"--token={SECRET}"],
        ["-m", CLIENT, f"+hooks.mine.token={SECRET},{OTHER}"],
    ],
)
def test_a_refusal_quotes_no_secret(cli, arguments):
    assert_no_leak(cli(*arguments, status=2))


@pytest.mark.parametrize("launcher", [[], ["hydra/launcher=submitit_local"]], ids=str)
def test_a_sweep_keeps_secrets_out_of_its_files_and_its_jobs_names(cli, launcher):
    Path("conf/hooks").mkdir(parents=True)
    option = {"mine": {"_target_": f"{HERE}.Client", "password": SECRET}}
    Path("conf/hooks/mine.yaml").write_text(yaml.safe_dump(option))
    sweep = ["-m", "--config-dir=conf", *tiny(*SHORT), "hooks=mine", "hydra.sweep.dir=sweep"]
    first = cli(*sweep, *launcher, f"+hooks.mine.token={OTHER}", "trainer.stop_at=2")
    assert received() == [{"password": SECRET, "token": OTHER}]
    assert_no_leak(first)
    forget_secrets()
    assert "is a secret" in cli("resume", "sweep", status=2).err
    second = cli(*sweep, f"+hooks.mine.token={SECRET}", "seed=0,1")
    assert "resuming at step 2" in second.out and table("sweep/report.csv")[0]["runs"] == "2"
    assert_no_leak(second)


def test_a_callback_of_hydras_is_given_its_secret_again(cli):
    callback = f"+hydra.callbacks.mine={{_target_:{HERE}.Notifier,token:{SECRET}}}"
    first = cli("-m", *tiny(*SHORT), callback, "trainer.stop_at=2", "hydra.sweep.dir=sweep")
    forget_secrets()
    assert "hydra.callbacks.mine.token: is a secret" in cli("resume", "sweep", status=2).err
    second = cli("resume", "sweep", f"hydra.callbacks.mine.token={OTHER}")
    assert received() == [{"token": SECRET}, {"token": OTHER}]
    assert_no_leak(first, second)


def test_a_worker_with_another_environment_is_sent_the_secrets():
    config = {"data": {"token": redaction.hold(SECRET)}}
    sent = pickle.dumps(redaction.SecretCarrier())
    forget_secrets()
    pickle.loads(sent)
    assert reveal_secrets(config, "data") == {"token": SECRET}


def test_a_sweep_of_format_2_finds_the_jobs_whose_names_took_a_secret_in(cli):
    copy_stored_folders(version=2)
    jobs = sorted(Path("sweep").glob("lr-*"))
    for index, job in enumerate(jobs):
        config = yaml.safe_load((job / "config.yaml").read_text())
        config["hooks"]["mine"] = {"_target_": f"{HERE}.Reporter", "_reports_only_": True}
        config["hooks"]["mine"]["token"] = SECRET
        (job / "config.yaml").write_text(yaml.safe_dump(config))
        launch = json.loads((job / "launch.json").read_text())
        for arguments in (launch["overrides"], launch["command"]):
            arguments.append(f"+hooks.mine.token={SECRET}")
        (job / "launch.json").write_text(json.dumps(launch))
        job.rename(job.with_name(f"job-{index:010d}"))  # as under another hash
    command = json.loads(Path("sweep/sweep.json").read_text())["overrides"]
    said = cli("-m", *command, f"+hooks.mine={{_target_:{HERE}.Reporter,token:{OTHER}}}")
    assert len(list(Path("sweep").glob("*/config.yaml"))) == len(jobs)
    forget_secrets()
    reported = cli("report", "sweep")
    assert "+hooks.mine.token=???" in reported.out
    assert SECRET not in f"{said}{reported}" + Path("sweep/report.html").read_text()


def test_trackers_get_no_secret(cli, monkeypatch):
    arguments = [*tiny(*SHORT), "hooks=[wandb,mlflow]", CLIENT, f"+hooks.mine.token={SECRET}"]
    monkeypatch.setattr(sys, "argv", ["harness", *arguments])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "mlruns")
    said = cli(*arguments, "hydra.run.dir=run")
    assert next(Path("mlruns").rglob("hooks.mine.token")).read_text() == "???"
    assert b"hooks.mine.token=???" in next(Path("run/wandb").rglob("*.wandb")).read_bytes()
    assert_no_leak(said)


def test_a_model_that_needs_a_secret_is_given_it_again(cli, train):
    model = ["model=custom", f"model._target_={HERE}.KeyedModel", f"+model.api_key={SECRET}"]
    cli("data.limit=16", *SHORT, *model, "hydra.run.dir=run")
    forget_secrets()
    assert "model.api_key: is a secret" in cli("evaluate", "run", status=2).err
    said = cli("evaluate", "run", f"model.api_key={OTHER}")
    assert harness.load_model("run", secrets={"model.api_key": OTHER}).api_key == OTHER
    assert_no_leak(said, cli("export", "run", "--out", "out"))


def test_fit_stores_no_secret_of_its_objects_and_lets_them_change():
    def fit(secret, stop_at):
        model = KeyedModel(api_key=secret)
        return harness.fit(
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            schedule=Cosine(),
            data=KeyedDigits(limit=16, batch_size=4, hf_token=secret),
            task=Classification(),
            trainer=harness.Trainer(duration=4, stop_at=stop_at, device="cpu"),
            folder="run",
        )

    assert fit(SECRET, stop_at=2).status == "stopped"
    assert fit(OTHER, stop_at=None).status == "finished"
    assert_no_leak()
