"""The learning-rate range test: Smith, arXiv 1506.01186."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from harness.engine.hook import Hook

if TYPE_CHECKING:
    from harness.engine.loop import Engine

_SETTLING = 10
_MARGIN = 10


class UntilDivergence(Hook):
    """Records each rate and loss, and stops the run once the loss has blown up."""

    def __init__(self) -> None:
        self.rates: list[float] = []
        self.losses: list[float] = []

    def on_step_end(self, engine: Engine) -> None:
        loss = statistics.fmean(engine.world.gather(float(engine.record["loss"])))
        if math.isfinite(loss):
            self.rates.append(engine.record["lr"])
            self.losses.append(loss)
        start = statistics.median(self.losses[:_SETTLING] or [0])
        blown_up = len(self.losses) > _SETTLING and min(self.losses[-3:]) > start + abs(start)
        if blown_up or not math.isfinite(loss):
            raise BlownUp


class BlownUp(Exception):
    """Ends the range test."""


def smoothed(losses: Sequence[float], half_width: int) -> list[float]:
    """A centred median, which neither lags nor is thrown by the blow-up at the end."""
    return [
        statistics.median(losses[max(0, i - half_width) : i + half_width + 1])
        for i in range(len(losses))
    ]


def suggest_peak(
    rates: Sequence[float], losses: Sequence[float], smooth: Sequence[float], planned: int
) -> float | str:
    """The suggested peak, or why the curve supports none."""
    if len(losses) < 2 * _SETTLING:
        return "the loss blew up at once. Try a lower --start"
    lowest = smooth.index(min(smooth))
    start, fall = smooth[0], smooth[0] - smooth[lowest]
    noise = statistics.median(
        abs(a - b) for a, b in zip(losses[: lowest + 1], smooth, strict=False)
    )
    if fall <= max(4 * noise, 0.02 * abs(start)):
        return (
            "the loss never fell by more than its noise. Try more "
            "--steps, or another --start and --end"
        )
    # Where the loss bottoms out says more about the test's length than about the rate. Where it
    # leaves the valley again is the highest rate that the model bears.
    rim = smooth[lowest] + 0.1 * fall
    edge = next((i for i in range(lowest, len(smooth)) if smooth[i] > rim), len(smooth) - 1)
    if max(smooth[edge], losses[-1]) <= rim and len(losses) == planned:
        return "the loss never turned up again. Try a higher --end"
    return float(f"{rates[edge] / _MARGIN:.2g}")
