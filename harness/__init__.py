"""A PyTorch training harness built around the learning-rate schedule.

Importing it is quick: torch is loaded only by the names that need it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from harness.engine.hook import Hook
from harness.engine.task import Task
from harness.engine.trainer import Trainer
from harness.errors import InputError

if TYPE_CHECKING:
    from harness.advice.forecast.forecaster import Forecast, Forecaster
    from harness.api import fit, load_model
    from harness.commands import SweepTable, TrainResult, check, sweep, train, tune
    from harness.engine.loop import Engine
    from harness.optim.extra import ExtraOptimizer
    from harness.run.check import CheckResult
    from harness.scheduled_lr import ScheduledLR
    from harness.store.schema import Result
    from harness.tuning.outcome import TuneResult

__all__ = [
    "CheckResult",
    "Engine",
    "ExtraOptimizer",
    "Forecast",
    "Forecaster",
    "Hook",
    "InputError",
    "Result",
    "ScheduledLR",
    "SweepTable",
    "Task",
    "TrainResult",
    "Trainer",
    "TuneResult",
    "check",
    "fit",
    "load_model",
    "sweep",
    "train",
    "tune",
]

_MODULE_OF = {
    "CheckResult": "harness.run.check",
    "Engine": "harness.engine.loop",
    "ExtraOptimizer": "harness.optim.extra",
    "Forecast": "harness.advice.forecast.forecaster",
    "Forecaster": "harness.advice.forecast.forecaster",
    "Result": "harness.store.schema",
    "ScheduledLR": "harness.scheduled_lr",
    "SweepTable": "harness.commands",
    "TrainResult": "harness.commands",
    "TuneResult": "harness.tuning.outcome",
    "check": "harness.commands",
    "fit": "harness.api",
    "load_model": "harness.api",
    "sweep": "harness.commands",
    "train": "harness.commands",
    "tune": "harness.commands",
}


def __getattr__(name: str) -> Any:
    """Import a name that needs torch when it is first used."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)
