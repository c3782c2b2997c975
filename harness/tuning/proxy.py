"""Carry a peak rate from a small model to a large one."""

from __future__ import annotations

import math

from harness.config.plan import Plan
from harness.errors import join_names
from harness.store.changes import differences
from harness.tuning.inspection import Untrained

LARGEST_MEASURED_RATIO = 64
"""The rule has been tried on models that differ by up to this factor, in parameters."""

_MOST_KEYS_SHOWN = 3


def carry(peak: float, small_parameters: int, large_parameters: int) -> float:
    """Return the large model's peak, which falls as one over the root of the parameters.

    The counts leave out embeddings.
    """
    return peak * math.sqrt(small_parameters / large_parameters)


def doubts(
    proxy: Plan, real: Plan, small: Untrained, large: Untrained, is_pretrained: bool
) -> list[str]:
    """Return each way in which these two runs are unlike those that the rule was measured on."""
    from harness.tasks import NextToken

    reasons = []
    if large.optimizer not in ("AdamW", "Adam"):
        reasons.append(f"the optimizer is {large.optimizer}")
    if not (isinstance(real.task(), NextToken) and large.has_embeddings):
        reasons.append("this is no language model")
    if is_pretrained:
        reasons.append("the model is pretrained")
    ratio = large.body_parameters / small.body_parameters
    if ratio > LARGEST_MEASURED_RATIO:
        reasons.append(f"the model is {ratio:,.0f} times the proxy's size")
    other_keys = []
    for key in differences(real.config, proxy.config):
        if not key.startswith("model."):
            other_keys.append(key)
    if other_keys:
        reasons.append(f"the proxy also differs in {join_names(other_keys, _MOST_KEYS_SHOWN)}")
    return reasons
