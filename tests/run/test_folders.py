"""A run folder hides no loss, overwrites nothing of another's, and needs only its checkpoints."""

import resource
import shutil
from pathlib import Path

import pytest

from tests.support import TINY, assert_same_run, column, hook, result, table


@pytest.fixture
def paused(train):
    return train("run", "trainer.stop_at=13")


@pytest.mark.parametrize(
    ("name", "lines_left", "message"),
    [
        ("steps.csv", None, "steps.csv has no rows for steps 0 to 12"),
        ("steps.csv", [0, 1, 2, 3, 4, 5, 6], "steps.csv has no rows for steps 6 to 12"),
        ("steps.csv", [0, 1, 3, *range(6, 14)], "steps.csv has no rows for steps 1, 3 to 4"),
        ("evals.csv", [0], "evals.csv has no rows for steps 10"),
    ],
)
def test_a_hole_in_a_log_is_named(cli, paused, name, lines_left, message):
    lines = (paused / name).read_text().splitlines(keepends=True)
    (paused / name).unlink()
    if lines_left:
        (paused / name).write_text("".join(lines[i] for i in lines_left))
    if name == "steps.csv":
        assert message in cli("branch", paused, "hydra.run.dir=child").err
    assert message in cli("resume", paused).err
    assert result(paused)["status"] == "finished"


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n",
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t").rstrip(),
        lambda text: "My run\n\n" + text.replace("step,", "Step,") + ",,,,\n",
    ],
)
def test_logs_saved_from_a_spreadsheet_resume(cli, train, paused, saved):
    for log in (paused / "steps.csv", paused / "evals.csv"):
        log.write_bytes(saved(log.read_text()).encode())
    assert cli("resume", paused).err == ""
    assert_same_run(paused, train("straight"))


@pytest.mark.parametrize(
    "damage", [lambda b: b.replace(b"\n5,", b"\nfive,"), lambda b: b"PK\0" * 99]
)
def test_lines_that_cannot_be_read_are_kept(cli, paused, damage):
    damaged = damage((paused / "steps.csv").read_bytes())
    (paused / "steps.csv").write_bytes(damaged)
    assert "steps.csv has no rows for steps" in cli("resume", paused).err
    assert (paused / "steps.csv.damaged").read_bytes() == damaged


@pytest.mark.parametrize("name", ["result.json", "launch.json", "config.yaml"])
@pytest.mark.parametrize(
    "content", [None, "", '{"format":3}', "[]", '{"format":1,"overrides":1,"step":"x"}']
)
def test_a_side_file_never_blocks_whole_checkpoints(cli, train, paused, name, content):
    if content is None:
        (paused / name).unlink()
    else:
        (paused / name).write_text(content)
    assert "resuming at step 13" in cli("resume", paused).out
    assert_same_run(paused, train("straight"))
    assert "nothing to do" in cli("resume", paused).out and (paused / name).stat().st_size > 20
    if content == "[]":
        assert (paused / f"{name}.damaged").read_text() == content


@pytest.mark.parametrize("name", ["sweep.json", "*/launch.json", "*/result.json", "*/config.yaml"])
def test_nor_does_one_block_a_sweep(cli, name):
    cli("-m", *TINY, "seed=0,1", "trainer.stop_at=13", "hydra.sweep.dir=sweep")
    next(Path("sweep").glob(name)).write_text("")
    assert cli("resume", "sweep").out.count("resuming at step 13") == 2
    assert {row["status"] for row in table("sweep/report.csv")} == {"finished"}


def meddled(train, code, status):
    """Train a run during which `code` is executed, and return its folder."""
    Path("meddle.py").write_text(f"import shutil\n{code}")
    run = train("run", hook("Meddle", step=13, file="meddle.py"), status=status)
    Path("meddle.py").unlink()
    return run


@pytest.mark.parametrize("code", ["shutil.rmtree(folder)", "shutil.rmtree(folder); folder.mkdir()"])
def test_a_folder_removed_during_the_run_is_a_failure(train, code):
    assert not any(meddled(train, code, status=1).glob("*"))
    assert "run was moved or removed during the run" in train.said.err


