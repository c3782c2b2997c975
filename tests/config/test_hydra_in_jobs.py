"""In a sweep's job, `${hydra:...}` gives what it does under plain Hydra, or is refused."""

from pathlib import Path

import pytest
import yaml

from harness.config.app import App
from harness.errors import InputError


def notes(note, *overrides, defaults_format=None):
    """Return what `note`, in an experiment's file, becomes in each job of a grid."""
    Path("conf/experiment").mkdir(parents=True, exist_ok=True)
    content = yaml.safe_dump({"model": {"note": note}})
    Path("conf/experiment/x.yaml").write_text(f"# @package _global_\n{content}")
    app = App({"config_dir": "conf"})
    app.defaults_format = defaults_format or app.defaults_format
    composed = app.compose(["experiment=x", *overrides])
    return [job.config["model"]["note"] for job in app.jobs(composed, app.grid(composed))]


def test_a_job_sees_hydras_overrides_and_its_own():
    note = "${hydra:job.name} ${hydra:job.override_dirname}"
    overrides = ["seed=0,1", "hydra.job.name=mine${seed}", "model=mlp", "+model.token=hunter2000"]
    assert notes(note, *overrides) == [
        "mine0 experiment=x,model=mlp,seed=0",
        "mine1 experiment=x,model=mlp,seed=1",
    ]


def test_a_job_is_the_same_without_its_pause_and_its_halving():
    overrides = ["seed=3", "trainer.stop_at=5", "sweep.halving=3"]
    assert notes("${hydra:job.override_dirname}", *overrides) == ["experiment=x,seed=3"]


def test_an_override_that_would_contain_itself_is_refused_until_it_is_excluded():
    override = "model.note='${hydra:job.override_dirname}'"
    with pytest.raises(InputError, match="List that key in"):
        notes(None, override)
    exclusion = "hydra.job.config.override_dirname.exclude_keys=[model.note]"
    assert notes(None, override, exclusion) == ["experiment=x"]


def test_which_overrides_may_show_a_secret_does_not_depend_on_the_job_before():
    overrides = [
        "seed=0,1",
        "+hydra.job.env_set.MY_TOKEN=hunter2000",
        "+model.copy='${hydra:job.env_set.MY_TOKEN}'",
        "+model.label='${hydra:job.name}'",
    ]
    assert notes("${hydra:job.override_dirname}", *overrides) == [
        "+model.label='harness',experiment=x,seed=0",
        "+model.label='harness',experiment=x,seed=1",
    ]


@pytest.mark.parametrize("key", ["job.num", "job.id", "runtime.output_dir", "sweep.subdir"])
def test_what_a_job_is_only_given_after_it_is_named_is_refused(key):
    with pytest.raises(InputError, match=f"hydra.{key}: has no value in a sweep"):
        notes(f"a/${{hydra:{key}}}", "seed=0,1")


def test_an_older_sweep_keeps_the_configs_that_name_its_jobs():
    note = "${hydra:job.name} ${hydra:job.override_dirname} ${hydra:job.num}"
    overrides = ["seed=0,1", "hydra.job.name=mine"]
    assert notes(note, *overrides, defaults_format=2) == ["harness experiment=x None"] * 2


def test_a_job_sees_the_sweeps_folder_and_hydras_copy_agrees(cli):
    overrides = ["hooks.progress=null", "+hooks.mine._target_=tests.user_code.Fail"]
    overrides += ["+hooks.mine.seeds=['${hydra:sweep.dir}']", "model=mlp", "trainer.duration=1"]
    cli("-m", *overrides, "hydra.sweep.dir=sweep")
    (job,) = Path("sweep").glob("job-*")
    config = yaml.safe_load((job / "config.yaml").read_text())
    assert config["hooks"]["mine"]["seeds"] == [str(Path("sweep").absolute())]
    hydra = yaml.safe_load((job / ".hydra/hydra.yaml").read_text())["hydra"]
    assert hydra["job"]["override_dirname"] == ",".join(sorted(overrides))


@pytest.mark.parametrize("command", ["resume", "branch"])
def test_a_stored_run_is_told_to_give_the_value_itself(cli, train, command):
    train("run", "trainer.stop_at=1")
    refusal = cli(command, "run", "+hooks.progress.note=${hydra:runtime.cwd}", status=2).err
    assert "hooks.progress.note: can't read ${hydra:...}" in refusal
