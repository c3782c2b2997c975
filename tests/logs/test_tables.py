"""Logs in CSV and JSON Lines, with the names, counters and gaps that other trainers give them."""

import json
import os
import shlex
from pathlib import Path

import pytest

from harness import InputError
from harness.advice.forecast.log_options import LogOptions
from harness.advice.forecast.sources import read_sources
from harness.config.app import App
from harness.config.plan import Plan
from harness.schedules import Explicit
from harness.store.schema import with_defaults_format
from tests.support import column


def read(content, **options):
    Path("log.txt").write_text(content)
    (curve,) = read_sources(["log.txt"], LogOptions(**options))
    return curve


def json_lines(*rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


NESTED = json_lines(
    {"config": {"seed": 0, "amp": True}},
    {"iter": 0, "lr": [4, 4], "val": {"loss": None}},
    {"iter": 1, "train": {"loss": 9}, "val": {"loss": 3}},
    {"iter": 3, "lr": [1, 1], "val": {"loss": 2}},
)
PHASES = json_lines(
    {"step": 0, "split": "train", "lr": 4, "loss": 9},
    {"step": 1, "split": "val", "loss": 3},
    {"step": 3, "split": "val", "loss": 2},
    {"step": 3, "split": "train", "lr": 1, "loss": 9},
)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (NESTED, {}),
        (NESTED + '{"iter": 4, "l', {}),
        ("\ufeff" + NESTED.replace("\n", "\r\n\r\n"), {}),
        (PHASES, {}),
        (json.dumps([json.loads(line) for line in PHASES.splitlines()], indent=2), {}),
        ("step,lr,val_loss\n0,4,nan\n1,nan,3\n2,nan,nan\n3,1,2\n4,1,nan\n", {}),
        ("step,lr,val_loss,test_loss\n0,4\n1,,3\n3,1,2,7\n", {}),
        ("step,lr,val_loss\n0.000,4\n1.000,,3\n3.000,1,2\n", {}),
        ("step,lr,val_loss\n0,4\n1,,3\n3,0,9\nstep,lr,val_loss\n3,1,2\n", {}),
        ("update,a - _step,a - lr,a - val_loss\n0,0,4\n1,5,,3\n3,6,1,2\n", {}),
        ("Step,a - global_step,a - lr,a - val_loss\n0,0,4\n5,1,,3\n6,3,1,2\n", {}),
        ("train_step,lr,val_loss\n0,4\n1,,3\n3,1,2\n", {"step_column": "train_step"}),
        (
            "Results\nt,eta,val\n0,4\n1,,3\n3,1,2\n",
            {"step_column": "t", "rate_column": "eta", "metric": "val"},
        ),
    ],
)
def test_each_form_gives_the_same_curve(content, options):
    curve = read(content, **options)
    assert curve.rates.tolist() == [4, 3, 2, 1]
    assert (curve.steps.tolist(), curve.losses.tolist()) == ([1, 3], [3, 2])
    assert curve.split == "validation"


TIMM = "epoch,train_loss,eval_loss,eval_top1,lr\n0,9,3,50,4\n1,9,2,60,1\n"
DEIT = json_lines(
    {"train_lr": 4, "train_loss": 9, "test_loss": 3, "epoch": 0},
    {"train_lr": 7, "train_loss": 9, "test_loss": 7, "epoch": 1},
    {"train_lr": 1, "train_loss": 9, "test_loss": 2, "epoch": 1},
)
EPOCHS_AS_STEPS = "step,lr,val_loss\n1,4,3\n2,1,2\n"


@pytest.mark.parametrize("content", [TIMM, DEIT, EPOCHS_AS_STEPS])
def test_an_epochs_rate_holds_through_it_and_its_loss_is_at_its_end(content):
    curve = read(content, steps_per_epoch=3)
    assert curve.rates.tolist() == [4, 4, 4, 1, 1, 1]
    assert (curve.steps.tolist(), curve.losses.tolist()) == ([2, 5], [3, 2])

    repeated = Explicit(file="log.txt", interval="epoch").bind(6, steps_per_epoch=3)
    assert [repeated(k) for k in range(6)] == [4, 4, 4, 1, 1, 1]