def test_a_folder_renamed_during_the_run_resumes_where_it_is(cli, train):
    assert not meddled(train, "folder.rename('moved')", status=1).exists()
    assert "was moved or removed" in train.said.err
    cli("resume", "moved")
    assert_same_run("moved", train("straight"))


@pytest.mark.parametrize("code", ["unlink()", "rename('elsewhere.csv')"])
def test_a_log_removed_during_the_run_is_written_anew(train, code):
    run = meddled(train, f"(folder / 'steps.csv').{code}", status=0)
    assert "steps.csv was removed or replaced" in train.said.err
    assert_same_run(run, train("straight"))


@pytest.mark.parametrize(
    "name", ["result.json", "launch.json", "config.yaml", "steps.csv", "curves.png"]
)
def test_a_file_of_the_users_is_not_overwritten(train, name):
    Path("run").mkdir()
    Path("run", name).write_text('{"mine": 1}')
    train("run", status=2)
    assert name in train.said.err
    assert {p.name: p.read_text() for p in Path("run").iterdir()} == {name: '{"mine": 1}'}


def test_nor_is_one_in_a_sweeps_folder(cli):
    Path("sweep").mkdir()
    Path("sweep/report.csv").write_text("mine")
    assert "report.csv" in cli("-m", *TINY, "seed=0,1", "hydra.sweep.dir=sweep", status=2).err


def test_an_output_never_replaces_an_input_or_a_runs_file(cli, paused):
    Path("rates.csv").write_text("lr\n0.01\n")
    Path("link.csv").symlink_to("rates.csv")
    explicit = ["preview", "scheduler=explicit", "scheduler.file=link.csv"]
    assert "is read as scheduler.file" in cli(*explicit, "--csv=rates.csv", status=2).err
    assert "a run's own" in cli("preview", "--csv=run/steps.csv", status=2).err
    assert "a run's own" in cli("refine", "run", "--out=run/config.yaml", status=2).err
    assert Path("rates.csv").read_text() == "lr\n0.01\n"


def test_a_picture_that_fails_costs_only_itself(train, monkeypatch):
    monkeypatch.setattr("harness.run.lifecycle.draw_curves", lambda *_: 1 / 0)
    assert (result(train("run"))["status"], result("run")["step"]) == ("finished", 20)
    assert "warning: " in train.said.err and "curves.png was not drawn" in train.said.err


@pytest.mark.parametrize(
    ("limit", "extra", "name"),
    [
        (500, [], ".hydra/config.yaml"),
        (9000, ["hooks.tensorboard=null"], "steps.csv"),
        (9000, [], "step-00000020.pt"),
    ],
)
def test_a_write_that_fails_names_its_file(train, limit, extra, name):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    longer = ["trainer.duration=400"] if name == "steps.csv" else []
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        train("run", "trainer.eval_every=null", *longer, *extra, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert name in train.said.err and "File too large" in train.said.err


@pytest.mark.parametrize("lost", ["steps.csv", "evals.csv", "state.pt", "step-*.pt"])
def test_a_fork_that_is_not_whole_is_computed_again(cli, train, lost):
    grid = ["scheduler=multistep", "trainer.eval_every=4"]
    swept = ["-m", *TINY, *grid, "scheduler.milestones=[10],[15]", "hydra.sweep.dir=sweep"]
    cli(*swept, "trainer.stop_at=18")
    (second,) = Path("sweep").glob("milestones-15-*")
    shutil.rmtree(second)
    for path in Path("sweep/.shared").glob(f"fork-*/{lost}"):
        path.unlink()
    cli(*swept)
    assert result(second)["computed_steps"] == 20 and column(second, "step") == [*range(20)]
    assert_same_run(second, train("alone", *grid, "scheduler.milestones=[15]"))


def test_a_sweep_key_on_a_single_run_is_named(cli, train):
    run = train("run", "sweep.rank_by=best", "trainer.stop_at=3")
    assert "warning: sweep.rank_by: has no effect" in train.said.err
    assert "sweep.tune: has no effect" in cli("resume", run, "sweep.tune=seed").err
