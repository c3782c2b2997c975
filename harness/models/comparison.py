"""Compare a run's model with the one that its library opens from an export."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import InputError, describe_error, join_names

log = logging.getLogger(__name__)

# The gap between two outputs that rounding can explain, as a share of the largest output.
_ROUNDING = 1e-3
_ROUNDING_IN_HALF_PRECISION = 3e-2


class ExportMismatch(InputError):
    """What was exported would open as another model than the run's. `cause` says how."""

    def __init__(self, cause: str) -> None:
        super().__init__("", cause)


class ExpectedOutputs:
    """What a model gives for a made-up input, which its export must give too.

    The input is made up so that an export needs none of the run's data. It is small, and can't
    reach every weight, so `check_weights` goes with it.
    """

    def __init__(self, model: nn.Module, forward: Callable[[Any], Tensor]) -> None:
        """`forward` calls a model on that input, and returns its outputs."""
        self._forward = forward
        has_half_weights = any(weight.element_size() < 4 for weight in model.parameters())
        self._tolerance = _ROUNDING_IN_HALF_PRECISION if has_half_weights else _ROUNDING
        self._outputs: Tensor | None = None
        try:
            self._outputs = self._outputs_of(model)
        except Exception as error:  # a model may need more than tokens or an image
            log.warning(
                "the model fails on a made-up input, so only the export's weights are checked: %s",
                describe_error(error),
            )

    def check(self, opened: nn.Module) -> None:
        """Raise an `ExportMismatch` if the outputs of `opened` differ by more than rounding."""
        expected = self._outputs
        if expected is None:
            return
        try:
            outputs = self._outputs_of(opened)
        except Exception as error:
            raise ExportMismatch(f"it fails when it is called ({describe_error(error)})") from error
        if outputs.shape != expected.shape:
            shapes = f"{tuple(outputs.shape)}, and the run's {tuple(expected.shape)}"
            raise ExportMismatch(f"its outputs have the shape {shapes}")

        largest = float(expected.nan_to_num(nan=0, posinf=0, neginf=0).abs().max())
        allowed_gap = self._tolerance * largest
        if not torch.allclose(outputs, expected, rtol=0, atol=allowed_gap, equal_nan=True):
            gap = float((outputs - expected).abs().max())
            raise ExportMismatch(f"its outputs differ from the run's by up to {gap:.3g}")

    def _outputs_of(self, model: nn.Module) -> Tensor:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            # The input, and any noise that a model draws in eval mode, are the same each time.
            torch.default_generator.manual_seed(0)
            return self._forward(model.eval()).float()


def check_weights(opened: nn.Module, model: nn.Module) -> None:
    """Raise an `ExportMismatch` unless `opened` has the weights of `model`, and no others."""
    weights = opened.state_dict()
    expected = model.state_dict()
    differing = []
    for name in expected | weights:
        # peft keeps a layer that it has replaced. That is never used, and may be random.
        if ".original_module." in name:
            continue
        if not _have_same_values(weights.get(name), expected.get(name)):
            differing.append(name)
    if differing:
        raise ExportMismatch(f"it has other weights than the run, in {join_names(differing)}")


def _have_same_values(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    is_same = (first == second) | (first.isnan() & second.isnan())
    return bool(is_same.all())
