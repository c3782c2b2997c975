"""Schedules, and runs that use them, against values worked out from the formulas."""

from functools import partial

import pytest
import torch

from harness import schedules as s
from tests.support import column, hook
from tests.user_code import Halving, Harmonic

SEQUENTIAL = partial(
    torch.optim.lr_scheduler.SequentialLR,
    schedulers=[
        partial(torch.optim.lr_scheduler.ConstantLR, factor=0.5, total_iters=2),
        partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
    ],
    milestones=[2],
)

# Each schedule is fitted to a run as long as its list, with a peak of 1 and 2 updates an epoch.
TABLES = {
    "chain": (
        s.Chain(
            phases=[
                {"duration": 2, "schedule": s.Constant()},
                {"schedule": s.Linear(), "scale": 0.5},
            ]
        ),
        [1, 1, 0.5, 0.375, 0.25, 0.125],
    ),
    "chain holds past its end": (
        s.Chain(phases=[{"duration": 2, "schedule": s.Linear(final_ratio=0.5)}]),
        [1, 0.75, 0.5, 0.5],
    ),
    "repeat": (s.Repeat(schedule=s.Linear(), period=2, gamma=0.5), [1, 0.5, 0.5, 0.25, 0.25]),
    "product": (
        s.Product(schedules=[s.Linear(), s.Exponential(gamma=0.5)]),
        [1, 0.375, 0.125, 0.03125],
    ),
    "phases": (s.Explicit(phases=[[3, "1ep"], [5, 1]]), [3, 3, 5, 5, 5]),
    "boundaries are rounded, not lengths": (
        s.Explicit(phases=[[1, "25%"], [2, "25%"], [3, "25%"], [4, "25%"]]),
        [1, 1, 2, 3, 3, 4],
    ),
    "rates": (s.Explicit(rates=[3, 1], warmup_steps=2), [1.5, 1, 1]),
    "rates by epoch": (s.Explicit(rates=[3, 1], interval="epoch"), [3, 3, 1, 1, 1]),
    "stretch and peak": (s.Explicit(rates=[4, 2, 1], stretch=True, peak=2), [2, 2, 1, 1, 0.5, 0.5]),
    "step counts from the start": (
        s.Step(step_size=2, gamma=0.5, warmup_steps=4),
        [0.25, 0.5, 0.375, 0.5, 0.25, 0.25],
    ),
    "restarts count after warmup": (
        s.CosineRestarts(period=2, period_mult=2, warmup_steps=2),
        [0.5, 1, 1, 0.5, 1, 0.85355339, 0.5, 0.14644661, 1],
    ),
    "offset includes warmup": (
        s.Linear(warmup_steps=4, decay_steps=2, offset=2),
        [0.75, 1, 1, 0.5, 0, 0],
    ),
    "by epoch": (s.Linear(warmup_steps=2, interval="epoch"), [0.5, 0.5, 1, 1, 1, 1, 0.5, 0.5]),
    "offset by epoch": (s.Exponential(gamma=0.5, interval="epoch", offset=1), [0.5, 0.5, 0.25]),
    "noam without warmup": (s.Noam(warmup_steps=0, dim=4), [0.5, 0.35355339, 0.28867513, 0.25]),
    "noam by peak": (s.Noam(warmup_steps=2, peak=3), [1.5, 3, 2.44948974, 2.12132034]),
    "one cycle with no rise": (
        s.OneCycle(warmup_steps=1, div_factor=2, final_div_factor=5, cycle_momentum=False),
        [1, 0.55, 0.1],
    ),
    "ldm holds past its cycles": (
        s.LDMLinearCycles(warmup_steps=0, cycle_lengths=2, f_min=0.5),
        [1, 0.75, 0.5, 0.5],
    ),
    "ldm for ever": (
        s.LDMLinearCycles(warmup_steps=[2], cycle_lengths=[10**13], f_start=[0], f_min=[1]),
        [0, 0.5, 1, 1],
    ),
    "any letter case": (s.Diffusers(name="Constant_With_WARMUP", warmup_steps=2), [0, 0.5, 1]),
    "ai-toolkit falls back": (
        s.AIToolkit(name="polynomial", params={"num_warmup_steps": 2, "lr_end": 0.5}),
        [0, 0.5, 1, 0.75],
    ),
    "own schedule": (Harmonic(warmup_steps=2), [0.5, 0.5, 1 / 3]),
    "own torch class": (s.Torch(factory=Halving, offset=1), [0.5, 0.25, 0.125]),
    "offset reaches under plateau": (
        s.Plateau(schedule=s.Torch(factory=Halving), offset=2),
        [0.25, 0.125],
    ),
    "nested torch classes": (s.Torch(factory=SEQUENTIAL), [0.5, 0.5, 1, 0.5]),
}


