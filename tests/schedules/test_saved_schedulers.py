"""What users saved with release 0.1.0 still loads, and goes on with the rates that it gave."""

import json
import pickle
from pathlib import Path

import pytest
import torch

from harness import ScheduledLR
from harness.schedules import Cosine, Linear, OneCycle, Plateau

SAVED = Path(__file__).with_name("saved_by_0_1_0")  # by its make.py
EXPECTED = json.loads((SAVED / "expected.json").read_text())


def same_values(expected):
    """Allow only for the last bits, in which two platforms' cosines may differ."""
    return pytest.approx(expected, rel=1e-14, abs=0)


def continue_on_a_flat_metric(scheduler):
    """Return each group's rate, beta1 and weight decay over the next six updates."""
    values = []
    for _ in range(6):
        scheduler.step()
        scheduler.observe(1.0)
        for group in scheduler.optimizer.param_groups:
            values += [group["lr"], group["betas"][0], group["weight_decay"]]
    return values


def test_pickled_schedules_give_the_same_curves():
    schedules = pickle.loads((SAVED / "schedules.pkl").read_bytes())
    for schedule, (name, rates) in zip(schedules, EXPECTED["curves"].items(), strict=True):
        assert type(schedule).__name__ == name
        curve = schedule.bind(8, peak=0.1, steps_per_epoch=2)
        assert [curve(k) for k in range(8)] == same_values(rates), name


def test_a_pickled_scheduler_continues():
    scheduler = torch.load(SAVED / "scheduler.pt", weights_only=False)
    assert continue_on_a_flat_metric(scheduler) == same_values(EXPECTED["continued"])


@pytest.mark.parametrize("optimizer_is_loaded_first", [True, False])
def test_saved_state_dicts_continue(optimizer_is_loaded_first):
    states = torch.load(SAVED / "state_dicts.pt", weights_only=True)
    groups = [
        {"params": [torch.zeros(1)], "lr": 0.1},
        {"params": [torch.zeros(1)], "lr": 0.01, "weight_decay": 0.005, "name": "head"},
    ]
    optimizer = torch.optim.AdamW(groups)
    schedule = Plateau(
        schedule=OneCycle(),
        patience=1,
        groups={"head": Linear()},
        fields={"weight_decay": Cosine()},
    )
    if optimizer_is_loaded_first:
        optimizer.load_state_dict(states["optimizer"])
    scheduler = ScheduledLR(optimizer, schedule, "4ep", steps_per_epoch=4)
    if not optimizer_is_loaded_first:
        optimizer.load_state_dict(states["optimizer"])
    scheduler.load_state_dict(states["scheduler"])

    assert scheduler.state_dict() == states["scheduler"]
    assert continue_on_a_flat_metric(scheduler) == same_values(EXPECTED["continued"])
