"""A save is known to load, and a resume that would not continue the same run is refused."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.hooks import SpikeGuard
from tests.checks.planted import FAULTS, LOST_STATE, Fault, StateInAList
from tests.commands import all_on_two_ranks
from tests.support import NOISY, TINY, assert_same_run, checkpoints, column, last, result, tiny


def fit(fault, folder, **trainer):
    return harness.fit(**fault.arguments(**trainer), folder=folder)


class Remembering(harness.Hook):
    """Its state is a plain number in the first checkpoint, and `later` in the others."""

    def __init__(self, later):
        self._later = later
        self._step = 0

    def on_step_end(self, engine):
        self._step = engine.step

    def state_dict(self):
        return {"value": 1.0 if self._step < 2 else self._later}


def test_a_numpy_number_in_a_hooks_state_leaves_every_checkpoint_loadable():
    saving = Fault("", "", hook=lambda: Remembering(np.float64(0.25)))
    fit(saving, "run", checkpoint_every=1, keep_checkpoints=8)
    states = [torch.load(path, weights_only=True) for path in checkpoints("run")]
    assert [state["hooks"]["mine"]["value"] for state in states] == [1.0] + [0.25] * 7


@pytest.mark.parametrize("value", [np.arange(3), Path("file"), lambda: 0], ids=type)
def test_a_checkpoint_that_would_not_load_costs_no_good_one(value):
    saving = Fault("", "", hook=lambda: Remembering(value))
    with pytest.raises(Exception, match=r"hooks\.mine"):
        fit(saving, "run", checkpoint_every=1, keep_checkpoints=1)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000001.pt"]
    assert last("run")["step"] == 1


@pytest.mark.parametrize("name", LOST_STATE)
def test_a_planted_fault_resumes_exactly_or_is_stopped_or_told_of(name, caplog):
    fault = LOST_STATE[name]
    fit(fault, "straight")
    caplog.clear()
    fit(fault, "paused", stop_at=4)
    if "can't be resumed exactly" in caplog.text:
        assert fault.words in caplog.text
        return
    try:
        fit(fault, "paused")
    except harness.InputError as refusal:
        assert fault.words in str(refusal)
        assert last("paused")["step"] == 4
    else:
        assert column("paused", "loss") == column("straight", "loss")


class FiltersGradients(harness.Hook):
    """It adds a moving average of the gradient to the gradient."""

    def __init__(self):
        self.average = torch.zeros(3, 4)

    def on_gradients(self, engine):
        self.average.lerp_(engine.model.weight.grad, 0.1)
        engine.model.weight.grad += 2 * self.average


class FadesItsGradient(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.scale = torch.ones(())
        self.weight.register_hook(lambda gradient: gradient * self.scale)

    def forward(self, x):
        if self.training:
            self.scale.mul_(0.8)
        return super().forward(x)


class FadesInItsGraph(FadesItsGradient):
    """Its output is the layer's, and its gradient is `scale` times the layer's."""

    def __init__(self):
        nn.Linear.__init__(self, 4, 3)
        self.scale = torch.ones(())

    def forward(self, x):
        logits = super().forward(x)
        return logits.detach() + self.scale.item() * (logits - logits.detach())


@pytest.mark.parametrize(
    "fault",
    [
        FAULTS["a hook with no state_dict"],
        Fault("", "hooks.mine.average", hook=FiltersGradients),
        Fault("", "model.scale", model=FadesItsGradient),
        Fault("", "model.scale", model=FadesInItsGraph),
    ],
)
def test_lost_state_that_only_changes_the_gradient_is_named_and_refused_each_time(fault):
    fit(fault, "run", stop_at=4)
    for _ in range(2):
        with pytest.raises(harness.InputError, match="update 4 has a gradient norm") as refusal:
            fit(fault, "run")
        assert fault.words in str(refusal.value)
        assert len(column("run", "loss")) == last("run")["step"] == 4


class StartsLater(FadesInItsGraph):
    """It reads its tensor only from the seventh update on."""

    def forward(self, x):
        if self.training:
            self.scale += 1
        return nn.Linear.forward(self, x) * (2 if self.scale > 7 else 1)


def test_a_lost_tensor_that_acts_later_is_not_taken_for_a_cache(caplog):
    late = Fault("", "", model=StartsLater)
    fit(late, "run", stop_at=4)
    fit(late, "run")
    assert "model.scale had changed" in caplog.text


class CountsInALargeTensor(harness.Hook):
    """Its tensor is too large to be copied for a trial."""

    def __init__(self):
        self.counts = None

    def on_gradients(self, engine):
        if self.counts is None:
            self.counts = torch.zeros(2**21)
        self.counts += 1


def test_a_pause_makes_no_call_of_on_gradients_that_it_could_not_undo():
    hook = CountsInALargeTensor()
    fit(Fault("", "", hook=lambda: hook), "run", stop_at=4)
    assert hook.counts[0] == 4


class ListsNorms(harness.Hook):
    """It keeps each gradient's norm, which nothing reads, and skips one update."""

    def __init__(self):
        self.norms = []

    def on_gradients(self, engine):
        self.norms.append(engine.gradient_norm())
        if engine.step == 5:
            engine.skip_update()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_lost_state_that_changes_nothing_is_named_and_the_run_goes_on(precision, caplog):
    listing = Fault("", "", hook=ListsNorms)
    settings = {"precision": precision, "grad_clip": 0.1, "micro_batch_size": 4}
    fit(listing, "straight", **settings)
    for step in (4, 5, None):
        fit(listing, "paused", stop_at=step, **settings)
    assert "hooks.mine.norms had changed" in caplog.text
    assert column("paused", "loss") == column("straight", "loss")
    assert torch.equal(last("paused")["model"]["weight"], last("straight")["model"]["weight"])


