"""Optimizers and their parameter groups."""

from harness.optim.muon import Muon

__all__ = ["Muon"]
