"""The metric that a run watches, and whether lower or higher values of it are better."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from harness.errors import FullKeyError, InputError, check_choice, suggest

_SUFFIXES_BY_MODE = {
    "min": ("loss", "error", "perplexity"),
    "max": ("accuracy", "_f1", "_auroc", "_precision", "_recall"),
}


@dataclass(frozen=True)
class Monitor:
    """A metric's name and its direction, which a config writes as `val_accuracy:max`."""

    metric: str
    mode: str
    """`min` if lower is better, and `max` if higher is."""

    @classmethod
    def parse(
        cls, key: str, text: str, stated: Iterable[object] = (), otherwise: str | None = None
    ) -> Monitor:
        """Read `metric` or `metric:mode`, or refuse it under the setting `key`.

        If `text` has no mode, the first of these supplies it: another monitor of the same metric
        among `stated`, the ending of the metric's name (`loss` means `min`), and `otherwise`.
        """
        metric, _, written_mode = str(text).partition(":")
        mode = written_mode or _stated_mode(metric, stated) or _implied_mode(metric) or otherwise
        if not mode:
            raise InputError(key, f"which way is better? Write {metric}:min or {metric}:max")
        return cls(metric, check_choice(key, mode, _SUFFIXES_BY_MODE))

    def value_in(self, key: str, metrics: Mapping[str, float]) -> float:
        """Return the metric's value in `metrics`, or refuse the setting `key` if it is missing."""
        if self.metric not in metrics:
            hint = suggest(self.metric, metrics)
            raise FullKeyError(key, f"the task has no metric {self.metric}. {hint}")
        return metrics[self.metric]

    def better(self, value: float, than: float | None, by: float = 0) -> bool:
        """Return whether `value` beats `than` by more than `by`.

        Any finite value beats None, which stands for no value yet. NaN beats nothing.
        """
        sign = 1 if self.mode == "max" else -1
        if than is None:
            return sign * value > -math.inf
        return sign * value > sign * than + by

    def __str__(self) -> str:
        return f"{self.metric}:{self.mode}"


def _stated_mode(metric: str, monitors: Iterable[object]) -> str | None:
    """Return the mode of the first of `monitors` that gives one for `metric`."""
    for monitor in monitors:
        name, _, mode = str(monitor).partition(":")
        if name == metric and mode:
            return mode
    return None


def _implied_mode(metric: str) -> str | None:
    """Return the mode that the ending of a metric's name implies."""
    for mode, suffixes in _SUFFIXES_BY_MODE.items():
        if metric.endswith(suffixes):
            return mode
    return None
