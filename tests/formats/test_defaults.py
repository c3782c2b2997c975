"""The releases' folders go on with their own defaults, under the commands that began them.

They validated on the test set, where a new run holds out a tenth of the training set.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from harness.store.migrate import CHANGED_DEFAULTS
from tests.formats.stored import copy_stored_folders, old_losses
from tests.support import ROOT, column, result


def command_of(folder, file="launch.json"):
    """Return the overrides that began a stored run or sweep, without its pause."""
    overrides = json.loads(Path(folder, file).read_text())["overrides"]
    return [override for override in overrides if not override.startswith("trainer.stop_at")]


def jobs(sweep):
    return sorted(path.parent.as_posix() for path in Path(sweep).glob("*/config.yaml"))


def test_each_changed_default_names_shipped_options():
    for change in CHANGED_DEFAULTS:
        assert all((ROOT / "conf" / f"{option}.yaml").is_file() for option in change.options)


@pytest.mark.parametrize(("version", "name"), [(1, "averaged"), (2, "run"), (2, "ramp")])
@pytest.mark.parametrize("loses_launch", [False, True])
def test_a_paused_run_finishes_under_the_same_command(cli, version, name, loses_launch):
    copy_stored_folders(version)
    command = [*command_of(name), f"hydra.run.dir={name}"]
    if loses_launch:
        Path(name, "launch.json").unlink()
    assert "resuming at step 6" in cli(*command, "trainer.stop_at=8").out
    assert "resuming at step 8" in cli(*command).out
    assert column(name, "loss") == old_losses(name)
    assert result(name)["validated_on"] == "test"
    assert "nothing to do" in cli(*command).out


def test_the_new_default_is_a_change_if_the_user_asks_for_it(cli):
    copy_stored_folders(2)
    command = [*command_of("run"), "hydra.run.dir=run", "data.val_fraction=null"]
    assert "data.val_fraction: is 0.0 in run, and null now" in cli(*command, status=2).err


@pytest.mark.parametrize(
    ("version", "name", "wider"),
    [
        (1, "forks", "scheduler.milestones=[3],[5],[7]"),
        (2, "sweep", "optimizer.lr=0.001,0.01,0.1,1"),
    ],
)
def test_a_sweep_keeps_its_jobs_names_and_is_widened_on_its_defaults(cli, version, name, wider):
    copy_stored_folders(version)
    stored_jobs = jobs(name)
    command = [each for each in command_of(name, "sweep.json") if "halving" not in each]
    cli("-m", *command)
    assert jobs(name) == stored_jobs
    assert column(stored_jobs[0], "loss") == old_losses(stored_jobs[0])

    swept_key = wider.partition("=")[0]
    cli("-m", *[each for each in command if not each.startswith(swept_key)], wider)
    (new_job,) = set(jobs(name)) - set(stored_jobs)
    assert result(new_job)["validated_on"] == "test"


def test_a_branch_keeps_its_parents_defaults_and_a_new_run_does_not_validate_on_its_rows(cli):
    copy_stored_folders(2)
    same_data = ["data=digits", "data.limit=16", "data.batch_size=4"]
    cli("branch", "run", *same_data, "hydra.run.dir=child")
    assert column("child", "loss") == old_losses("run")
    # The old checkpoint has no record of its rows, so they are worked out from the data.
    refusal = cli("branch", "run", "data.limit=null", "data.val_fraction=0.995", status=2).err
    assert "holds out 1,430 rows, and this data has only 1,421" in refusal
    new_run = ["model=mlp", "model.width=2", "init_from=run", "data.val_fraction=0.995"]
    assert "has only 1,421" in cli(*new_run, status=2).err


def test_a_config_that_left_the_key_to_the_class_gets_the_old_default(cli):
    copy_stored_folders(2)
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    del config["data"]["val_fraction"]
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    shutil.rmtree("run/checkpoints")
    cli("resume", "run")
    assert column("run", "loss") == old_losses("run")


def test_an_old_run_is_not_scored_on_rows_that_its_changed_file_may_have_moved(cli):
    copy_stored_folders(2)
    moved = "data.path=rows.jsonl"
    assert not cli("evaluate", "jsonl", moved).err
    rows = Path("rows.jsonl").read_text()
    Path("rows.jsonl").write_text(rows + rows.splitlines()[0])
    assert "does not say which rows" in cli("evaluate", "jsonl", moved).err
