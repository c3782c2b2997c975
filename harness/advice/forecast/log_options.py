"""What the user may say of other trainers' logs."""

from __future__ import annotations

from dataclasses import dataclass

from harness.logs.columns import Choice


@dataclass(frozen=True)
class LogOptions:
    """What the user says of the logs. Each is the flag of that name."""

    metric: str | None = None
    step_column: str | None = None
    rate_column: str | None = None
    steps_per_epoch: int | None = None

    @property
    def step_choice(self) -> Choice:
        """The choice of the column of steps."""
        return Choice("--step-column", self.step_column)

    @property
    def rate_choice(self) -> Choice:
        """The choice of the column of rates."""
        return Choice("--rate-column", self.rate_column)
