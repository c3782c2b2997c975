"""`harness.train`, `sweep`, `tune` and `check`, called from Python."""

import logging
import os
from pathlib import Path

import pandas
import pytest
import torch
from hydra.experimental.callback import Callback

import harness
from harness.data import Digits
from harness.models import MLP
from harness.schedules import Linear
from harness.tasks import Classification
from tests.support import TINY, assert_same_run, column, finish, result, spawn, tiny
from tests.tuning.user_code import Wreck


def arguments(width=16, **more):
    """Return the arguments of `fit`, with a head that trains at half the rate."""
    model = MLP((1, 8, 8), 10, width=width)
    groups = [{"params": model[1].parameters()}, {"params": model.head.parameters(), "lr": 0.0005}]
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(groups, 0.001),
        "data": Digits(limit=400, batch_size=16),
        "task": Classification(),
        "trainer": harness.Trainer(duration=200, eval_every=100, device="cpu"),
        "hooks": {"tensorboard": None},
        **more,
    }


def test_train_is_the_command_lines_run(train):
    trained = harness.train(TINY, "seed=3", folder="a ${b}")
    assert_same_run(trained.folder, train("typed", "seed=3"))
    assert trained.folder.name == "a ${b}"
    evaluations = pandas.DataFrame(trained.evaluations)
    assert list(evaluations["val_loss"]) == column("typed", "val_loss", "evals.csv")
    assert pandas.DataFrame([trained])["status"][0] == "finished"


class Witness(Callback):
    def on_job_start(self, config, **kwargs):
        Path("witness.txt").write_text(os.environ["COLOUR"])


def test_train_follows_hydras_settings_for_a_job_and_keeps_the_callers_logging():
    handlers = list(logging.getLogger().handlers)
    harness.train(
        TINY,
        ["experiment=warmup_sweep", "hydra.mode=RUN"],
        f"+hydra.callbacks.witness._target_={__name__}.Witness",
        "+hydra.job.env_set.COLOUR=green",
        "hydra.job.chdir=true",
        folder="run",
    )
    assert Path("run/witness.txt").read_text() == "green"
    assert "COLOUR" not in os.environ
    assert logging.getLogger().handlers == handlers


def test_a_sweep_is_a_table_with_the_best_first():
    swept = harness.sweep(*TINY, "optimizer.lr=1e-9,0.05", "seed=0,1", folder="sweep")
    frame = pandas.DataFrame(swept)
    assert list(frame["optimizer.lr"]) == [0.05, 0.05, 1e-9, 1e-9]
    assert swept.best == {"optimizer.lr": 0.05}
    assert list(frame["val_loss"]) == [
        result(run)["metrics"]["val_loss"] for run in frame["folder"]
    ]


def test_tune_takes_overrides_and_prints_nothing(capsys):
    run = tiny("trainer.duration=100", "hooks.progress=null")
    tuned = harness.tune(run, budget=0.5, folder="tuned")
    assert capsys.readouterr().out == ""
    assert pandas.DataFrame(tuned)["updates"].sum() == pytest.approx(100 * tuned.cost)
    assert max(column("tuned/final", "lr")) == tuned.peak
    assert tuned.final.metrics == result("tuned/final")["metrics"]
    curve = tuned.schedule.bind(100, peak=tuned.peak)
    assert [curve(step) for step in range(100)] == column("tuned/final", "lr")


def test_tune_takes_a_function_and_hands_back_its_trained_model(caplog):
    state = torch.get_rng_state()
    tuned = harness.tune(arguments, folder="tuned")
    assert torch.equal(torch.get_rng_state(), state)
    assert tuned.final.metrics["val_accuracy"] > 0.85
    assert len({column(trial["folder"], "loss")[0] for trial in tuned}) == 1
    assert max(column("tuned/final", "group_lr_1")) == pytest.approx(tuned.peak / 2)
    stored = harness.load_model("tuned/final", into=MLP((1, 8, 8), 10, width=16))
    assert torch.equal(tuned.model.head.weight, stored.head.weight)
    curve = tuned.schedule.bind(200, peak=tuned.peak)
    assert [curve(step) for step in range(200)] == column("tuned/final", "lr")

    again = harness.tune(arguments, folder="tuned")
    assert again.trials == tuned.trials
    assert "keep_at" not in caplog.text
    assert torch.equal(again.model.head.weight, stored.head.weight)
    with pytest.raises(harness.InputError, match="another run"):
        harness.tune(lambda: arguments(width=8), folder="tuned")