def test_keras_marks_an_epoch_without_validation_as_na():
    content = "epoch,learning_rate,loss,val_learning_rate,val_loss\n0,4,9,NA,NA\n1,1,9,NA,2\n"
    curve = read(content, steps_per_epoch=2)
    assert curve.rates.tolist() == [4, 4, 1, 1]
    assert (curve.steps.tolist(), curve.losses.tolist()) == ([3], [2])


def test_a_loss_at_every_update_is_not_taken_for_one_an_epoch():
    curve = read("step,epoch,lr,loss\n0,0.5,4,3\n1,1,1,2\n", steps_per_epoch=2)
    assert curve.steps.tolist() == [0, 1]


def test_losses_by_epoch_beside_rates_by_update_are_told_apart():
    # mmengine gives a validation row the epoch as its step.
    content = json_lines(
        {"lr": 4, "loss": 9, "epoch": 1, "step": 1},
        {"val_loss": 3, "step": 1},
        {"lr": 1, "loss": 9, "epoch": 2, "step": 19},
        {"val_loss": 2, "step": 2},
    )
    with pytest.raises(InputError, match="--steps-per-epoch N"):
        read(content)
    curve = read(content, steps_per_epoch=10)
    assert (curve.steps.tolist(), curve.rates[19]) == ([9, 19], 1)


@pytest.mark.parametrize("first_epoch", [0, 1])
@pytest.mark.parametrize("rates_by", ["epoch", "update"])
def test_a_loss_at_every_fifth_step_is_placed_as_the_user_says(first_epoch, rates_by):
    rate_steps = range(first_epoch, first_epoch + 15) if rates_by == "epoch" else range(150)
    rows = [{"step": step, "lr": 1} for step in rate_steps]
    logged_at = [first_epoch + 4, first_epoch + 9, first_epoch + 14]
    content = json_lines(*rows, *({"step": step, "val_loss": 3} for step in logged_at))

    with pytest.raises(InputError, match="may count updates or epochs"):
        read(content, steps_per_epoch=10)
    by_epoch = read(content, steps_per_epoch=10, step_unit="epochs")
    assert (by_epoch.steps.tolist(), by_epoch.rates.tolist()) == ([49, 99, 149], [1] * 150)
    assert read(content, steps_per_epoch=10, step_unit="updates").steps.tolist() == logged_at
    if rates_by == "update":
        with pytest.raises(InputError, match=r"rows at 149\. .*--step-unit epochs"):
            read(content)


def test_a_step_that_repeats_the_epoch_counts_epochs():
    content = "step,epoch,lr,val_loss\n0,0,4,3\n1,1,1,2\n"
    with pytest.raises(InputError, match="step goes up with its epoch"):
        read(content)
    assert read(content, steps_per_epoch=3).steps.tolist() == [2, 5]


