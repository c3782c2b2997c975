"""Curves made by running each origin's own code, or from its formula: see `origin` in each case."""

import json
from pathlib import Path

import pytest

from tests.support import SCHEDULERS, TINY, column, hook, option

CASES = [
    json.loads(line) for line in Path(__file__).with_name("curves.jsonl").read_text().splitlines()
]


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


@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_optimizer_steps_with_the_previewed_rate(cli, train, name):
    overrides = [*option(name), "scheduler.warmup_steps=20%"]
    cli("preview", "--csv", "out.csv", *TINY, *overrides)
    run = train("run", *overrides, hook("Spy"))
    assert column(run, "default_lr") == column(run, "lr") == column(".", "lr", "out.csv")
    assert max(column(run, "lr")) > 0
