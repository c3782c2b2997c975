"""The hooks that come with the harness, as configs name them. Importing them loads no torch."""

from harness.hooks.averaging import ScheduleFreeWeights, WeightAverage
from harness.hooks.early_stop import EarlyStop
from harness.hooks.mlflow import MLflow
from harness.hooks.progress import Progress
from harness.hooks.spike_guard import SpikeGuard
from harness.hooks.tensorboard import TensorBoard
from harness.hooks.thaw import Thaw
from harness.hooks.wandb import WandB

__all__ = [
    "EarlyStop",
    "MLflow",
    "Progress",
    "ScheduleFreeWeights",
    "SpikeGuard",
    "TensorBoard",
    "Thaw",
    "WandB",
    "WeightAverage",
]