def test_a_functions_schedule_is_kept_and_its_run_recovers_from_a_divergence():
    def wrecked(width=32):
        hooks = {"wreck": Wreck(180, "nan"), "tensorboard": None}
        return arguments(width, schedule=Linear(warmup_steps=20), hooks=hooks)

    Path("wrecks").write_text("1")
    tuned = harness.tune(wrecked, proxy=lambda: wrecked(16), budget=0.3, folder="tuned")
    assert (tuned.shape, tuned.warmup, tuned.final.status) == (None, None, "finished")
    before = column("tuned/diverged-1", "lr")
    after = column("tuned/final", "lr")
    assert after[:50] == before[:50]
    assert after[170] == pytest.approx(tuned.peak * 30 / 180)
    assert after[170] == pytest.approx(before[170] / 2, rel=0.01)


def test_a_function_that_reuses_its_model_is_refused():
    built_once = arguments()
    with pytest.raises(harness.InputError, match="Build it inside the function"):
        harness.tune(lambda: built_once)


class Critic(Classification):
    def __init__(self, critic):
        super().__init__()
        self.critic = critic

    def critic_loss(self, model, batch):
        return self.critic(model(batch[0])).square().mean()


def test_a_function_that_reuses_a_module_of_its_task_is_refused():
    critic = torch.nn.Linear(10, 1)

    def with_critic():
        optimizer = torch.optim.SGD(critic.parameters(), 0.01)
        extra = harness.ExtraOptimizer(optimizer=optimizer, schedule=Linear(), loss="critic_loss")
        return arguments(task=Critic(critic), optimizers={"critic": extra})

    with pytest.raises(harness.InputError, match="task: has the same parameters"):
        harness.tune(with_critic)


def test_the_tuned_peak_is_the_first_groups_if_every_group_has_its_own_rate():
    def with_two_rates():
        given = arguments(trainer=harness.Trainer(duration=60, device="cpu"))
        body = {"params": given["model"][1].parameters(), "lr": 0.004}
        head = {"params": given["model"].head.parameters(), "lr": 0.008}
        return given | {"optimizer": torch.optim.AdamW([body, head])}

    tuned = harness.tune(with_two_rates, folder="tuned")
    assert max(column(tuned.trials[0]["folder"], "lr")) == pytest.approx(0.004)
    assert max(column("tuned/final", "lr")) == pytest.approx(tuned.peak)
    assert max(column("tuned/final", "group_lr_1")) == pytest.approx(2 * tuned.peak)


SCRIPT = """
import pandas, torch, harness, harness.data, harness.schedules, harness.tasks

print("the script ran")

class Flat(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1))

def arguments():
    model = Flat(64, 10)
    return dict(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data=harness.data.Digits(),
        task=harness.tasks.Classification(),
        trainer=harness.Trainer(duration="1h", device="cpu"),
    )

print(list(pandas.DataFrame(harness.check(arguments))["status"]))
"""


def test_check_takes_a_function_of_a_script_that_has_no_main_guard():
    Path("script.py").write_text(SCRIPT)
    output = finish(spawn(module="script"))
    assert output.count("the script ran") == 1
    assert "['same', 'same', 'same', 'same']" in output


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: harness.train("seed=0,1"), "call harness.sweep"),
        (lambda: harness.train("experiment=warmup_sweep"), "call harness.sweep"),
        (lambda: harness.train({"seed": 1}), "an override"),
        (lambda: harness.tune("--config-dir", "conf"), "config_dir='conf'"),
        (lambda: harness.train("hydra.run.dir=a", folder="b"), "given twice"),
        (lambda: harness.check(arguments, "seed=1"), "no config goes with it"),
        (lambda: harness.tune(lambda: {"net": 1}), "arguments of harness.fit"),
        (lambda: harness.tune(arguments, proxy="model.width=4"), "must be a function too"),
    ],
)
def test_a_mistaken_call_is_refused(call, message):
    with pytest.raises(harness.InputError, match=message):
        call()
