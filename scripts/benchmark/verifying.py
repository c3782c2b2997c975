"""Time what a run spends on verifying itself. As a module, it is a run that does not."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from unittest.mock import patch

from scripts.benchmark.timing import HARNESS, measure, race
from scripts.benchmark.updates import small_gpt


def verifying(folder: Path, rounds: int) -> None:
    """Time a whole run of the small GPT that saves ten times, without the checks and with them."""
    overrides = [*small_gpt(folder), "trainer.checkpoint_every=10%"]
    contenders = {
        "with no self-checks": partial(measure, "-m", __name__, *overrides),
        "harness": partial(measure, *HARNESS, *overrides),
    }
    race("The small GPT, a whole run", contenders, rounds)


def _train_without_verifying() -> None:
    from harness.cli.main import console
    from harness.system.process import load_torch

    load_torch()  # before anything else imports it, as in a real run
    with (
        patch("torch.load"),  # each checkpoint is loaded again
        patch("harness.checks.probes.check_repeatable", return_value=False),
        patch("harness.checks.unsaved_state.UnsavedState.digests", return_value={}),
    ):
        console()


if __name__ == "__main__":
    _train_without_verifying()
