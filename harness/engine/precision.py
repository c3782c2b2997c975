"""Mixed precision."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch

from harness.engine.trainer import Trainer

_FULL_PRECISION = nullcontext()
_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(trainer: Trainer, device: torch.device) -> AbstractContextManager[Any]:
    """Return the context in which forward passes run at `trainer.precision`."""
    if trainer.precision == "fp32":
        return _FULL_PRECISION
    context = torch.autocast(device.type, _HALF_TYPES[trainer.precision])
    return cast(AbstractContextManager[Any], context)
