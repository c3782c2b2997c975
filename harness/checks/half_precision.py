"""Refuse to train weights that `model.dtype` has put in half precision.

In bfloat16 most updates are too small to change a weight, and in float16 Adam's moments underflow.
A module of the user's own is not looked at: it trains as it is given.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import suppress

from torch import Tensor, nn

from harness.engine.hook import Hook
from harness.errors import InputError, join_names
from harness.hooks import Thaw
from harness.models.pretrained import Pretrained
from harness.optim.groups import matching_parameters

log = logging.getLogger(__name__)


def refuse_half_precision_training(
    model: nn.Module, pretrained: Pretrained, hooks: Iterable[Hook]
) -> None:
    """Refuse if any weight that is trained, or will be thawed, has fewer than 32 bits."""
    thawed = _parameters_to_thaw(model, hooks)
    names = []
    for name, parameter in model.named_parameters():
        is_trained = parameter.requires_grad or parameter in thawed
        if is_trained and parameter.element_size() < 4:
            names.append(name)
    if not names:
        return

    cause = (
        f"{join_names(names, 2)} would be trained in half precision, which loses most of each "
        "update. To compute in half precision, use model.dtype=float32 trainer.precision=bf16"
    )
    if pretrained.trains_in_model_dtype:
        log.warning("this run goes on as it began, but a new one is refused: %s", cause)
        return
    raise InputError("model.dtype", f"is for the weights that LoRA keeps frozen. {cause}")


def _parameters_to_thaw(model: nn.Module, hooks: Iterable[Hook]) -> set[Tensor]:
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    aliases = dict(model.named_parameters(remove_duplicate=False))
    thawed = set()
    for hook in hooks:
        if not (isinstance(hook, Thaw) and hook.match):
            continue
        patterns = [hook.match] if isinstance(hook.match, str) else hook.match
        for pattern in patterns:
            with suppress(InputError):  # the hook itself refuses a pattern that fits nothing
                thawed.update(matching_parameters(str(pattern), names, aliases))
    return thawed
