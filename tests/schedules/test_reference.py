"""Curves made by running each origin's own code, or from its formula: see `origin` in each case."""

import json
from pathlib import Path

import pytest

from tests.support import SCHEDULERS, TINY, column, hook, option

CURVES_FILE = Path(__file__).with_name("curves.jsonl")
CASES = [json.loads(line) for line in CURVES_FILE.read_text().splitlines()]


def options_to_train():
    """Return the options that have no reference curve, and three that take paths of their own."""
    with_reference = set()
    for case in CASES:
        with_reference.update(name for name in SCHEDULERS if option(name)[0] in case["overrides"])
    # One takes the model's width, one sets the momentum, and one counts epochs.
    return sorted((set(SCHEDULERS) - with_reference) | {"noam", "one_cycle", "pydgn_cosine"})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_preview_gives_the_origins_numbers(cli, case):
    cli(
        "preview",
        "--steps-per-epoch",
        case["steps_per_epoch"],
        "--csv",
        "out.csv",
        *case["overrides"],
    )
    assert column(".", "lr", "out.csv") == pytest.approx(case["lr"], rel=1e-9, abs=1e-15)


@pytest.mark.parametrize("name", options_to_train())
def test_the_optimizer_steps_with_the_previewed_rate(cli, train, name):
    overrides = [*option(name), "scheduler.warmup_steps=20%"]
    cli("preview", "--csv", "out.csv", *TINY, *overrides)
    run = train("run", *overrides, hook("Spy"))
    assert column(run, "default_lr") == column(run, "lr") == column(".", "lr", "out.csv")
    assert max(column(run, "lr")) > 0
