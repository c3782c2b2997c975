"""Fill in the warmup of a run whose rate was logged only every so many updates."""

from __future__ import annotations

from harness.logs.series import Series


def with_whole_warmup(rates: Series) -> Series:
    """Add the two ends of the warmup, if the log begins after update 0 with a rate that rises.

    The warmup is taken to start from 0. Its end mostly falls between two rows, and is put where its
    line reaches the highest logged rate.
    """
    begins_in_warmup = rates.at[0] > 0 and len(rates.at) > 1 and rates.values[1] > rates.values[0]
    if not begins_in_warmup:
        return rates
    steps = [0, *rates.at]
    values = [0.0, *rates.values]

    peak = max(values)
    top = values.index(peak)
    slope = (values[top - 1] - values[top - 2]) / (steps[top - 1] - steps[top - 2])
    updates_between = steps[top] - steps[top - 1]
    if slope * updates_between > peak - values[top - 1]:
        updates_to_peak = round((peak - values[top - 1]) / slope)
        if 0 < updates_to_peak < updates_between:
            steps.insert(top, steps[top - 1] + updates_to_peak)
            values.insert(top, peak)
    return Series(steps, values)
