"""The hooks that configs name. Importing them doesn't import torch."""

from harness.hooks.averaging import ScheduleFreeWeights, WeightAverage
from harness.hooks.early_stop import EarlyStop
from harness.hooks.progress import Progress
from harness.hooks.tensorboard import TensorBoard

__all__ = ["EarlyStop", "Progress", "ScheduleFreeWeights", "TensorBoard", "WeightAverage"]
