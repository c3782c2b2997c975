"""Properties that hold for whole families of schedules, and agreement with torch's own."""

import math
import pickle
from dataclasses import fields, replace
from functools import cache, partial

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from harness import InputError, ScheduledLR, schedules
from harness.clock import Clock
from harness.config.app import App
from harness.config.plan import Plan
from harness.schedules import Frame
from tests.support import SCHEDULERS, option


@cache
def configured(name):
    """Return the schedule that `scheduler=name` gives."""
    app = App()
    return Plan(app.job(app.compose(option(name))).config).schedule


@pytest.mark.parametrize("name", SCHEDULERS)
@given(
    total=st.sampled_from([1, 2, 3]) | st.integers(1, 120),
    warmup=st.sampled_from([0, 1, 2, 7, 200, "10%"]),
    offset=st.sampled_from([0, 3]),
    interval=st.sampled_from(["step", "epoch"]),
    rng=st.randoms(use_true_random=False),
)
def test_every_curve_is_finite_and_the_same_in_any_order(
    name, total, warmup, offset, interval, rng
):
    schedule = replace(configured(name), warmup_steps=warmup, offset=offset, interval=interval)
    clock = Clock(total, steps_per_epoch=4)
    frame = Frame(clock, peak=0.1, width=64, optimizer={"lr": 0.1, "momentum": 0.9})
    try:
        curve = schedule.curve(frame)
    except InputError as error:
        assert name == "wsd" and "cooldown" in error.cause
        assume(False)
    forwards = [curve(k) for k in range(total + 5)]
    assert all(math.isfinite(rate) and rate >= 0 for rate in forwards)

    unpickled = pickle.loads(pickle.dumps(schedule)).curve(frame)
    order = list(range(total + 5))
    rng.shuffle(order)
    assert [unpickled(k) for k in order] == [forwards[k] for k in order]


@pytest.mark.parametrize(
    "name",
    sorted(set(SCHEDULERS) - {"torch", "explicit", "cifar_explicit", "chain", "repeat", "product"}),
)
def test_an_options_defaults_are_its_classes(name):
    schedule = configured(name)
    defaults = type(schedule)()
    for field in fields(schedule):
        default = getattr(defaults, field.name)
        if isinstance(default, tuple):  # YAML has only lists
            default = list(default)
        assert getattr(schedule, field.name) == default, field.name


@pytest.mark.parametrize(
    "kind", [schedules.Linear, schedules.Cosine, schedules.Polynomial, schedules.Rex]
)
@given(
    warmup=st.integers(0, 30),
    decay=st.integers(0, 30),
    past=st.integers(0, 10**9),
    ratio=st.floats(0, 1),
)
def test_a_decay_holds_its_floor_from_its_end_on(kind, warmup, decay, past, ratio):
    curve = kind(warmup_steps=warmup, decay_steps=decay, final_ratio=ratio).bind(40, peak=0.1)
    assert curve(warmup + decay) == curve(warmup + decay + past) == 0.1 * ratio


@given(
    total=st.integers(1, 200),
    past=st.integers(0, 99),
    shape=st.sampled_from(["linear", "cosine", "sqrt"]),
)
def test_wsd_holds_its_floor_from_the_runs_end_on(total, past, shape):
    assert schedules.WSD(shape=shape, final_ratio=0.5).bind(total)(total + past) == 0.5


@given(
    trace=st.lists(
        st.sampled_from([1.0, 0.995, math.nan]) | st.floats(0, 2), min_size=30, max_size=80
    ),
    mode=st.sampled_from(["min", "max"]),
    patience=st.integers(0, 4),
    cooldown=st.integers(0, 2),
    factor=st.sampled_from([0.1, 0.5, 0.9]),
    floor=st.sampled_from([0, 0.05]),
)
def test_plateau_equals_torchs(trace, mode, patience, cooldown, factor, floor):
    """No metric is below zero, where torch takes a flat one for an improving one."""
    reference_optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    common = {
        "mode": mode,
        "patience": patience,
        "cooldown": cooldown,
        "factor": factor,
        "threshold": 0.01,
    }
    reference = lr_scheduler.ReduceLROnPlateau(reference_optimizer, min_lr=0.3 * floor, **common)
    scheduler = ScheduledLR(optimizer, schedules.Plateau(final_ratio=floor, **common), 100)
    for value in trace:
        reference.step(value)
        scheduler.step()
        scheduler.observe(value)
        expected = reference_optimizer.param_groups[0]["lr"]
        assert optimizer.param_groups[0]["lr"] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("name", "params", "make_reference"),
    [
        (
            "cosine",
            {"total_iters": 7, "eta_min": 0.01},
            partial(lr_scheduler.CosineAnnealingLR, T_max=7, eta_min=0.01),
        ),
        (
            "cosine_with_restarts",
            {"total_iters": 3, "T_mult": 2},
            partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=3, T_mult=2),
        ),
        (
            "constant",
            {"total_iters": 4, "factor": 0.5},
            partial(lr_scheduler.ConstantLR, factor=0.5, total_iters=4),
        ),
        ("linear", {"total_iters": 6}, partial(lr_scheduler.LinearLR, total_iters=6)),
    ],
)
def test_ai_toolkit_follows_torch_past_a_short_length(name, params, make_reference):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    reference = make_reference(optimizer)
    curve = schedules.AIToolkit(name=name, params=params).bind(30, peak=0.1)
    for k in range(30):
        assert curve(k) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-9, abs=1e-15)
        optimizer.step()
        reference.step()
