"""`check` names each planted fault, and raises no false alarm."""

import time
from pathlib import Path

import pytest
import torch
from torch import nn

import harness
from harness.run.check import check_run
from harness.run.rehearsal import ScriptedRun, rehearse
from tests.checks.planted import FAULTS, MICRO_BATCHES, Fault, SummedLoss
from tests.support import NOISY, TINY, tiny
from tests.zoo.cases import CASES
from tests.zoo.loops import fit_arguments

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def in_this_process(monkeypatch):
    """Have the command rehearse without starting processes, which is most of its time."""
    monkeypatch.setattr("harness.cli.check.check_run", lambda run: check_run(run, rehearse))


def verdicts_on(make_arguments):
    checked = check_run(ScriptedRun(make_arguments), rehearse)
    return {verdict.name: verdict for verdict in checked.verdicts}


def failures(verdicts):
    return {name: line.detail for name, line in verdicts.items() if line.status == "differs"}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named(name):
    fault = FAULTS[name]
    assert fault.words in failures(verdicts_on(fault.arguments))[fault.line]


@pytest.mark.parametrize("name", CASES)
def test_the_zoo_passes(name):
    assert failures(verdicts_on(lambda: fit_arguments(CASES[name]()))) == {}


def test_a_hook_that_keeps_a_time_passes():
    class Timer(harness.Hook):
        def on_step_end(self, engine):
            self.last_update_at = time.perf_counter()

    assert failures(verdicts_on(Fault("", "", hook=Timer).arguments)) == {}


def test_a_hook_that_steers_by_evaluations_is_explained():
    class Shrink(harness.Hook):
        def on_eval_end(self, engine, metrics):
            engine.model.weight.data.mul_(0.5)

    verdicts = verdicts_on(Fault("", "", hook=Shrink).arguments)
    assert failures(verdicts) == {}
    assert "hooks.mine does after an evaluation" in verdicts["with evaluations and saves"].detail


@pytest.mark.usefixtures("in_this_process")
def test_dropout_and_batch_norm_are_explained(cli):
    said = " ".join(cli("check", *TINY, *NOISY).out.split())
    assert "batch norm takes its statistics from each micro-batch and dropout" in said
    assert "FAILED" not in said


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer=muon", "hooks=[average,spike_guard]"],
        ["optimizer=schedule_free", "scheduler=constant"],
        ["scheduler=plateau", "scheduler.patience=0", "hooks=early_stop"],
        ["trainer.precision=bf16", "trainer.grad_clip=0.1", "trainer.micro_batch_size=3"],
        ["data.batch_ramp=[[2,2]]", "hooks=[wandb,mlflow]"],
        ["trainer.duration=1"],
        ["data.batch_size=1"],
    ],
    ids=" ".join,
)
def test_shipped_options_pass_and_leave_nothing(cli, overrides):
    assert "straight: " in cli("check", *tiny(*overrides)).out
    assert list(Path().iterdir()) == []


@pytest.mark.usefixtures("in_this_process")
def test_what_a_run_would_refuse_is_refused(cli):
    assert "trainer.monitor" in cli("check", *TINY, "trainer.monitor=val_nothing:min", status=2).err


def test_state_in_a_global_variable_is_found_by_a_new_process(cli, monkeypatch):
    Path("counting.py").write_text(
        "from harness.tasks import Classification\n"
        "UPDATES = set()\n"
        "class Task(Classification):\n"
        "    def loss(self, model, batch):\n"
        "        if model.training:\n"
        "            UPDATES.add(self.engine_step)\n"
        "        return super().loss(model, batch) * len(UPDATES)\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    said = cli("check", *TINY, "task=custom", "task._target_=counting.Task", status=1).out
    assert "ok      with evaluations and saves: the same bits" in said
    assert "FAILED  paused and resumed: update 3 has a loss of" in said
    assert "global variable" in " ".join(said.split())


def test_buffers_that_each_pass_moves_are_explained_and_hide_no_summed_loss():
    def normed():
        return nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 8)), nn.Linear(8, 3))

    verdicts = verdicts_on(Fault("", "", model=normed).arguments)
    assert failures(verdicts) == {}
    assert "moves model.0.weight_u" in verdicts[MICRO_BATCHES].detail
    summed = verdicts_on(Fault("", "", model=normed, task=SummedLoss).arguments)
    assert "no mean" in failures(summed)[MICRO_BATCHES]


class ActNorm(nn.Module):
    """Sets its weights from the first batch that it sees, in either mode."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(4))
        self.register_buffer("is_set", torch.tensor(False))

    def forward(self, x):
        if not self.is_set:
            self.shift.data.copy_(-x.mean(0))
            self.is_set.fill_(True)
        return x + self.shift


def test_initialising_from_the_data_is_explained_and_hides_no_summed_loss():
    def normed():
        return nn.Sequential(ActNorm(), nn.Linear(4, 3))

    verdicts = verdicts_on(Fault("", "", model=normed).arguments)
    assert failures(verdicts) == {}
    assert "first micro-batch initialises model.0.shift" in verdicts[MICRO_BATCHES].detail
    summed = verdicts_on(Fault("", "", model=normed, task=SummedLoss).arguments)
    assert "no mean" in failures(summed)[MICRO_BATCHES]
