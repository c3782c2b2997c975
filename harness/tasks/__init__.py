"""The tasks that configs name."""

from harness.tasks.automatic import Automatic
from harness.tasks.classification import Classification
from harness.tasks.next_token import NextToken
from harness.tasks.own_loss import OwnLoss
from harness.tasks.regression import Regression

__all__ = ["Automatic", "Classification", "NextToken", "OwnLoss", "Regression"]
