"""The tasks that configs name."""

from harness.tasks.classification import Classification
from harness.tasks.next_token import NextToken
from harness.tasks.own_loss import OwnLoss
from harness.tasks.regression import Regression

__all__ = ["Classification", "NextToken", "OwnLoss", "Regression"]
