"""A metric, and which way is better."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from harness.errors import FullKeyError, InputError, check_choice, suggest

_BY_NAME = {
    "min": ("loss", "error", "perplexity"),
    "max": ("accuracy", "_f1", "_auroc", "_precision", "_recall"),
}


@dataclass(frozen=True)
class Monitor:
    """Written `val_accuracy:max`."""

    metric: str
    mode: str

    @classmethod
    def parse(
        cls, key: str, text: str, stated: Iterable[object] = (), otherwise: str | None = None
    ) -> Monitor:
        """Without a direction, it takes the first that is `stated` for the metric, or the one that
        its name implies, or else `otherwise`."""
        metric, _, mode = str(text).partition(":")
        others = (str(other).partition(":") for other in stated)
        mode = mode or next((way for name, _, way in others if name == metric and way), "")
        implied = next((way for way, ends in _BY_NAME.items() if metric.endswith(ends)), otherwise)
        if not (mode or implied):
            raise InputError(key, f"which way is better? Write {metric}:min or {metric}:max")
        return cls(metric, check_choice(key, mode or implied, _BY_NAME))

    def among(self, key: str, metrics: Mapping[str, float]) -> float:
        if self.metric not in metrics:
            hint = suggest(self.metric, metrics)
            raise FullKeyError(key, f"the task has no metric {self.metric}. {hint}")
        return metrics[self.metric]

    def better(self, value: float, than: float | None, by: float = 0) -> bool:
        """Strictly better; NaN never is."""
        sign = 1 if self.mode == "max" else -1
        return sign * value > (float("-inf") if than is None else sign * than + by)

    def __str__(self) -> str:
        return f"{self.metric}:{self.mode}"
