"""The tutorial's commands and code are taken from its page, and do what the page says."""

import re
import shlex
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.forking import fork
from tests.support import ROOT, assert_same_run, column, finish, result, scalars, wait_for

PAGE = (ROOT / "docs/tutorial.md").read_text()
NUMBER = r"\d[\d,]*(?:\.\d+)?(?:e-\d+)?"
CUT = "..."


class Step(NamedTuple):
    """A command or some Python that the reader types, and the output that the page shows."""

    code: str
    shown: str = ""

    @property
    def arguments(self):
        """The arguments after `python -m harness`."""
        assert self.code.startswith("python -m harness ")
        return shlex.split(self.code)[3:]


def steps_of(number):
    """Return all the steps of a numbered section. A test unpacks them, and so can miss none."""
    section = PAGE.split(f"\n## {number}. ")[1].split("\n## ")[0]
    steps = []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
        if language == "text":
            steps[-1] = steps[-1]._replace(shown=block)
        else:
            steps.append(Step(block))
    return steps


def assert_prints(step, output):
    """Assert that the output has each stretch that the page shows, in order, with any numbers."""
    assert step.shown
    remaining = re.sub(NUMBER, "N", output)
    for stretch in re.sub(NUMBER, "N", step.shown).split(f"{CUT}\n"):
        assert stretch in remaining, output
        remaining = remaining[remaining.index(stretch) + len(stretch) :]


def test_the_tests_below_cover_every_section():
    assert re.findall(r"^## (\d+)\.", PAGE, re.MULTILINE) == ["1", "2", "3", "4", "5"]


@pytest.mark.pictures
def test_noam_with_adamw_learns_the_digits_and_ends_the_same_after_ctrl_c(cli):
    (straight,) = steps_of(1)
    interrupted, resume, compare = steps_of(4)
    run = Path("outputs/noam")

    assert_prints(straight, cli(*straight.arguments).out)
    formula = [64**-0.5 * min(s**-0.5, s * 100**-1.5) for s in range(1, 601)]
    assert column(run, "lr") == pytest.approx(formula, rel=1e-12)
    assert [step for step, _ in scalars(run, "lr")] == list(range(600))
    assert [value for _, value in scalars(run, "lr")] == pytest.approx(formula, rel=1e-6)
    accuracy = result(run)["metrics"]["val_accuracy"]
    assert scalars(run, "val_accuracy")[-1][1] == pytest.approx(accuracy)
    # Noam ends at a high rate, so a CPU that rounds differently moves these by several points.
    assert accuracy > 0.9
    assert result(run)["test"]["test_accuracy"] > 0.9
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")

    process = fork(*interrupted.arguments)
    try:
        wait_for(lambda: any(Path("outputs/interrupted").glob("checkpoints/*.pt")))
    finally:
        process.send_signal(signal.SIGINT)
    assert_prints(interrupted, finish(process, status=130))
    assert 0 < result("outputs/interrupted")["step"] < 600

    assert_prints(resume, cli(*resume.arguments).out)
    assert subprocess.check_output(shlex.split(compare.code)) == b""
    assert_same_run(run, "outputs/interrupted")


def test_the_preview_is_as_drawn_and_a_misspelt_key_is_refused(cli):
    preview, misspelt = steps_of(2)
    assert cli(*preview.arguments).out == preview.shown
    assert cli(*misspelt.arguments, status=2).err == misspelt.shown
    assert not Path("outputs").exists()


def test_tune_finds_a_far_higher_peak_and_its_last_line_repeats_the_run(cli):
    (tune,) = steps_of(3)
    output = cli(*tune.arguments).out
    assert_prints(tune, output)
    final = Path("outputs/tuned/final")
    assert 100 < max(column(final, "lr")) / 0.0001 < 400
    assert result(final)["metrics"]["val_accuracy"] > 0.95
    trials = Path("outputs/tuned").glob("updates-*")
    assert 0 < sum(result(trial)["step"] for trial in trials) <= 600

    repeat = Step(output.splitlines()[-1].removeprefix("  repeat").strip())
    cli(*repeat.arguments, "hydra.run.dir=repeated")
    assert column("repeated", "loss") == column(final, "loss")


def test_a_model_of_your_own_is_checked_tuned_and_loaded(cli, capsys, monkeypatch):
    model, check, tune, load = steps_of(5)
    Path(re.search(r"Save this as `(.*)`", PAGE)[1]).write_text(model.code)
    monkeypatch.syspath_prepend(Path.cwd())  # as `python` does

    assert_prints(check, cli(*check.arguments).out)
    assert_prints(tune, cli(*tune.arguments).out)
    assert result("outputs/convnet/final")["metrics"]["val_accuracy"] > 0.95

    names = {}
    exec(load.code, names)
    assert capsys.readouterr().out == load.shown
    loaded = names["model"]
    assert type(loaded).__module__ == "convnet"
    assert loaded[0].out_channels == 16
    assert not loaded.training
