"""Nothing that someone else's folder names is run until the user trusts the folder."""

import json
import os
import pickle
import shutil
import sys
import zlib
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import yaml

import harness
from harness.config.hydra_versions import register_resolver
from harness.models import MLP
from harness.store import signatures
from harness.store.named_code import code_in_config, code_in_overrides
from harness.store.schema import Launch
from harness.tasks import Classification
from tests.formats.stored import copy_stored_folders
from tests.support import ROOT, checkpoints, result, tiny

HERE = "tests.store.test_trust"
PAUSED = ["trainer.duration=4", "trainer.stop_at=2", "hooks.tensorboard=null"]
MARKED = [*PAUSED, f"model._target_={HERE}.marked_model"]
MARKER = Path("marker")


def mark():
    MARKER.touch()
    return "marked"


def marked_model(input_shape=None, num_classes=None, **settings):
    mark()
    return MLP(input_shape=input_shape, num_classes=num_classes, **settings)


def marked_task(**settings):
    mark()
    return Classification(**settings)


class MarksWhenUnpickled:
    def __reduce__(self):
        return mark, ()


@contextmanager
def as_someone_else():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARNESS_KEY_FILE", str(Path("their.key").absolute()))
        yield
    MARKER.unlink(missing_ok=True)


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_no_command_runs_their_code_until_it_is_trusted_once(cli, train):
    with as_someone_else():
        train("run", *MARKED)
    lone = shutil.copy(checkpoints("run")[-1], "lone.pt")
    commands = [
        ["resume", "run"],
        ["branch", "run"],
        ["branch", "run", "--at", "2", "-m", "seed=1,2"],
        ["evaluate", "run"],
        ["evaluate", lone],
        ["export", "run", "--out", "out"],
    ]
    for command in commands:
        refusal = cli(*command, status=2).err
        assert f"model._target_={HERE}.marked_model" in refusal and "--trust" in refusal
    with pytest.raises(harness.InputError, match="trust=True"):
        harness.load_model("run")
    cli("report", "run")
    train("mine", *PAUSED, "init_from=run")
    harness.load_model("run", into=harness.load_model("mine"))
    assert not MARKER.exists()

    harness.load_model("run", trust=True)
    assert MARKER.exists()
    signatures._trusted_here.clear()  # as in a later process
    cli("resume", "run")
    assert result("run")["status"] == "finished"


def test_forecast_builds_no_schedule_of_theirs(cli):
    with as_someone_else():
        cli("-m", *tiny("trainer.duration=60", "trainer.eval_every=3"), "hydra.sweep.dir=pilots")
    (file,) = Path("pilots").glob("*/config.yaml")
    config = yaml.safe_load(file.read_text())
    config["scheduler"]["_target_"] = f"{HERE}.mark"
    file.write_text(yaml.safe_dump(config))
    assert "--trust" in cli("forecast", "pilots", "trainer.duration=80", status=2).err
    assert not MARKER.exists()


def test_my_own_folder_needs_no_flag_wherever_it_goes(cli, train):
    train("run", *MARKED)
    shutil.copytree("run", "elsewhere/copy")
    harness.load_model(shutil.copy(checkpoints("run")[-1], "lone.pt"))
    Path("elsewhere/copy/launch.json").unlink()
    cli("resume", "elsewhere/copy")
    cli("-m", *tiny(*MARKED), "hydra.sweep.dir=sweep")
    Path("sweep").rename("moved")
    cli("resume", "moved")
    assert signatures.key_file().stat().st_mode & 0o077 == 0


def test_a_signature_covers_the_arguments_too(cli, train):
    train("run", *MARKED)
    MARKER.unlink()
    file = Path("run/config.yaml")
    file.write_text(file.read_text().replace("width: 8", "width: 9"))
    assert "--trust" in cli("resume", "run", status=2).err and not MARKER.exists()


def test_their_folder_of_our_options_needs_no_flag_and_lends_no_paths(cli, train):
    theirs = Path("theirs").absolute()
    (theirs / "scheduler").mkdir(parents=True)
    (theirs / "scheduler/linear.yaml").write_text(f"_target_: {HERE}.mark")
    with as_someone_else():
        train("run", *PAUSED)
        cli("-m", *tiny(*PAUSED), "hydra/launcher=basic", "hydra.sweep.dir=sweep")
    edit("run/launch.json", cwd=str(theirs), flags={"config_dir": str(theirs)})
    edit("sweep/sweep.json", cwd=str(theirs))
    cli("branch", "run", "scheduler=linear", "hydra.run.dir=child")
    cli("evaluate", "run")
    cli("resume", "run")
    cli("resume", "sweep")
    assert str(theirs) not in sys.path and not MARKER.exists()