@pytest.mark.parametrize("rates_by", ["epoch", "update"])
def test_other_rows_show_that_epochs_count_from_zero(rates_by):
    rows = [{"step": epoch, "lr": 1} for epoch in range(12)]
    if rates_by == "update":
        rows = [{"step": update, "epoch": update // 10, "lr": 1} for update in range(120)]
    rows += [{"step": 5, "val_loss": 3}, {"step": 10, "val_loss": 2}]
    curve = read(json_lines(*rows), steps_per_epoch=10, step_unit="epochs")
    assert curve.steps.tolist() == [59, 109]


def test_rates_by_epoch_beside_losses_by_update_are_told_apart():
    rows = [{"step": epoch, "lr": rate} for epoch, rate in enumerate([4, 2, 1])]
    content = json_lines(*rows, {"step": 14, "val_loss": 3}, {"step": 29, "val_loss": 2})
    with pytest.raises(InputError, match="If the rates count epochs, add --step-unit updates"):
        read(content)
    with pytest.raises(InputError, match="rates end at epoch 2, and its losses go on to 29"):
        read(content, steps_per_epoch=10, step_unit="epochs")
    curve = read(content, steps_per_epoch=10, step_unit="updates")
    assert curve.rates.tolist() == [4] * 10 + [2] * 10 + [1] * 10
    assert curve.steps.tolist() == [14, 29]


def test_a_training_loss_that_goes_much_further_raises_the_question_of_units():
    rows = [{"step": update, "train_loss": 9} for update in range(20)]
    rows += [{"step": epoch, "lr": 1, "val_loss": 3} for epoch in range(2)]
    with pytest.raises(InputError, match="--step-unit epochs"):
        read(json_lines(*rows))


def test_a_column_of_every_second_epoch_shows_that_it_counts_from_zero():
    curve = read("epoch,lr,val_loss\n1,1,3\n3,1,2\n5,1,2\n7,1,2\n9,1,2\n", steps_per_epoch=10)
    assert curve.steps.tolist() == [19, 39, 59, 79, 99]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (EPOCHS_AS_STEPS, {"step_unit": "epochs"}, "give --steps-per-epoch N too"),
        (EPOCHS_AS_STEPS, {"step_unit": "tokens"}, "must be updates or epochs"),
        (TIMM, {"step_unit": "updates", "steps_per_epoch": 3}, "its epoch counts epochs"),
    ],
)
def test_a_unit_that_cannot_be_is_refused(content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


@pytest.mark.parametrize("rate_steps", [range(20), [0, 1], [1, 2]])
def test_epochs_count_from_one_although_updates_in_the_same_column_count_from_zero(rate_steps):
    rows = [{"step": step, "train_loss": 9} for step in range(20)]
    rows += [{"step": step, "lr": 1} for step in rate_steps]
    rows += [{"step": 1, "val_loss": 3}, {"step": 2, "val_loss": 2}]
    curve = read(json_lines(*rows), steps_per_epoch=10)
    assert (curve.steps.tolist(), curve.rates.tolist()) == ([9, 19], [1] * 20)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("updates", [200, 210, 390])
def test_an_epochs_length_is_found_although_the_log_ends_within_one(first, updates):
    rows = [f"{first + k // 100},{first + k},1,3\n" for k in range(9, updates, 10)]
    assert read("epoch,step,lr,val_loss\n" + "".join(rows)).steps_per_epoch == 100


def test_a_row_from_before_training_is_no_epoch():
    history = [{"step": 0, "epoch": 0, "eval_loss": 9}]
    for epoch in range(1, 7):
        history.append({"step": 100 * epoch, "epoch": epoch, "learning_rate": 1, "eval_loss": 3})
    assert read(json.dumps({"log_history": history})).steps_per_epoch == 100
    assert read("epoch,step,lr,val_loss\n0,0,1,9\n1,100,1,3\n2,200,1,2\n").steps_per_epoch == 100


@pytest.mark.parametrize(
    ("content", "last_step"),
    [
        ("step,lr,loss\n50.000,0.001,3\n900.000,0.001,2\n", 900),
        ("step,lr,loss\n50.000,1,3\n1000.000,1,2\n", 1000),
        ("step;lr;loss\n1.000;0,001;3\n9.000;0,001;2\n", 9000),
        ('step,lr,loss\n50,0.001,3\n"2,000",0.001,2\n', 2000),
        ("step,lr,loss\n1.500,1,3\n9.000,1,2\n", 9000),
    ],
)
def test_three_digits_after_a_mark_are_read_as_the_rest_of_the_file_shows(content, last_step):
    assert read(content).steps[-1] == last_step


@pytest.mark.parametrize(
    ("content", "split"),
    [
        ("step,lr,loss\n0,1,3\n", "unstated"),
        ("step,lr,loss,grad_norm\n0,1,3,1\n", "training"),
        ("step,lr,train_loss\n0,1,3\n", "training"),
        ("step,lr,eval_pretrain_loss\n0,1,3\n", "validation"),
    ],
)
def test_a_loss_is_held_out_only_if_its_name_says_so(content, split):
    assert read(content).split == split


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train_step,lr,loss\n0,1,3\n", "only train_step, lr, loss. .* --step-column train_step"),
        ("step,a $lr,b lr,loss\n0,1,2,3\n", r"a \$lr, b lr. .* --rate-column 'a \$lr'"),
        ("step,loss\n0,3\n", "only step, loss. .*--rate-column NAME.*--schedule"),
        ("t,eta,val\n0,1,3\n", "only t, eta, val. .*--metric NAME"),
        ("epoch,current_steps,lr,loss\n0.5,9,1,3\n", "--step-column current_steps"),
        ("step,lr,val_loss\n0,1,\n", "no rows with a value for val_loss"),
        (TIMM, "counts epochs.*--steps-per-epoch N"),
        ("step,lr,loss\n1.000,1,3\n9.000,1,2\n", "line 2: step is 1.000, which may be 1 or 1000"),
        ('{"step": 0, "lr": 1}\n{"step": 1, "l\n{"step": 2}\n', "line 2 is not JSON"),
        ('{"step": 0, "lr": 1}\n3\n', "line 2 is not a JSON object"),
        ('{"step": 0, "lr": "fast", "loss": 3}\n', "line 1: lr is 'fast'"),
        ('{"log_history": []}', "has nothing logged"),
        ('{"a":' * 100_000, "nests too deeply"),
        ("step,lr,loss\n500,1,3\n900,1,2\n", "no rates before step 500 of 901"),
    ],
    ids=range(14),
)
def test_a_refusal_names_the_cause_and_the_cure(content, message):
    with pytest.raises(InputError, match=f"log.txt: .*{message}"):
        read(content)


