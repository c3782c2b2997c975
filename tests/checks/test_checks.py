"""Each check, through the command line and through `fit`."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from harness import schedules, tasks
from harness.cli.main import main
from harness.data import Arrays
from harness.hooks import EarlyStop
from harness.models import MLP
from harness.store.folder import locked
from tests import user_code
from tests.support import hook, result


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)


def write_data(shift=0):
    x = np.arange(36.0).reshape(9, 4) + shift
    y = np.arange(9) % 3
    np.savez("data.npz", x_train=x, y_train=y, x_val=-x, y_val=y)


@dataclass
class Case:
    """A mistake, as it is made on the command line and in a call of `fit`."""

    message: str
    """Part of the message."""
    overrides: str = ""
    arguments: dict = field(default_factory=dict)
    """For `fit`, its `Trainer` or the model."""
    prepare: object = None
    """Called first. It may return a context to hold."""
    paused: bool = False
    """Whether the run is first started and paused."""
    warns: tuple = ()
    """The ways in that warn and go on, where the others refuse."""


IDLE = "trainer.eval_every: is null"
CASES = {
    "a sweep's folder": Case("holds a sweep", prepare=lambda: write("run/sweep.json", "{}")),
    "a file": Case("is a file", prepare=lambda: write("run", "")),
    "another's file": Case(
        "result.json: is not a run's", prepare=lambda: write("run/result.json", "{}")
    ),
    "a live folder": Case("in use", prepare=lambda: locked(Path("run"))),
    "a changed setting": Case("seed: is 0 in run, and 1 now", "seed=1", {"seed": 1}, paused=True),
    "changed data": Case(
        "data: the content has changed", prepare=lambda: write_data(1), paused=True
    ),
    "changed rates": Case(
        "scheduler.file: the content has changed",
        "scheduler=explicit scheduler.file=rates.csv",
        {"schedule": schedules.Explicit(file="rates.csv")},
        prepare=lambda: write("rates.csv", "lr\n1\n"),
        paused=True,
    ),
    "a hole in the log": Case(
        "steps.csv has no rows for steps 0 to 2",
        prepare=lambda: Path("run/steps.csv").unlink(),
        paused=True,
        warns=("cli", "fit"),
    ),
    "a seed too large": Case("seed: must be at most", "seed=1e19", {"seed": 1e19}),
    "a late pause": Case("trainer.stop_at: 9 is past", "trainer.stop_at=9", {"stop_at": 9}),
    "a bad schedule": Case(
        "scheduler.final_ratio",
        "scheduler.final_ratio=2",
        {"schedule": schedules.Cosine(final_ratio=2)},
    ),
    "a negative rate": Case(
        "gives update 21 the rate",
        "scheduler=custom scheduler._target_=tests.user_code.Sinking trainer.duration=30",
        {"schedule": user_code.Sinking(), "duration": 30},
    ),
    "a long warmup": Case(
        "is longer than the run",
        "scheduler=constant scheduler.warmup_steps=9",
        {"schedule": schedules.Constant(warmup_steps=9)},
        warns=("cli", "fit"),
    ),
    "an unknown group": Case(
        "scheduler.groups.head: the optimizer has no group",
        "+scheduler@scheduler.groups.head=linear",
        {"schedule": schedules.Cosine(groups={"head": schedules.Linear()})},
    ),
    "idle plateau": Case(
        IDLE,
        "scheduler=plateau trainer.eval_every=null",
        {"schedule": schedules.Plateau(), "eval_every": None},
        warns=("fit",),
    ),
    "idle early stop": Case(
        IDLE,
        "hooks=early_stop trainer.eval_every=null",
        {"hooks": {"stop": EarlyStop()}, "eval_every": None},
        warns=("fit",),
    ),
    "the wrong task": Case(
        "try task=classification", "task=next_token", {"task": tasks.NextToken()}
    ),
    "a misnamed event": Case(
        "would never be called", hook("Misnamed"), {"hooks": {"mine": user_code.Misnamed()}}
    ),
    "a taken name": Case(
        "hooks.csv: that name is taken",
        "+hooks.csv._target_=harness.Hook",
        {"hooks": {"csv": harness.Hook()}},
    ),
    "the wrong model": Case("model: fails on a batch", "+model.input_shape=[5]", {"shape": (5,)}),
    "an unknown metric": Case(
        "trainer.monitor: the task has no metric",
        "trainer.monitor=val_f1:max",
        {"monitor": "val_f1:max"},
    ),
    "plateau's metric": Case(
        "scheduler.monitor: the task has no metric",
        "scheduler=plateau scheduler.monitor=loss",
        {"schedule": schedules.Plateau(monitor="loss")},
    ),
    "a lone example": Case("leaves one alone", "model.batch_norm=true", {"batch_norm": True}),
    "a missing device": Case(
        "cuda:99 is not available", "trainer.device=cuda:99", {"device": "cuda:99"}
    ),
}


def by_command(case, capsys, pausing):
    """Start the case on the command line. Returns whether it was refused, and what was said."""
    overrides = ["data=arrays", "data.path=data.npz", "data.batch_size=4", "model=mlp"]
    overrides += ["trainer.duration=6", *case.overrides.split(), "hydra.run.dir=run"]
    if pausing:
        overrides += ["trainer.stop_at=3", "seed=0"]
    last_of_each_key = {override.partition("=")[0]: override for override in overrides}
    status = main(list(last_of_each_key.values()))
    assert status in (0, 2)
    return status == 2, capsys.readouterr().err


def by_fit(case, capsys, pausing):
    """Start the case through `fit`. Returns whether it was refused, and what was said."""
    arguments = {"schedule": schedules.Cosine(), "task": tasks.Classification(), "duration": 6}
    arguments |= case.arguments
    if pausing:
        arguments |= {"stop_at": 3, "seed": 0}
    model = MLP(arguments.pop("shape", (4,)), 3, batch_norm=arguments.pop("batch_norm", False))
    trainer_keys = arguments.keys() & {setting.name for setting in fields(harness.Trainer)}
    trainer_settings = {key: arguments.pop(key) for key in trainer_keys}
    logging.getLogger("harness").handlers = [logging.StreamHandler()]
    try:
        harness.fit(
            model=model,
            optimizer=torch.optim.AdamW(model.parameters()),
            data=Arrays(path="data.npz", batch_size=4),
            trainer=harness.Trainer(**trainer_settings),
            folder="run",
            **arguments,
        )
    except harness.InputError as error:
        return True, str(error)
    return False, capsys.readouterr().err


@pytest.mark.parametrize("way", ["cli", "fit"])
@pytest.mark.parametrize("name", CASES)
def test_a_check_holds_on_every_way_in(name, way, capsys):
    case = CASES[name]
    start = by_command if way == "cli" else by_fit
    write_data()
    write("rates.csv", "lr\n0.01\n")
    if case.paused:
        assert start(case, capsys, pausing=True) == (False, "")
    context = case.prepare() if case.prepare else None
    with context or nullcontext():
        refused, message = start(case, capsys, pausing=False)
    assert case.message in message
    assert refused == (way not in case.warns)
    if not refused:
        assert result("run")["status"] == "finished"
