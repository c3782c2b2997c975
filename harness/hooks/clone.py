"""Copy a model that is in the middle of training."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor, nn

from harness.system.nested import named_leaves


def clone_model(model: nn.Module, *more: Any) -> tuple[Any, ...]:
    """A deep copy of the model, and of whatever refers to its parameters."""
    # `weight_norm` and pruning leave computed tensors on a module, which deepcopy refuses.
    values = (leaf for module in model.modules() for _, leaf in named_leaves(vars(module), ""))
    computed = {
        id(v): v.detach().clone() for v in values if isinstance(v, Tensor) and not v.is_leaf
    }
    return copy.deepcopy((model, *more), computed)