class Caches(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3.0)
        return super().forward(x) * self.table


class ReportsGradients(harness.Hook):
    reports_only = True

    def __init__(self, steps):
        self._note = steps.append

    def on_gradients(self, engine):
        self._note(engine.step)


def test_a_cache_resumes_in_silence_and_a_reporter_sees_each_gradient_once(caplog):
    steps = []
    caching = Fault("", "", model=Caches, hook=lambda: ReportsGradients(steps))

    def fit_guarded(**trainer):
        arguments = caching.arguments(**trainer)
        arguments["hooks"]["guard"] = SpikeGuard()  # it reads the update's record
        harness.fit(**arguments, folder="run")

    fit_guarded(stop_at=4)
    assert "gradient_norm" in Path("run/expected_losses.json").read_text()
    Path("run/expected_losses.json").unlink()  # a branch has nothing to compare either
    fit_guarded()
    assert steps == list(range(8))
    assert "had changed" not in caplog.text


def test_a_cache_passes_the_comparison_of_gradients(caplog):
    caching = Fault("", "", model=Caches)
    fit(caching, "straight")
    fit(caching, "paused", stop_at=4)
    assert "gradient_norm" in Path("paused/expected_losses.json").read_text()
    fit(caching, "paused")
    assert "had changed" not in caplog.text
    assert torch.equal(last("paused")["model"]["weight"], last("straight")["model"]["weight"])


class Table(nn.Module):
    """It builds a table again when it finds that `width` has changed."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.width = 1
        self.built_for = 1
        self.table = torch.ones(3)

    def forward(self, x):
        if self.built_for != self.width:
            self.table = torch.full((3,), float(self.width))
            self.built_for = self.width
        return self.linear(x) * self.table


class Widen(harness.Hook):
    def on_step_end(self, engine):
        if engine.step == 2:
            engine.model.width = 5


def test_a_table_that_a_checkpoint_lacks_is_named_and_refused_each_time():
    widened = Fault("", "", model=Table, hook=Widen)
    fit(widened, "run", stop_at=4)
    for _ in range(2):
        with pytest.raises(harness.InputError, match=r"update 4 has a loss .* model\.table"):
            fit(widened, "run")
        assert (result("run")["status"], result("run")["step"]) == ("stopped", 4)
        assert len(column("run", "loss")) == 4


class Crash(harness.Hook):
    def __init__(self, step):
        self._step = step

    def on_step_start(self, engine):
        if engine.step == self._step:
            raise RuntimeError("crashed")


class LateState(StateInAList):
    """Its first batch repeats, so only a resume can notice the list."""

    def scale(self, x):
        self.history.append(0)
        return 1 + len(self.history) // 4


def test_after_a_crash_the_logged_losses_are_what_a_resume_must_give():
    with pytest.raises(RuntimeError, match="crashed"):
        fit(
            Fault("", "", LateState, hook=lambda: Crash(7)),
            "run",
            checkpoint_every=4,
            eval_every=None,
        )
    with pytest.raises(harness.InputError, match=r"model\.history"):
        fit(
            Fault("", "", LateState, hook=lambda: Crash(7)),
            "run",
            checkpoint_every=4,
            eval_every=None,
        )


def test_an_edited_loss_is_refused_with_a_branch_command_that_works(cli, train, monkeypatch):
    train("run", "trainer.stop_at=5")
    loss = harness.tasks.Classification.loss
    monkeypatch.setattr(harness.tasks.Classification, "loss", lambda *args: 2 * loss(*args))
    refusal = cli("resume", "run", status=2).err
    assert "would not continue the same run: update 5" in refusal
    command = shlex.split(refusal.splitlines()[-1])
    cli(*command[command.index("branch") :], "hydra.run.dir=anyway")
    assert result("anyway")["status"] == "finished"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_resume_on_other_threads_is_no_alarm(cli, train, precision):
    train("run", *NOISY, "model.width=256", f"trainer.precision={precision}", "trainer.stop_at=5")
    cli("resume", "run", "trainer.threads=2")
    assert result("run")["status"] == "finished"
    assert not Path("run/expected_losses.json").exists()


def test_a_resume_on_other_ranks_is_only_reported(cli):
    all_on_two_ranks([*TINY, "model.dropout=0.5", "trainer.stop_at=5", "hydra.run.dir=run"])
    assert "the number of ranks was 2 and is now 1" in cli("resume", "run").out
    assert result("run")["status"] == "finished"


def test_looking_ahead_at_a_pause_leaves_no_trace(cli):
    cli(*tiny(*NOISY), "hydra.run.dir=straight")
    for step in (9, 10, 11):  # around an epoch's end
        cli(*tiny(*NOISY), f"trainer.stop_at={step}", "hydra.run.dir=paused")
    cli("resume", "paused")
    assert_same_run("paused", "straight")
