"""Modes, frozen parts, groups and state, as users bring them. The zoo holds the numbers."""

import shutil
import threading
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn

import harness
from harness.data import Datasets
from harness.engine.losses import apply_weight, loss_weights, zero_gradients_if_empty
from harness.engine.world import World
from harness.hooks import WeightAverage
from harness.optim import Muon
from harness.schedules import Constant
from harness.tasks import Classification
from tests.support import assert_same_run, column, hook, last, own, plain, result
from tests.zoo import cases
from tests.zoo.loops import by_harness
from tests.zoo.test_zoo import assert_as_by_hand

CUSTOM = [*own(), "task=regression", "model=custom", "trainer.device=cpu"]
FROZEN = [*CUSTOM, "model._target_=tests.user_code.Frozen"]


def fit(model, optimizer=None, task=None, data=None, folder="run", hooks=None, **trainer):
    data = data or cases.points()
    return harness.fit(
        model=model,
        optimizer=optimizer or torch.optim.SGD(model.parameters(), 0.1),
        schedule=Constant(),
        data=Datasets(train=data, val=data, batch_size=6),
        task=task or Classification(),
        trainer=harness.Trainer(**{"duration": 4, "device": "cpu"} | trainer),
        folder=folder,
        hooks=hooks,
    )


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "muon", "schedule_free"])
@pytest.mark.parametrize("rule", [None, "bias", "weight"])
def test_a_thawed_layer_trains_in_the_group_that_names_it(cli, optimizer, rule):
    group = [f"+optimizer.groups.own={{match:{rule},lr_scale:0.5}}"] if rule else []
    command = [*FROZEN, f"optimizer={optimizer}", *group, hook("Flip", step=3, thaw="bias")]
    cli(*command, "hydra.run.dir=straight")
    cli(*command, "hydra.run.dir=paused", "trainer.stop_at=2")
    before = last("paused")["model"]["bias"]
    assert "trained from here on: bias" in cli("resume", "paused", "trainer.stop_at=7").out
    cli("resume", "paused")
    assert_same_run("paused", "straight")
    state = last("paused")
    groups = dict(zip(map(tuple, state["groups"]), state["optimizer"]["param_groups"], strict=True))
    (home,) = (group for members, group in groups.items() if "bias" in members)
    assert state["model"]["bias"] != before
    assert home["lr"] == column("paused", "lr")[-1] * (0.5 if rule == "bias" else 1)


def test_what_a_hook_does_as_it_starts_is_not_done_again_on_resume(cli):
    command = [*CUSTOM, "model=mlp", hook("FreezeAtFirst", until=3)]
    command.remove("model=custom")
    cli(*command, "hydra.run.dir=straight")
    cli(*command, "hydra.run.dir=paused", "trainer.stop_at=7")
    cli("resume", "paused")
    assert_same_run("paused", "straight")
    cli(
        "branch", "paused", "hooks.freezeatfirst.until=99", "trainer.duration=16", "hydra.run.dir=b"
    )
    assert last("b")["flags"]["frozen"] == ["head.bias"]


def test_a_hook_may_bring_a_parameter_of_its_own():
    class Offset(harness.Hook):
        def __init__(self):
            self.value = nn.Parameter(torch.zeros(3))

    def trained(folder, stop_at=None):
        torch.manual_seed(0)
        model, offset = cases.net(), Offset()
        model.register_forward_hook(lambda module, x, y: y + offset.value)
        optimizer = cases.sgd([*model.parameters(), offset.value])
        fit(model, optimizer, folder=folder, stop_at=stop_at)
        return offset.value.tolist()

    trained("paused", 2)
    assert trained("paused") == trained("straight") != [0, 0, 0]


def test_a_parameter_left_out_of_ones_own_optimizer_is_named_once(caplog):
    model, task = cases.net(), cases.Distilled()
    before = plain(model[0].weight)
    fit(model, torch.optim.SGD(model[-1].parameters(), 0.1), task)
    assert caplog.text.count("not trained") == 1 and "0.weight, 0.bias, task.scale" in caplog.text
    assert plain(model[0].weight) == before


def test_a_tasks_parameter_trains_from_a_config_and_is_scored_again(cli, train):
    task = ["task=custom", "task._target_=tests.user_code.Tempered"]
    run = train("run", *task, "+optimizer.groups.heat={match:task.*,weight_decay:0}")
    state = last(run)
    assert state["task"]["held"]["heat"] != 0 and state["groups"][1] == ["task.heat"]
    assert "teacher.weight" in train.said.err  # it gets a gradient, and was left in eval mode
    assert column(run, "plain")[0] * 2 == pytest.approx(column(run, "loss")[0], rel=0.1)
    assert f"{result(run)['metrics']['val_plain']:.4f}" in cli("evaluate", run).out


@pytest.mark.parametrize("pattern", ["out.weight", "_orig_mod.wte.*", "wte.*", "0.weight"])
def test_a_group_finds_tied_wrapped_and_reparameterised_weights(pattern):
    from harness.optim.groups import parameter_groups

    model = torch.compile(cases.NanoGPT()) if "wte" in pattern else cases.NanoGPT()
    model = cases.CASES["spectral_norm"]().model if pattern == "0.weight" else model
    named = dict(model.named_parameters(remove_duplicate=False))
    groups, _ = parameter_groups(named, {"own": {"match": pattern}}, ())
    assert len(groups[1]["params"]) == 1 and groups[1]["params"][0].ndim == 2