def test_losses_that_stay_nan_are_a_divergence():
    assert read("step,lr,loss\n0,1,nan\n1,1,3\n2,1,2\n3,1,nan\n").diverged


@pytest.mark.parametrize("name", ["log.jsonl", "trainer_state.json", "events.out.tfevents.1"])
def test_a_log_past_the_limit_is_refused_unread(name):
    Path(name).touch()
    os.truncate(name, 2**34)
    with pytest.raises(InputError, match="past the limit of 256 MiB"):
        read_sources([name], LogOptions())


def test_a_rates_files_refusal_prints_the_override_that_cures_it(cli):
    Path("log.csv").write_text('train_step,"lr, body",head lr\n0,4,8\n2,1,2\n')
    command = ["preview", "scheduler=explicit", "scheduler.file=log.csv", "trainer.duration=4"]
    for _ in ("rate", "step"):
        message = cli(*command, status=2).err
        command += shlex.split(message.replace(" with ", " as in ").rpartition(" as in ")[2])
    cli(*command, "--csv", "out.csv")
    assert column(".", "lr", "out.csv") == [4, 4, 1, 1]


def test_a_log_that_begins_too_late_to_show_a_warmup_says_so():
    rows = [{"step": 4, "lr": 3, "loss": 9}, {"step": 6, "lr": 1, "loss": 9}]
    Path("log.jsonl").write_text(json_lines(*rows))
    curve = Explicit(file="log.jsonl").bind(8)
    assert [curve(k) for k in range(8)] == [3, 3, 3, 3, 3, 2, 1, 1]
    assert "no rate before update 4" in curve.notes[0]
    assert len(curve.notes) == 1
    assert "no rate after update 6" in Explicit(file="log.jsonl").bind(20).notes[1]


def write_piece(name, steps, loss, header="step,lr-SGD,val_loss"):
    """Write a part of a run whose rate at update k is 100 - k."""
    lines = [header]
    for step in steps:
        cells = {"step": step, "lr-SGD": 100 - step, "val_loss": loss}
        lines.append(",".join(str(cells[name]) for name in header.split(",")))
    Path(name).write_text("\n".join(lines))


def test_the_logs_of_a_resumed_run_are_joined_in_their_order():
    write_piece("a.csv", range(1, 40, 2), loss=3)
    write_piece("b+.csv", range(31, 70, 2), loss=2, header="val_loss,step,lr-SGD")
    write_piece("c.csv", range(71, 100, 2), loss=1)

    (curve,) = read_sources(["a.csv+b+.csv+c.csv"], LogOptions())
    assert curve.rates[1:].tolist() == list(range(99, 0, -1))
    assert curve.losses.tolist() == [3] * 15 + [2] * 20 + [1] * 15
    (curve,) = read_sources(["a.csv+b+.csv"], LogOptions())
    assert curve.losses.tolist() == [3] * 15 + [2] * 20

    refusals = {
        "c.csv": r"If the run was resumed.* EARLIER_LOG\+c.csv",
        "a.csv+c.csv": "begins at 71, and the log before it ends at 39",
        "c.csv+b+.csv": "in the order that they were written",
    }
    for source, message in refusals.items():
        with pytest.raises(InputError, match=message):
            read_sources([source], LogOptions())


def test_a_second_log_of_the_whole_run_gives_only_its_rates():
    write_piece("val.csv", range(0, 100, 33), loss=3)
    write_piece("train.csv", range(1, 100, 2), loss=9)
    (curve,) = read_sources(["val.csv+train.csv"], LogOptions())
    assert curve.losses.tolist() == [3] * 4


