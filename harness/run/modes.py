"""The modes that a model starts training in."""

from __future__ import annotations

import logging
from collections.abc import Callable

from torch import Tensor, nn

from harness.engine.modes import evaluating, in_eval, set_modes
from harness.errors import join_names

log = logging.getLogger(__name__)


def start_training(model: nn.Module, loss: Callable[[], Tensor]) -> list[str]:
    """Call `model.train()`, and put back in eval mode the parts that their owner had put there.

    Returns the outermost of those. `loss` computes one on a few examples.
    """
    kept = set(in_eval(model))
    if len(kept) == len([*model.modules()]):
        kept = set()
    for name in _left_by_a_loader(model, loss) if kept else ():
        kept = {own for own in kept if name and own != name and not own.startswith(f"{name}.")}
    model.train()
    set_modes(model, kept | set(in_eval(model)))
    outermost = [
        n for n in in_eval(model) if n in kept and (not n or n.rpartition(".")[0] not in kept)
    ]
    if "" in kept:
        log.warning(
            "the model is in eval mode but for some parts, and stays so. To train it all with "
            "dropout and batch statistics, call its train() first"
        )
    elif outermost:
        log.info("staying in eval mode, as they were left: %s", join_names(outermost))
    return outermost


def _left_by_a_loader(model: nn.Module, loss: Callable[[], Tensor]) -> list[str]:
    """Hugging Face's `from_pretrained` ends with eval(). That is no choice of the owner's, unless
    the part is a teacher, which gets no gradient."""
    loaded = {
        name: module
        for name, module in model.named_modules()
        if vars(module).get("name_or_path") and not module.training
    }
    if "" in loaded or (loaded and hasattr(model, "peft_config")):
        return [""]
    if not any(p.requires_grad for module in loaded.values() for p in module.parameters()):
        return []
    with evaluating(model):
        loss().backward()
    trained = [n for n, m in loaded.items() if any(p.grad is not None for p in m.parameters())]
    model.zero_grad()
    if trained:
        log.info("from_pretrained left %s in eval mode. It trains in train mode", trained[0])
    return trained
