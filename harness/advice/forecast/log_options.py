"""What the user may say of other trainers' logs."""

from __future__ import annotations

from dataclasses import dataclass

from harness.errors import InputError
from harness.logs.columns import Choice

STEP_UNITS = ("updates", "epochs")


@dataclass(frozen=True)
class LogOptions:
    """What the user says of the logs. Each is the flag of that name."""

    metric: str | None = None
    step_column: str | None = None
    rate_column: str | None = None
    steps_per_epoch: int | None = None
    step_unit: str | None = None

    def __post_init__(self) -> None:
        if self.step_unit not in (None, *STEP_UNITS):
            raise InputError("--step-unit", f"must be updates or epochs, not {self.step_unit!r}")
        if self.step_unit == "epochs" and self.steps_per_epoch is None:
            raise InputError("--step-unit", "is epochs, so give --steps-per-epoch N too")

    @property
    def step_choice(self) -> Choice:
        """The choice of the column of steps."""
        return Choice("--step-column", self.step_column)

    @property
    def rate_choice(self) -> Choice:
        """The choice of the column of rates."""
        return Choice("--rate-column", self.rate_column)
