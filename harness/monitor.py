"""A metric, and which way is better."""

from __future__ import annotations

from dataclasses import dataclass

from harness.errors import InputError, one_of

_BY_NAME = {"min": ("loss", "error", "perplexity"), "max": ("accuracy",)}


@dataclass(frozen=True)
class Monitor:
    """Written `val_accuracy:max`."""

    metric: str
    mode: str

    @classmethod
    def parse(cls, key: str, text: str, otherwise: str | None = None) -> Monitor:
        """Without a direction, it takes the one that the name implies, or else `otherwise`."""
        metric, _, mode = str(text).partition(":")
        implied = next((way for way, ends in _BY_NAME.items() if metric.endswith(ends)), otherwise)
        if not (mode or implied):
            raise InputError(key, f"which way is better? Write {metric}:min or {metric}:max")
        return cls(metric, one_of(key, mode or implied, _BY_NAME))

    def better(self, value: float, than: float | None, by: float = 0) -> bool:
        """Strictly better; NaN never is."""
        sign = 1 if self.mode == "max" else -1
        return sign * value > (float("-inf") if than is None else sign * than + by)

    def __str__(self) -> str:
        return f"{self.metric}:{self.mode}"
