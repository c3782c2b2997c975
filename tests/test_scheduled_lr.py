"""`ScheduledLR`: a schedule as a torch scheduler, in a loop that is not the harness's."""

import json
import pickle
from pathlib import Path

import pytest
import torch

import harness
from harness.schedules import Cosine, Explicit, Linear, Plateau
from tests.zoo import cases


def test_a_default_rate_that_no_group_has_scales_nothing():
    def fresh():
        return torch.optim.AdamW([{"params": [torch.zeros(1)], "lr": 0.01}])

    first = fresh()
    restored = fresh()
    assert harness.ScheduledLR(first, Explicit(rates=[0.002]), 9).get_last_lr() == [0.002]
    restored.load_state_dict(first.state_dict())
    assert harness.ScheduledLR(restored, Cosine(), 9).get_last_lr() == [0.01]


def scheduled(schedule):
    """Return a scheduler of 100 updates, over two groups whose peaks are 0.1 and 0.001."""
    groups = [{"params": [torch.zeros(1)]}, {"params": [torch.zeros(1)], "lr": 0.001}]
    return harness.ScheduledLR(
        torch.optim.SGD(groups, lr=0.1), schedule, "10ep", steps_per_epoch=10
    )


def test_a_schedule_is_a_torch_scheduler_that_can_be_set_to_any_step():
    scheduler = scheduled(Cosine(warmup_steps=20))
    assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    assert scheduler.get_last_lr() == pytest.approx([0.005, 0.00005])
    scheduler.step()
    assert scheduler.optimizer.param_groups[0]["lr"] == pytest.approx(0.01)
    scheduler.set_step(60)
    assert scheduler.get_last_lr() == pytest.approx([0.05, 0.0005])


def test_a_schedulers_state_goes_through_a_json_file():
    first, second = (scheduled(Plateau(schedule=Cosine(), patience=0)) for _ in range(2))
    first.set_step(50)
    first.observe(1)
    first.observe(1)
    first.save("state.json")
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load("state.json")
    assert json.loads(Path("state.json").read_text())["step"] == 50
    assert [group["lr"] for group in second.optimizer.param_groups] == pytest.approx(
        [0.025, 0.00025]
    )


def test_a_scheduler_pickles_with_its_optimizer():
    scheduler = scheduled(Cosine())
    scheduler.set_step(49)
    unpickled = pickle.loads(pickle.dumps(scheduler))
    unpickled.step()
    assert [group["lr"] for group in unpickled.optimizer.param_groups] == pytest.approx(
        [0.05, 0.0005]
    )


def test_plateau_wants_an_accuracy_to_rise_and_is_not_stepped_with_it():
    scheduler = scheduled(Plateau(monitor="val_accuracy", patience=0))
    for accuracy in (0.5, 0.7, 0.9, 0.9):
        scheduler.observe(accuracy)
    assert scheduler.get_last_lr()[0] == 0.05
    with pytest.raises(harness.InputError, match="observe"):
        scheduler.step(1.0)


def test_epochs_ask_for_their_length():
    with pytest.raises(harness.InputError, match="pass steps_per_epoch"):
        harness.ScheduledLR(torch.optim.SGD([torch.zeros(1)]), Cosine(), "10ep")


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("flat", [-1, 0, 1])
def test_plateau_cuts_on_a_flat_metric_of_either_sign(mode, flat):
    scheduler = harness.ScheduledLR(
        torch.optim.SGD([torch.zeros(1)], 0.1), Plateau(patience=0, mode=mode), 9
    )
    scheduler.observe(flat)
    scheduler.observe(flat)
    assert scheduler.get_last_lr() == [0.05]


@pytest.mark.parametrize(
    ("schedule", "updates", "warning"),
    [
        (Plateau(), 14, "has seen no metric"),
        (Linear(), 6, "fitted to 6 updates"),
        (Linear(), 14, ""),
    ],
)
def test_a_schedule_that_another_trainer_misuses_warns(schedule, updates, warning, caplog):
    import transformers

    model = cases.gpt2()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    arguments = transformers.TrainingArguments(
        "out", max_steps=14, use_cpu=True, save_strategy="no", report_to=[]
    )
    optimizers = optimizer, harness.ScheduledLR(optimizer, schedule, updates)
    transformers.Trainer(
        model, arguments, train_dataset=cases.text(), optimizers=optimizers
    ).train()
    messages = [record.message for record in caplog.records if record.name.startswith("harness")]
    assert len(messages) == bool(warning)
    assert warning in "".join(messages)