def test_a_forecast_says_what_it_could_not_take_from_the_log(cli):
    rows = [f"{step},{1 - step / 100},{2 + 9 / step}\n" for step in range(9, 100, 10)]
    Path("log.csv").write_text("step,lr,val_loss\n" + "".join(rows))
    printed = cli("forecast", "log.csv")
    assert "no rate before update 9" in printed.err
    assert "Not from the logs: scheduler=" in printed.out
    assert "Not from the logs" not in cli("forecast", "log.csv", "scheduler=wsd").out


@pytest.mark.parametrize(
    ("content", "as_it_was", "as_it_is"),
    [
        ("step,lr\n0.000,4\n2.000,1\n", [4, 4, 4, 4], [4, 4, 1, 1]),
        ("update,a - _step,a - lr\n0,0,4\n2,1,1\n", [4, 1, 1, 1], [4, 4, 1, 1]),
        ("step,lr-SGD,loss\n1,4,9\n3,2,9\n", [4, 4, 4, 2], [4, 4, 3, 2]),
    ],
)
def test_a_run_of_format_2_keeps_its_reading_of_a_rates_file(content, as_it_was, as_it_is):
    Path("rates.csv").write_text(content)
    app = App()
    config = app.job(app.compose(["scheduler=chain"])).config
    config["scheduler"]["phases"][0]["schedule"] = {
        "_target_": "harness.schedules.Explicit",
        "file": "rates.csv",
    }
    for version, rates in ((2, as_it_was), (3, as_it_is)):
        curve = Plan(with_defaults_format(config, version)).scheduler().curve
        assert [curve(k) for k in range(4)] == rates


def test_a_preview_puts_the_peak_of_a_flat_log_at_its_start(cli):
    rows = [{"step": step, "lr": 0.02, "loss": 9} for step in (69, 138)]
    Path("log.jsonl").write_text(json_lines(*rows))
    assert "first, peak" in cli("preview", "scheduler=explicit", "scheduler.file=log.jsonl").out


def long_table(label, first, second):
    """Return a table with two rows for each step, whose rates differ."""
    lines = [f"{label},step,lr,loss"]
    for step in range(4):
        lines.append(f"{first},{step},1,3")
        lines.append(f"{second},{step},{4 - step},2")
    return "\n".join(lines)


@pytest.mark.parametrize("labels", [("name", "constant", "linear"), ("run", 0, 1)])
def test_runs_whose_rows_take_turns_are_refused(labels):
    with pytest.raises(InputError, match=f"2 values of {labels[0]} in turn.*Keep one run"):
        read(long_table(*labels))
    with pytest.raises(InputError, match="Keep one run"):
        Explicit(file="log.txt").bind(4)


def test_phases_and_resumes_are_no_runs_of_their_own():
    assert read(long_table("split", "train", "val")).rates.tolist() == [4, 3, 2, 1]
    resumed = "job,step,lr,loss\na,0,4,3\na,1,3,3\na,2,9,3\nb,1,3,2\nb,2,2,2\nb,3,1,2\n"
    assert read(resumed).rates.tolist() == [4, 3, 2, 1]


def test_a_rates_file_may_join_the_logs_of_a_resumed_run(cli, train, monkeypatch):
    write_piece("a.csv", range(0, 5), loss=3)
    write_piece("b+.csv", range(3, 8), loss=2, header="val_loss,step,lr-SGD")
    expected = [100 - step for step in range(8)]
    for file in ("a.csv+b+.csv", [Path("a.csv"), "b+.csv"]):
        assert list(map(Explicit(file=file).bind(8), range(8))) == expected
    with pytest.raises(InputError, match=r"a\.csv: begins at 0.*in the order"):
        Explicit(file="b+.csv+a.csv").bind(8)

    overrides = ["scheduler=explicit", "scheduler.file=a.csv+b+.csv", "scheduler.peak=0.01"]
    train("run", *overrides, "trainer.duration=8", "trainer.stop_at=4")
    monkeypatch.chdir("run")
    write_piece("../b+.csv", range(3, 9), loss=2, header="val_loss,step,lr-SGD")
    assert "scheduler.file" in cli("resume", ".", status=2).err
    write_piece("../b+.csv", range(3, 8), loss=2, header="val_loss,step,lr-SGD")
    cli("resume", ".")
    assert column(".", "lr") == pytest.approx([rate / 10_000 for rate in expected])
