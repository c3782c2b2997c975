"""A run's logs keep their steps, in whichever way a spreadsheet has formatted the numbers."""

from pathlib import Path

import pytest

from harness.store.tables import EVALS


@pytest.mark.parametrize(
    ("content", "steps"),
    [
        ("step,epoch,val_loss\n50.000,0.000,2.500\n1000.000,1.000,1.250\n", [50, 1000]),
        ("step;epoch;val_loss\n50,000;0,000;2,500\n1000,000;1,000;1,250\n", [50, 1000]),
        ("step;epoch;val_loss\n50.000;0;2,5\n1.000.000;1;1,25\n", [50_000, 1_000_000]),
        ('step,epoch,val_loss\n50,0,2.5\n"1,000",1,1.25\n', [50, 1000]),
        ("step;epoch;val_loss\n50;0;2.5\n1.000;1;1.25\n", [50, 1000]),
    ],
)
def test_three_zeros_after_a_mark_are_decimals_if_the_first_row_shows_it(content, steps):
    Path("evals.csv").write_text(content)
    assert list(EVALS.rows(Path())) == [
        {"step": steps[0], "epoch": 0, "val_loss": 2.5},
        {"step": steps[1], "epoch": 1, "val_loss": 1.25},
    ]
