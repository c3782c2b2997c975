"""Learning-rate schedules: frozen dataclasses that import neither torch nor Hydra.

A `Schedule` is a description, such as "a cosine with a 5% warmup". Fitted to a `Frame`, which
describes a run, it gives a `Curve`: the function from the number of an update to its rate.

Users' pickles name each schedule's module, class and fields, so none of those may be renamed.
"""

from harness.schedules.base import Curve, Frame, Schedule
from harness.schedules.compose import Chain, Product, Repeat
from harness.schedules.decays import WSD, Constant, Cosine, CosineRestarts, Linear, Polynomial, Rex
from harness.schedules.explicit import Explicit
from harness.schedules.one_cycle import OneCycle
from harness.schedules.open_ended import Eden, Exponential, InverseSqrt, MultiStep, Noam, Step
from harness.schedules.plateau import Plateau
from harness.schedules.ports.ai_toolkit import AIToolkit
from harness.schedules.ports.diffusers import Diffusers
from harness.schedules.ports.latent_diffusion import LDMCosine, LDMCosineCycles, LDMLinearCycles
from harness.schedules.ports.lerobot import Pi0, VQBeT
from harness.schedules.ports.pydgn import PyDGNCosine
from harness.schedules.replay import Torch

__all__ = [
    "WSD",
    "AIToolkit",
    "Chain",
    "Constant",
    "Cosine",
    "CosineRestarts",
    "Curve",
    "Diffusers",
    "Eden",
    "Explicit",
    "Exponential",
    "Frame",
    "InverseSqrt",
    "LDMCosine",
    "LDMCosineCycles",
    "LDMLinearCycles",
    "Linear",
    "MultiStep",
    "Noam",
    "OneCycle",
    "Pi0",
    "Plateau",
    "Polynomial",
    "Product",
    "PyDGNCosine",
    "Repeat",
    "Rex",
    "Schedule",
    "Step",
    "Torch",
    "VQBeT",
]
