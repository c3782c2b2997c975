"""The training loop: its updates, events, checkpoints, precisions and failures."""

import math

import pytest
import torch
from torch import nn

import harness
from harness.data import Datasets
from harness.schedules import Linear
from harness.tasks import Classification, Regression
from tests import user_code
from tests.support import NOISY, checkpoints, column, hook, last, plain, result

FLAT = ["~task", "+task._target_=tests.user_code.Flat"]


def test_updates_equal_a_hand_written_loop():
    x = torch.randn(10, 3)
    y = torch.randn(10, 1)
    model = nn.Linear(3, 1)
    reference = nn.Linear(3, 1)
    reference.load_state_dict(model.state_dict())
    pairs = torch.utils.data.TensorDataset(x, y)
    outcome = harness.fit(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
        schedule=Linear(),
        data=Datasets(train=pairs, val=pairs, batch_size=10),
        task=Regression(),
        trainer=harness.Trainer(
            duration=4, micro_batch_size=3, grad_clip=0.5, log_grad_norm=True, device="cpu"
        ),
        folder="run",
    )
    optimizer = torch.optim.SGD(reference.parameters(), momentum=0.9)
    losses = []
    sums = []
    norms = []
    for rate in (0.1, 0.075, 0.05, 0.025):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = (reference(x) - y).square().mean()
        loss.backward()
        losses.append(loss.item())
        sums.append(sum(p.grad.abs().sum().item() for p in reference.parameters()))
        norms.append(nn.utils.clip_grad_norm_(reference.parameters(), 0.5).item())
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert column("run", "loss") == pytest.approx(losses, rel=1e-5)
    assert column("run", "grad_norm") == pytest.approx(norms, rel=1e-5)
    assert column("run", "grad_norm_l1") == pytest.approx(sums, rel=1e-5)
    assert outcome.metrics["val_absolute_error"] == pytest.approx(
        (reference(x) - y).abs().mean().item(), rel=1e-5
    )


def test_micro_batches_change_neither_clock_nor_loss(train):
    whole = train("whole")
    split = train("split", "trainer.micro_batch_size=3")
    assert column(split, "lr") == column(whole, "lr")
    assert column(split, "loss") == pytest.approx(column(whole, "loss"), rel=1e-4)


def test_the_logged_rate_is_the_applied_one(train):
    run = train(
        "run",
        "optimizer=sgd",
        "optimizer.momentum=0",
        "scheduler=explicit",
        "scheduler.rates=[0.1,0]",
        "trainer.duration=2",
        "trainer.checkpoint_every=1",
    )
    first, second = (torch.load(path)["model"] for path in checkpoints(run))
    assert plain(first) == plain(second)
    assert "1 of 2 updates at rate zero" in train.said.err


def test_hooks_hear_events_in_order(train):
    train("run", "data.limit=8", "trainer.duration=3", hook("Events"))
    first_epoch = ["epoch", 0, 1, "/epoch", "eval"]
    assert user_code.Events.seen == ["fit", *first_epoch, "epoch", 2, "eval", "/fit"]


def test_evaluating_and_saving_never_disturb_training(train):
    calm = train("calm", *NOISY, "trainer.eval_every=null")
    busy = train(
        "busy", *NOISY, "trainer.eval_every=1", "trainer.checkpoint_every=3", hook("Events")
    )
    assert plain(last(busy)["model"]) == plain(last(calm)["model"])
    assert column(train("other", *NOISY, "seed=1"), "loss") != column(calm, "loss")


def test_early_stop_finishes_the_run(train):
    run = train(
        "run", *FLAT, "hooks=early_stop", "hooks.early_stop.patience=2", "trainer.eval_every=3"
    )
    assert (result(run)["status"], result(run)["step"], last(run)["step"]) == ("finished", 9, 9)


def test_the_newest_checkpoints_and_the_best_are_kept(train):
    run = train("run", *FLAT, "trainer.eval_every=2", "trainer.checkpoint_every=4")
    assert [path.name for path in checkpoints(run)] == [
        "step-00000002.pt",
        "step-00000016.pt",
        "step-00000020.pt",
    ]


def test_the_wall_clock_saves_in_the_middle_of_an_epoch(train):
    run = train("run", "trainer.checkpoint_minutes=1e-9", "trainer.keep_checkpoints=99")
    assert len(checkpoints(run)) == 20


def test_a_held_out_share_validates_and_the_test_set_is_scored_once(train):
    run = train("run", "data.val_fraction=0.2")
    assert set(result(run)["test"]) == {"test_loss", "test_accuracy"}
    assert result(run)["test"]["test_loss"] != result(run)["metrics"]["val_loss"]
    assert "selected on the test set" not in train.said.out


