"""Rates files, in the forms that people, spreadsheets and trackers save them in."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import InputError
from harness.config.app import App
from harness.run.traits import _rates_file_counters
from harness.schedules import Curve, Explicit, Schedule
from tests.support import column


def read(content, **keys):
    """Return the first three rates of a file with that content."""
    Path("rates.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    curve = Explicit(file="rates.csv", **keys).bind(3, steps_per_epoch=1)
    return [curve(k) for k in range(3)]


@pytest.mark.parametrize(
    "content",
    [
        "step,lr\n0,0.1\n1,0.25\n2,1e-3\n",
        "\ufeffStep,LR\r\n0,0.1\r\n1,0.25\r\n2,1.00E-03",
        "lr\r0.1\r0.25\r0.001\r",
        "lr\n0,1\n0,25\n0,001\n",
        "sep=;\nstep;lr\n1;0,1\n2;0,25\n3;0,001\n",
        "My rates,,\n,,\n step , lr ,\n0, 0.1,\n,,\n\n1,0.25,\n2,0.001,\n,,\n",
        'note\tlr\n"a\tb"\t0.1\n\t0.25\nc\t0.001\n',
        '"step","lr"\n"0.0","0,1"\n"1.0","0,25"\n"2.0","0,001"\n',
        "Wall time,Step,Value\n1.7e9,0,0.1\n1.7e9,1,0.25\n1.7e9,2,0.001\n",
        '"Step","x - lr","x - lr__MIN","x - lr__MAX"\n"0","0.1","0","1"\n"1","0.25","0","1"\n'
        '"2","0.001","0","1"\n',
        "epoch,lr-AdamW,step,loss\n,0.1,0,\n0,,0,2\n,0.25,1,\n0,,1,1\n,0.001,2,\n",
        "_step,train/global_step,train/learning_rate\n0,0,0.1\n4,1,0.25\n9,2,0.001\n",
        "Learning rate\nstep,Learning Rate\n2,0.001\n1,0.25\n0,0.1\n",
        "step,lr\n0,0.1\n1,0.2\n2,0.3\n1,0.25\n2,0.001\n",
        "epoch,lr\n0,0.1\n0,0.25\n1,0.001\n",
        "Données\nlr\n0.1\n0.25\n0.001\n".encode("cp1252"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_rates(content):
    assert read(content) == [0.1, 0.25, 0.001]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column named lr"),
        ("0.1\n0.2\n", "no column named lr"),
        ("lr\n0.1\n".encode("utf-16"), "UTF-8"),
        ("lr\n", "no rows"),
        ("lr,lr\n1,2\n", "2 columns of lr"),
        ("step,lr\n0,0,1\n", "line 2 has more cells"),
        ("note,lr\na,0.1\nb,\n", "line 3: has no rate"),
        ("lr\n0.1\n-0.1\n", "line 3.*not negative"),
        ("step,lr\n0,0.1\n1,\n", "line 3: has no rate"),
        ("lr\nnan\n", "finite"),
        ("step,lr\n0,0.1\n1,0.2\n0,0.3\n", "line 4: step starts again"),
        ("Step,a - lr,b - lr\n0,1,2\n", "a - lr, b - lr"),
        ("step,lr\n0,0.1\nTotal,0.1\n", "line 3: step"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_line(content, message):
    with pytest.raises(InputError, match=f"rates.csv.*{message}"):
        read(content)


def test_rows_of_updates_are_not_taken_for_epochs():
    with pytest.raises(InputError, match="one row for each epoch"):
        read("step,epoch,lr\n0,0,0.1\n1,0,0.2\n", interval="epoch")


def test_another_runs_log_is_a_rates_file(train):
    first = train("first", "scheduler.warmup_steps=5")
    second = train("second", "scheduler=explicit", "scheduler.file=first/steps.csv")
    assert column(second, "loss") == column(first, "loss")


@pytest.mark.parametrize(
    ("content", "keys", "expected"),
    [
        ("epoch,lr\n0,8\n2,4\n", {}, [8, 8, 8, 8, 4, 4, 4, 4]),
        ("epoch,lr\n0,8\n3,4\n", {"interval": "epoch"}, [8, 8, 8, 8, 8, 8, 4, 4]),
        ("Epoch,lr\n1,8\n2,4\n3,2\n", {}, [8, 8, 4, 4, 2, 2, 2, 2]),
        ("epoch,lr\n0,8\n0.5,4\n", {}, [8, 4, 4, 4, 4, 4, 4, 4]),
        ("global_step,lr\n2,8\n5,4\n", {}, [8, 8, 8, 8, 8, 4, 4, 4]),
        ("_step,lr\n0,8\n4,4\n6,0\n", {"interpolate": True}, [8, 7, 6, 5, 4, 2, 0, 0]),
        ("step,lr\n0,8\n100,4\n", {"stretch": True}, [8, 8, 8, 8, 4, 4, 4, 4]),
        ("lr\n8\n1\n", {"stretch": True, "interpolate": True}, [8, 7, 6, 5, 4, 3, 2, 1]),
    ],
)
def test_a_counter_places_each_row(content, keys, expected):
    Path("rates.csv").write_text(content)
    curve = Explicit(file="rates.csv", **keys).bind(8, steps_per_epoch=2)
    assert [curve(k) for k in range(8)] == pytest.approx(expected)


def test_a_file_that_never_ends_is_refused():
    with pytest.raises(InputError, match="not an ordinary file"):
        Explicit(file="/dev/zero").bind(3)


@dataclass(frozen=True, kw_only=True)
class FromFolder(Schedule):
    """A user's schedule, whose `file` is a folder that holds no log."""

    file: str

    def define(self, frame):
        rate = float(Path(self.file, "rate.txt").read_text())
        return Curve(lambda k: rate)


def test_a_users_schedule_may_read_a_folder_which_is_then_known_by_its_content(train):
    for folder, rate in {"mine": "0.25", "other": "0.5"}.items():
        Path(folder).mkdir()
        Path(folder, "rate.txt").write_text(rate)
    custom = ["scheduler=custom", f"scheduler._target_={__name__}.FromFolder", "trainer.duration=2"]
    assert column(train("run", *custom, "+scheduler.file=mine"), "lr") == [0.25, 0.25]

    Path("mine").rename("moved")
    train("run", *custom, "+scheduler.file=moved")
    train("run", *custom, "+scheduler.file=other", status=2)
    assert "scheduler.file: the content has changed" in train.said.err


def test_an_upgrade_does_not_take_a_users_file_for_rates():
    Path("mine").mkdir()
    Path("mine", "rate.txt").write_text("0.25")
    app = App()
    custom = ["scheduler=custom", f"scheduler._target_={__name__}.FromFolder"]
    plan = app.job(app.compose([*custom, "+scheduler.file=mine"])).plan()
    assert list(plan.files()) == ["scheduler.file"]
    assert _rates_file_counters(plan) == {}