@pytest.mark.parametrize("role", ["backbone", "teacher", "whole", "adapted"])
def test_from_pretrained_leaves_eval_mode_only_to_a_teacher(role):
    import peft
    import transformers

    cases.gpt2().save_pretrained("tiny")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("tiny")

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.head = loaded, nn.Linear(11, 11)

        def forward(self, input_ids):
            logits = self.inner(input_ids).logits
            return self.head(logits.detach() if role == "teacher" else logits)

    adapt = lambda: peft.get_peft_model(loaded, peft.LoraConfig(fan_in_fan_out=True))  # noqa: E731
    model = {"whole": lambda: loaded, "adapted": adapt}.get(role, Net)()
    fit(model, task=harness.tasks.NextToken(), data=cases.text())
    assert {module.training for module in loaded.modules()} == {role != "teacher"}


def test_muon_leaves_embeddings_and_heads_to_adamw_and_says_so(caplog):
    caplog.set_level("INFO", "harness")
    model = cases.gpt2()
    optimizer = Muon(model.parameters())
    fit(model, optimizer, harness.tasks.OwnLoss(), cases.text())
    with_muon = [n for n, p in model.named_parameters() if "momentum_buffer" in optimizer.state[p]]
    assert len(with_muon) == 4 and all(".h.0." in name for name in with_muon)
    assert "AdamW takes transformer.wte.weight, transformer.wpe.weight" in caplog.text


def test_a_scaled_groups_true_rate_is_logged(train):
    groups = [
        "+optimizer.groups.d={match:head.*,lr_scale:4}",
        "+scheduler@scheduler.groups.d=constant",
    ]
    run = train("run", *groups, hook("Spy"))
    assert column(run, "group_lr_d") == column(run, "d_lr") == [0.012] * 20
    assert set(column(run, "lr_d")) == {0.003}


class Locked(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.lock = threading.Lock()


class Closed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        self.forward = lambda x: self.layer(x)


class Idle(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.idle = nn.LazyLinear(2)


@pytest.mark.parametrize(
    ("model", "options", "said"),
    [
        (Locked, {"hooks": {"mean": WeightAverage()}}, "can't be copied"),
        (Closed, {"hooks": {"mean": WeightAverage()}}, "calls the original's layers"),
        (Idle, {}, "lazy idle.weight, idle.bias are never used"),
        (lambda: cases.net().half(), {"precision": "fp16"}, "0.weight is torch.float16"),
        (cases.net, {"precision": "fp16", "optimizer": torch.optim.LBFGS}, "LBFGS's closure"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_update(model, options, said):
    model, options = model(), dict(options)
    optimizer = options.pop("optimizer", torch.optim.SGD)(model.parameters())
    with pytest.raises(harness.InputError, match=said):
        fit(model, optimizer, **options)
    assert not Path("run/result.json").exists() or result("run")["step"] == 0


class KeepsFromItsPass(nn.Linear):
    def __init__(self, keep):
        super().__init__(4, 3)
        self.keep = keep

    def forward(self, x):
        logits = super().forward(x)
        self.kept = self.keep(logits)
        return logits


def test_a_model_that_keeps_a_distribution_is_averaged_like_any_other():
    averages = []
    for keep in (lambda logits: None, lambda logits: torch.distributions.Normal(logits, 1)):
        shutil.rmtree("run", ignore_errors=True)
        torch.manual_seed(0)
        model = KeepsFromItsPass(keep)
        fit(model, torch.optim.SGD(model.parameters(), 0.1), hooks={"mean": WeightAverage()})
        averages.append(last("run")["evaluated_model"]["weight"])
    assert torch.equal(*averages)


def test_a_model_that_training_makes_uncopyable_is_told_why_it_is_copied():
    model = KeepsFromItsPass(lambda logits: logits.grad_fn)
    with pytest.raises(harness.InputError, match="averaged weights are evaluated on a copy"):
        fit(model, torch.optim.SGD(model.parameters(), 0.1), hooks={"mean": WeightAverage()})


def test_counts_that_stay_on_a_device_give_the_same_weights(monkeypatch):
    monkeypatch.setattr("harness.engine.losses.check_count", lambda count: count)
    task = cases.Weighted()
    model = cases.net()
    batches = [(torch.ones(1, 4), torch.tensor([label])) for label in range(3)]
    weights = loss_weights(task, [(batch, 1 / 3) for batch in batches], World(torch.device("cpu")))
    assert [float(weight) for weight in weights] == pytest.approx([1 / 11, 10 / 11, 0])
    with zero_gradients_if_empty(weights[2], model.parameters()):
        loss = apply_weight(task.loss(model, batches[2]), weights[2])
        loss.backward()
    assert loss == 0 and not any(p.grad.any() for p in model.parameters())


@pytest.mark.parametrize(
    ("name", "is_hooked"),
    [("segmentation", False), ("causal_as_next_token", False), ("class_weights", True)],
)
def test_parameters_are_hooked_only_if_an_empty_micro_batch_could_spoil_them(
    name, is_hooked, monkeypatch
):
    """The last two cases have examples with nothing to count."""
    monkeypatch.setattr("harness.engine.losses.check_count", torch.as_tensor)  # as on a device
    with patch("harness.engine.step.zero_gradients_if_empty", wraps=zero_gradients_if_empty) as spy:
        by_harness(name, "run", micro_batch_size=1)
    assert spy.called == is_hooked
    assert_as_by_hand(name, "run")


def test_a_batch_with_no_target_counts_for_nothing():
    data = [(x, torch.tensor(-100 if i else 1)) for i, (x, _) in enumerate(cases.points())]
    model = cases.net()
    outcome = fit(model, data=data, duration=3)
    assert sorted(column("run", "loss"))[:2] == [0, 0] and outcome.status == "finished"
    alone = nn.functional.cross_entropy(model(data[0][0]), data[0][1])
    assert outcome.metrics["val_loss"] == pytest.approx(alone.item())
