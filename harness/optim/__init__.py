"""The optimizers that come with the harness, and the grouping of a model's parameters."""

from harness.optim.muon import Muon

__all__ = ["Muon"]