@pytest.mark.parametrize("name", TABLES)
def test_table(name):
    schedule, expected = TABLES[name]
    curve = schedule.bind(len(expected), steps_per_epoch=2)
    assert [curve(k) for k in range(len(expected))] == pytest.approx(expected)


def test_a_cosine_does_not_climb_again():
    assert s.Cosine(decay_steps=10).bind(15, peak=0.1)(14) == 0


@pytest.mark.parametrize("warmup", [20, "2ep", "20%"])
def test_warmup_peaks_at_its_last_update(warmup):
    curve = s.Cosine(warmup_steps=warmup).bind(100, peak=0.1, steps_per_epoch=10)
    assert curve(18) < curve(19) == curve(20) == 0.1
    assert curve(60) == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("beta2", "duration", "warmup"), [(0.999, 12_000, 2000), (0.95, 1000, 40), (0.999, 1000, 200)]
)
def test_automatic_warmup_is_two_over_one_minus_beta2_up_to_a_fifth(cli, beta2, duration, warmup):
    outcome = cli(
        "preview",
        "--csv",
        "out.csv",
        "scheduler=constant",
        "scheduler.warmup_steps=auto",
        f"optimizer.betas=[0.9,{beta2}]",
        f"trainer.duration={duration}",
    )
    assert column(".", "lr", "out.csv").index(0.003) == warmup - 1
    assert ("is cut from 2000" in outcome.err) == (warmup == 200)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_rate_momentum_and_decay_move_together(train, optimizer):
    run = train(
        "run",
        "experiment=rate_momentum_decay",
        f"optimizer={optimizer}",
        "optimizer.lr=0.01",
        hook("Spy"),
    )
    reference_optimizer = torch.optim.SGD([torch.zeros(1)], momentum=0.9)
    reference = torch.optim.lr_scheduler.OneCycleLR(reference_optimizer, 0.01, total_steps=20)
    expected = reference_optimizer.param_groups[0]
    rates = column(run, "default_lr")
    momentums = column(run, "default_momentum")
    for rate, momentum in zip(rates, momentums, strict=True):
        assert rate == pytest.approx(expected["lr"])
        assert momentum == pytest.approx(expected["momentum"])
        reference_optimizer.step()
        reference.step()
    assert column(run, "default_decay")[::10] == pytest.approx([0.001, 0.0055])


def test_groups_head_for_their_own_floors(train):
    run = train(
        "run",
        "optimizer.lr=0.1",
        "scheduler.final_ratio=0.1",
        "scheduler.decay_steps=10",
        hook("Spy"),
        "+optimizer.groups={head:{match:head.*,lr_scale:0.01,weight_decay:0}}",
        "+scheduler@scheduler.fields.weight_decay=linear",
    )
    assert column(run, "default_lr")[::19] == pytest.approx([0.1, 0.01])
    assert column(run, "head_lr")[::19] == pytest.approx([0.001, 0.0001])
    assert column(run, "default_decay")[::10] == pytest.approx([0.01, 0.005])
    assert set(column(run, "head_decay")) == {0}


def test_a_group_can_follow_another_schedule(train):
    run = train(
        "run",
        "scheduler=linear",
        hook("Spy"),
        "+optimizer.groups.head.match=head.*",
        "+scheduler@scheduler.groups.head=constant",
    )
    assert set(column(run, "head_lr")) == set(column(run, "lr_head")) == {0.003}
    assert column(run, "default_lr")[10] == 0.0015


def test_plateau_multiplies_any_schedule(train):
    run = train(
        "run",
        "scheduler=plateau",
        "+scheduler@scheduler.schedule=linear",
        "scheduler.patience=0",
        "optimizer.lr=1.0",
        "optimizer=sgd",
        "trainer.eval_every=5",
        "~task",
        "+task._target_=tests.user_code.Flat",
    )
    assert column(run, "lr")[::5] == pytest.approx([1, 0.75, 0.5 / 2, 0.25 / 4])
