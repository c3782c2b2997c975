"""torch's Muon for the hidden matrices, and AdamW for the rest, as one optimizer."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import join_names
from harness.optim.groups import matches
from harness.optim.layers import heads

log = logging.getLogger(__name__)

_SETTINGS = ("lr", "weight_decay", "momentum", "betas")


class Muon(torch.optim.Optimizer):
    """Muon takes the 2-D parameters, except embeddings, heads and those that fit `adamw_match`.

    Its update is scaled to AdamW's size (`match_rms_adamw`), so one rate and schedule serve both.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 3e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        betas: Sequence[float] = (0.9, 0.999),
        adamw_match: Sequence[str] = ("*embed*", "head.*"),
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas}
        super().__init__(params, defaults)
        self._adamw_match = adamw_match
        self._by_type: set[Tensor] = set()
        self._names: dict[Tensor, str] = {}
        self._inner: list[tuple[int, torch.optim.Optimizer]] = []
        self._sizes: list[int] = []

    def split_by_type(self, model: nn.Module) -> None:
        """Leave the model's embeddings and output layer to AdamW, whatever they are called."""
        layers = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        self._by_type = {p for layer in (*layers, *heads(model)) for p in layer.parameters()}
        self._names, self._sizes = {p: name for name, p in model.named_parameters()}, []
        named = [pair for group in self.param_groups for pair in self._members(group)]
        matrices = [(name, self._is_hidden(name, p)) for name, p in named if p.ndim == 2]
        log.info(
            "Muon takes %s. AdamW takes %s and whatever is not 2-D",
            *(
                join_names(n for n, own in matrices if own == way) or "no matrix"
                for way in (True, False)
            ),
        )

    def misplaced(self) -> list[str]:
        """The parameters that only their loaded state keeps with Muon."""
        with_muon = (p for p, state in self.state.items() if "momentum_buffer" in state)
        return [self._names[p] for p in with_muon if p in self._by_type]

    def _members(self, group: dict[str, Any]) -> list[tuple[str, Tensor]]:
        params = group["params"]
        names = group.get("members") or group.get("param_names")
        return list(zip(names or (self._names.get(p, "") for p in params), params, strict=True))

    def _is_hidden(self, name: str, parameter: Tensor) -> bool:
        if state := self.state.get(parameter):  # a run goes on as it began
            return "momentum_buffer" in state
        is_excepted = parameter in self._by_type or matches(name, self._adamw_match)
        return parameter.ndim == 2 and not is_excepted

    def _split(self) -> None:
        self._inner = []
        for i, group in enumerate(self.param_groups):
            members = [(p, self._is_hidden(name, p)) for name, p in self._members(group)]
            if matrices := [p for p, hidden in members if hidden]:
                self._inner.append((i, torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")))
            if others := [p for p, hidden in members if not hidden]:
                self._inner.append((i, torch.optim.AdamW(others, fused=True)))

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        if (sizes := [len(group["params"]) for group in self.param_groups]) != self._sizes:
            self._sizes = sizes
            self._split()
        for i, inner in self._inner:
            # The state and the settings live here, where checkpoints and schedules find them.
            inner.state, own = self.state, inner.param_groups[0]
            own.update({key: self.param_groups[i][key] for key in _SETTINGS if key in own})
            inner.step()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._sizes = []
        for parameter, state in self.state.items():
            if "step" in state:  # fused AdamW wants its counter beside the parameter
                state["step"] = state["step"].to(parameter.device)
