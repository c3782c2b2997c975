"""Fill in the warmup of a run whose rate was logged only every so many updates."""

from __future__ import annotations

from harness.logs.series import Series

_DECIMALS = 6  # of an update, so that rounding does not move the end of a warmup past a whole one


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
    if slope > 0:
        corner = round(steps[top - 1] + (peak - values[top - 1]) / slope, _DECIMALS)
        if steps[top - 1] < corner < steps[top]:
            steps.insert(top, corner)
            values.insert(top, peak)
    return Series(steps, values)
