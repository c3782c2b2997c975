"""Lengths of time in a run, all of which resolve to one count: completed optimizer updates.

`durations` reads what the user wrote, such as `2ep`, and `clock` converts that to updates. The
conversion is a multiplication unless the batch size or the data changes during the run: `batches`
and `ramp` deal with that case.
"""

from harness.clock.clock import Clock, epochs_from_argument
from harness.clock.durations import Duration, NeedsData, nearest_step, parse, seconds_in

__all__ = [
    "Clock",
    "Duration",
    "NeedsData",
    "epochs_from_argument",
    "nearest_step",
    "parse",
    "seconds_in",
]
