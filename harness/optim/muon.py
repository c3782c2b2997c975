"""torch's Muon for the hidden matrices, and AdamW for the rest, as one optimizer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from harness.optim.groups import matches

_SETTINGS = ("lr", "weight_decay", "momentum", "betas")


class Muon(torch.optim.Optimizer):
    """Muon takes the 2-D parameters, except those whose name fits `adamw_match`.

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
        self._inner: list[tuple[int, torch.optim.Optimizer]] = []
        for i, group in enumerate(self.param_groups):
            names = group.get("members") or group.get("param_names") or [""] * len(group["params"])
            matrices: list[torch.Tensor] = []
            others: list[torch.Tensor] = []
            for name, p in zip(names, group["params"], strict=True):
                (matrices if p.ndim == 2 and not matches(name, adamw_match) else others).append(p)
            if matrices:
                self._inner.append((i, torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")))
            if others:
                self._inner.append((i, torch.optim.AdamW(others, fused=True)))

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for i, inner in self._inner:
            # The state and the settings live here, where checkpoints and schedules find them.
            inner.state, own = self.state, inner.param_groups[0]
            own.update({key: self.param_groups[i][key] for key in _SETTINGS if key in own})
            inner.step()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for parameter, state in self.state.items():
            if "step" in state:  # fused AdamW wants its counter beside the parameter
                state["step"] = state["step"].to(parameter.device)