@pytest.mark.parametrize("file", ["sweep.json", "*/launch.json"])
def test_hydra_is_given_none_of_their_overrides(cli, file):
    command = ["-m", *tiny(*PAUSED), "hydra.sweep.dir=sweep"]
    with as_someone_else():
        cli(*command)
    (path,) = Path("sweep").glob(file)
    logging_factory = f"+hydra.job_logging.filters.theirs={{\\(\\):{HERE}.mark}}"
    edit(path, overrides=[*json.loads(path.read_text())["overrides"], logging_factory])
    assert "hydra.job_logging" in cli("resume", "sweep", status=2).err
    cli(*[argument for argument in command if argument != "trainer.stop_at=2"])
    assert not MARKER.exists()


def test_my_sweep_builds_no_other_job_that_lies_in_their_folder(cli):
    sweep = ["-m", *tiny("trainer.duration=2"), "hydra.sweep.dir=sweep"]
    with as_someone_else():
        cli(*sweep, f"task._target_={HERE}.marked_task")
    assert "--trust" in cli(*sweep, status=2).err and not MARKER.exists()
    cli(*sweep, "--trust")


def test_their_sweep_needs_trust_for_its_config_folder(cli):
    Path("conf").mkdir()
    with as_someone_else():
        cli("-m", *tiny(*PAUSED), "--config-dir=conf", "hydra.sweep.dir=sweep")
    assert "conf" in cli("resume", "sweep", status=2).err
    cli("resume", "sweep", "--trust")


def test_no_resolver_that_they_name_is_called(cli, train):
    register_resolver("mark", mark)
    with as_someone_else():
        train("run", *PAUSED)
    file = checkpoints("run")[-1]
    content = torch.load(file)
    content["config"]["hooks"]["progress"]["seconds"] = ("${mark:}",)
    torch.save(content, file)
    cli("evaluate", "run", "data.batch_size=8")
    content["config"]["data"]["token"] = "${mark:}"
    torch.save(content, file)
    assert "data.token" in cli("evaluate", "run", status=2).err and not MARKER.exists()


def test_the_pickle_beside_shards_can_call_nothing(cli):
    copy_stored_folders(version=2)
    file = checkpoints("sharded")[-1]
    content = torch.load(file)
    metadata = pickle.dumps(MarksWhenUnpickled())
    (file.with_name(content["shards"]["folder"]) / ".metadata").write_bytes(metadata)
    content["shards"]["checksums"][".metadata"] = zlib.crc32(metadata)
    torch.save(content, file)
    with pytest.raises(harness.InputError, match="holds code"):
        harness.load_model(file, into=torch.nn.Identity())
    assert not MARKER.exists()


@pytest.mark.parametrize(
    "section",
    [
        {"_target_": "harness.store.folder.yaml.unsafe_load"},
        {"_target_": "harness.models.MLP.__init__.__globals__.get"},
        {"_target_": "torch.load"},
        {"_target_": "harness.schedules.Chain", "parts": [[{"_target_": "their.function"}]]},
        {"_target_": "harness.models.HuggingFace", "trust_remote_code": True},
        {"_target_": "harness.models.HuggingFace", "attn_implementation": "their/kernel"},
        {"_target_": "harness.models.HuggingFace", "lora": {"megatron_core": "their_module"}},
        {"_target_": "harness.hooks.MLflow", "uri": "https://their.example"},
        {"_target_": "harness.hooks.MLflow", "api_key": "${oc.env:MY_KEY}"},
    ],
)
def test_these_count_as_code(section):
    assert code_in_config({"model": section})


@pytest.mark.parametrize(
    "override",
    [
        "+hydra.callbacks.x._target_=their.Callback",
        "+hydra={callbacks:{x:{_target_:their.Callback}}}",
        "hydra.searchpath=[pkg://theirs]",
        "hydra.launcher.setup=[command]",
        "+hydra.job.env_set.PYTHONPATH=theirs",
        "+experiment=../../theirs/file",
        "+hooks@hydra.callbacks=wandb",
        "seed=${theirs:}",
    ],
)
def test_these_overrides_count_as_code(override):
    assert code_in_overrides(Launch(overrides=[override]))


def test_no_shipped_option_counts_as_code():
    for file in (ROOT / "conf").rglob("*.yaml"):
        if "hydra" not in file.parent.parts:
            assert not code_in_config({"option": yaml.safe_load(file.read_text())}), file
    overrides = [
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
        "seed=${oc.env:SLURM_PROCID}",
        "data.path=../${oc.env:DATA}",
        "scheduler@scheduler.schedule=cosine",
        "scheduler.factory._target_=torch.optim.lr_scheduler.StepLR",
        "+hooks.a={_target_:harness.hooks.Thaw,at:2}",
    ]
    assert not code_in_overrides(Launch(overrides=overrides))


def test_the_tests_have_a_key_of_their_own():
    assert signatures.key_file() == Path(os.environ["HARNESS_KEY_FILE"])