@pytest.mark.parametrize("saves", [5, 1])
def test_divergence_names_step_and_rate_and_displaces_nothing(train, saves):
    explode = [
        "optimizer=sgd",
        "scheduler=explicit",
        "scheduler.phases=[[0.01,12],[1e30,1]]",
        f"trainer.checkpoint_every={saves}",
    ]
    run = train("run", *explode, status=1)
    assert result(run)["status"] == "diverged"
    assert "step 13, at rate 1e+30" in result(run)["error"]
    assert column(run, "step")[-1] == 13 and not math.isfinite(column(run, "loss")[-1])
    for path in checkpoints(run):
        assert all(weight.isfinite().all() for weight in torch.load(path)["model"].values())
    train("run", *explode, status=1)
    assert "nothing to do" in train.said.out


def test_a_crash_is_recorded(train):
    run = train("run", hook("Fail", seeds="[0]"), status=1)
    assert (result(run)["status"], result(run)["error"]) == (
        "failed",
        "RuntimeError: seed 0 is unlucky",
    )
    assert "user_code.py" in (run / "traceback.txt").read_text()
    assert "Traceback" not in train.said.err


def test_state_that_could_not_be_loaded_is_refused_at_the_first_save(train):
    train("run", hook("Unsaveable"), status=2)
    assert "hooks.unsaveable" in train.said.err and not checkpoints("run")


def test_fp16_overflow_advances_the_clock_and_is_counted(train):
    run = train("run", "trainer.precision=fp16", "data.std=0.02")
    taken = int(last(run)["optimizer"]["state"][0]["step"])
    assert 0 < result(run)["skipped_steps"] == 20 - taken
    assert column(run, "lr") == column(train("plain"), "lr")


def test_bf16_is_close_to_fp32_but_not_equal(train):
    low = column(train("low", "trainer.precision=bf16"), "loss")
    full = column(train("full"), "loss")
    assert low != full and low == pytest.approx(full, rel=0.05)


def test_a_new_rate_never_recompiles(train, monkeypatch):
    graphs = []
    real_compile = torch.compile

    def note_graph(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda model, mode: real_compile(model, backend=note_graph)
    )
    common = ["optimizer.lr=0.1", "data.limit=40"]
    compiled = ["optimizer=custom", "optimizer._target_=tests.user_code.CompiledSGD"]
    run = train("run", *compiled, *common, "+optimizer.fused=true", "trainer.compile=true")
    assert len(graphs) == 2  # the model's and the optimizer's
    eager = train("eager", "optimizer=sgd", "optimizer.momentum=0", *common)
    assert column(run, "loss") == pytest.approx(column(eager, "loss"), rel=1e-5)


@pytest.mark.parametrize("extra", [[], ["scheduler=one_cycle"], ["trainer.compile=true"]])
def test_the_fused_kernel_moves_the_weights_by_the_logged_rate(train, monkeypatch, extra):
    calls = []
    real_step = torch.optim.AdamW.step

    def counted_step(optimizer):
        calls.append(optimizer)
        return real_step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", counted_step)
    monkeypatch.setattr(torch, "compile", lambda model, mode: model)
    run = train("run", "optimizer.lr=0.1", hook("Spy"), hook("Moved"), *extra)
    assert len(calls) == 1  # only the first, which makes the state
    assert column(run, "moved") == pytest.approx(column(run, "lr"), rel=1e-3, abs=1e-6)


def test_micro_batches_are_even_so_that_batch_norm_can_train(train):
    run = train(
        "run", "data.limit=14", "data.batch_size=14", "trainer.micro_batch_size=6", hook("Sizes")
    )
    assert (set(column(run, "fewest")), set(column(run, "most"))) == ({4}, {5})  # not 6, 6 and 2


def test_a_recorded_tensor_is_logged_as_it_was_then(train):
    run = train("run", hook("Record"))
    assert (column(run, "before"), column(run, "after")) == ([*range(20)], [*range(1, 21)])


def test_a_record_that_is_no_number_is_named(train):
    train("run", hook("Record", value="hi"), status=1)
    assert "record['before'] must be one number, not 'hi'" in train.said.err


def test_sgd_momentum_starts_from_the_first_gradient_that_fits_fp16(train):
    """So until then there is none, where the fused kernel would leave uninitialised memory."""
    overflowing = ["optimizer=sgd", "trainer.precision=fp16", "data.std=0.01"]
    run = train("run", *overflowing, "trainer.stop_at=1")
    assert result(run)["skipped_steps"] == 1 and last(run)["optimizer"]["state"] == {}


def test_sgd_takes_a_parameter_whose_first_gradient_comes_late(train):
    assert result(train("run", "optimizer=sgd", hook("Thaw")))["status"] == "finished"


def test_accuracy_leaves_out_padding():
    logits = torch.eye(4)
    labels = torch.tensor([0, 1, 0, -100])
    metrics = Classification().metrics(torch.nn.Identity(), (logits, labels))
    assert float(metrics["accuracy"].mean()) == pytest.approx(2 / 3)
