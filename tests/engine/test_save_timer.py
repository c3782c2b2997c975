"""Timed saves, on a clock that only updates and saves move."""

import math
from types import SimpleNamespace

import pytest

import harness
from harness.engine.save_timer import SaveTimer

CLOCK = SimpleNamespace(now=0.0, saves=[])


class TakesTime(harness.Hook):
    """An update takes a minute, and a save `seconds`."""

    def __init__(self, seconds):
        self.seconds = seconds

    def on_step_end(self, engine):
        CLOCK.now += 60.1

    def on_save(self, engine, path):
        CLOCK.now += self.seconds
        CLOCK.saves.append(engine.step)


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    CLOCK.now = 0.0
    CLOCK.saves = []
    clock = SimpleNamespace(perf_counter=lambda: CLOCK.now, time=lambda: 1_000_000 + CLOCK.now)
    monkeypatch.setattr("harness.engine.loop.time", clock)
    monkeypatch.setattr("harness.engine.save_timer.time", clock)
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)


@pytest.mark.parametrize(
    ("minutes", "save_seconds", "expected"),
    [
        ("auto", 1, [2, 4, 6, 8, 10, 12, 14, 16, 18, 20]),
        ("auto", 16, [2, 10, 18, 20]),  # 16 s is 3.2% of eight updates and itself
        (5, 100, [5, 10, 15, 20]),
        ("null", 1, [20]),
    ],
)
def test_slow_saves_space_themselves_unless_a_gap_is_stated(train, minutes, save_seconds, expected):
    hook = f"+hooks.slow={{_target_:{__name__}.TakesTime,seconds:{save_seconds}}}"
    train("run", hook, f"trainer.checkpoint_minutes={minutes}", "trainer.eval_every=100%")
    assert CLOCK.saves == expected


def test_a_long_gap_ends_in_time_for_one_save_before_slurms_limit(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", "1003600")
    timer = SaveTimer("auto")
    timer.note_save(120, 420)
    assert timer.due_at == 3600 - 120 - 2 * 300
    timer.note_save(2880, 3180)
    assert timer.due_at == 3180 + 30 * 300

    never = SaveTimer(None)
    never.restart(0)
    assert never.due_at == math.inf


def test_another_word_than_auto_is_refused(train):
    train("run", "trainer.checkpoint_minutes=often", status=2)
    assert "trainer.checkpoint_minutes: must be a number, auto or null" in train.said.err
