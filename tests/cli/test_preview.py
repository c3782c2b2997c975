"""`preview`, `--help` and what else the command line shows."""

import os
import pty
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import TINY, finish, spawn, table


def test_landmarks_are_listed_under_a_chart(cli):
    output = cli("preview", "experiment=cifar10_explicit")
    rows = [line.split() for line in output.out.splitlines()]
    for expected in (
        ["0", "0", "0.01", "first"],
        ["39,200", "200", "0.01", "phase", "3"],
        ["78,399", "399", "0.001", "last"],
    ):
        assert expected in rows
    assert any("\u2801" <= character <= "\u28ff" for character in output.out)  # Braille
    assert not output.err


@pytest.mark.parametrize(("final_ratio", "row"), [(1, 0), (0, -1)])
def test_the_chart_draws_a_hold_at_the_peak_and_at_zero(cli, final_ratio, row):
    output = cli("preview", "scheduler.decay_steps=50%", f"scheduler.final_ratio={final_ratio}")
    rows = [line.split(" |") for line in output.out.splitlines() if " |" in line]
    label, dots = rows[row]
    assert float(label) == 0.003 * final_ratio
    assert set(dots[-10:]) == {"⠉" if final_ratio else "⣀"}


@pytest.mark.parametrize(
    ("typed", "warning"),
    [
        ("scheduler.decay_steps=500", "100 of 600 updates at rate zero, from step 500"),
        ("scheduler=diffusers scheduler.warmup_steps=5", "1 of 600 updates at rate zero"),
        ("scheduler.warmup_steps=2400", "reaches 25.0% of the peak"),
        ("scheduler=noam scheduler.warmup_steps=1200", "reaches 50.0% of the peak"),
        ("scheduler=pi0 scheduler.warmup_steps=300", "is never reached"),
        ("scheduler.decay_steps=1200", "cut short"),
        ("scheduler=vqbet", "cut short"),
        ("scheduler=ai_toolkit scheduler.name=constant_with_warmup", "so it is 1000"),
        ("trainer.duration=1e10 scheduler.decay_steps=50%", "about 5,000,000,0"),
    ],
)
def test_probable_mistakes_are_pointed_out(cli, typed, warning):
    assert warning in cli("preview", *typed.split()).err


@pytest.mark.parametrize("name", ["cosine", "wsd", "noam", "one_cycle", "chain", "multistep"])
def test_sound_schedules_get_no_warning(cli, name):
    assert not cli("preview", f"scheduler={name}").err


def test_plateau_says_what_it_depends_on(cli):
    assert "depends on val_loss" in cli("preview", "scheduler=plateau").out


def test_data_is_needed_only_for_epochs(cli):
    cli("preview", "data=image_folder")
    in_epochs = ["preview", "data=image_folder", "trainer.duration=2ep"]
    assert "--steps-per-epoch" in cli(*in_epochs, status=2).err
    last_landmark = cli(*in_epochs, "--steps-per-epoch=7").out.splitlines()[-1]
    assert "13" in last_landmark


def test_several_schedules_overlay(cli):
    cli(
        "preview",
        "scheduler=linear,one_cycle",
        "-m",
        "trainer.duration=10",
        "--csv=out.csv",
        "--plot=out.svg",
    )
    rows = table("out.csv")
    labels = [row["schedule"] for row in rows]
    assert labels == ["scheduler=linear"] * 10 + ["scheduler=one_cycle"] * 10
    assert (rows[5]["lr"], rows[5]["beta1"], rows[10]["beta1"]) == ("0.0015", "", "0.95")
    assert "scheduler=one_cycle" in Path("out.svg").read_text()


def test_help_fits_one_screen(cli):
    lines = cli("--help").out.splitlines()
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 100
    assert any("noam" in line for line in lines)


def test_hydras_own_flags_work(cli):
    assert "harness.schedules.Noam" in cli("scheduler=noam", "--cfg", "job", "-p", "scheduler").out
    assert "scheduler/cosine" in cli("--info", "defaults").out
    assert "hydra/launcher" in cli("--hydra-help").out


def test_a_terminal_gets_a_bar():
    reader, writer = pty.openpty()
    process = spawn(*TINY, stdout=writer, env={**os.environ, "TERM": "xterm"})
    os.close(writer)
    shown = b""
    with open(reader, "rb", buffering=0) as terminal, suppress(OSError):  # noqa: PTH123
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.wait() == 0
    assert "━".encode() in shown
    assert b"left" in shown


def test_the_chart_survives_an_ascii_locale():
    assert "last" in finish(spawn("preview", env={**os.environ, "PYTHONIOENCODING": "ascii"}))


def test_the_plot_has_room_for_a_further_optimizers_higher_rate(cli, monkeypatch):
    tops = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig",
        lambda figure, path: tops.append(figure.axes[0].get_ylim()[1]),
    )
    optimizer = "{_target_:torch.optim.SGD,lr:0.5}"
    scheduler = "{_target_:harness.schedules.Constant}"
    critic = f"{{match:head,loss:loss,optimizer:{optimizer},scheduler:{scheduler}}}"
    cli("preview", f"+optimizers.critic={critic}", "--plot", "rates.png")
    assert tops[0] >= 0.5
