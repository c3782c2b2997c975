"""What is known of the rates that Lightning's LearningRateMonitor logs, in a table or as events.

Its step is the update's number, counted from 0.
"""

from __future__ import annotations

from harness.logs.series import Series
from harness.logs.table import Column, Log


def is_monitored_rate(log: Log, rates: Column, counter: Column) -> bool:
    """Return whether Lightning logged this rate, which it names like `lr-AdamW`."""
    if log.format == "json" or log.guesses_steps or log.has_only(2):
        return False
    return rates.name.startswith("lr-") and counter.name == "step"


def is_set_by_epoch(monitored: Series) -> bool:
    """Return whether each rate holds until the next row.

    Lightning logs update 0 only if it logs every update, or the rate that each epoch begins with.
    """
    return monitored.at[0] == 0
