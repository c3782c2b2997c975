"""The tasks that configs name."""

from harness.tasks.own_loss import OwnLoss
from harness.tasks.supervised import Classification, NextToken, Regression

__all__ = ["Classification", "NextToken", "OwnLoss", "Regression"]
