"""One optimizer that runs torch's Muon on the hidden matrices, and AdamW on the rest."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import join_names
from harness.optim.heads import heads

log = logging.getLogger(__name__)

_GROUP_SETTINGS = ("lr", "weight_decay", "momentum", "betas")


class Muon(torch.optim.Optimizer):
    """An optimizer that uses Muon for the hidden 2-D parameters, and AdamW for all the others.

    `params` are the model's named parameters. Embeddings, heads and parameters whose names fit a
    pattern of `adamw_match` go to AdamW even if they are 2-D. `momentum` is Muon's, and `betas` are
    AdamW's. Muon's update is scaled to the size of AdamW's (`match_rms_adamw`), so one `lr`, one
    `weight_decay` and one schedule serve both.

    >>> from harness.models import GPT
    >>> model = GPT(input_shape=(64,), num_classes=256)
    >>> optimizer = Muon(model.named_parameters(), lr=0.003)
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
        self._adamw_patterns = [adamw_match] if isinstance(adamw_match, str) else adamw_match
        # `split_by_type` fills these two in from the model.
        self._embeddings_and_heads: set[Tensor] = set()
        self._parameter_names: dict[Tensor, str] = {}
        # The optimizers that do the work, each with the index of its group.
        self._inner_optimizers: list[tuple[int, torch.optim.Optimizer]] = []
        # The sizes of the groups when those were built. None has them built again.
        self._built_for_sizes: list[int] | None = None

    def split_by_type(self, model: nn.Module) -> None:
        """Leave the model's embeddings and output layer to AdamW, whatever they are called."""
        layers = list(heads(model))
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                layers.append(module)
        self._embeddings_and_heads = set()
        for layer in layers:
            self._embeddings_and_heads.update(layer.parameters())
        self._parameter_names = {parameter: name for name, parameter in model.named_parameters()}
        self._built_for_sizes = None
        self._log_split()

    def misplaced(self) -> list[str]:
        """Return the names of embeddings and heads that use Muon, as their loaded state did."""
        names = []
        for parameter, state in self.state.items():
            if "momentum_buffer" in state and parameter in self._embeddings_and_heads:
                names.append(self._parameter_names[parameter])
        return names

    def step(self, closure: Any = None) -> Any:
        """Update the parameters, and return the closure's loss if there is a closure."""
        loss = closure() if closure else None
        # A group grows when a frozen parameter is thawed.
        group_sizes = [len(group["params"]) for group in self.param_groups]
        if group_sizes != self._built_for_sizes:
            self._built_for_sizes = group_sizes
            self._inner_optimizers = self._build_inner_optimizers()

        for group_index, optimizer in self._inner_optimizers:
            # The state and the settings live here, where checkpoints and schedules find them.
            optimizer.state = self.state
            inner_group = optimizer.param_groups[0]
            for key in _GROUP_SETTINGS:
                if key in inner_group:
                    inner_group[key] = self.param_groups[group_index][key]
            optimizer.step()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a saved state. Each parameter stays with the algorithm that its state is from."""
        super().load_state_dict(state_dict)
        self._built_for_sizes = None
        for parameter, state in self.state.items():
            if "step" in state:  # fused AdamW wants its counter beside the parameter
                state["step"] = state["step"].to(parameter.device)

    def _build_inner_optimizers(self) -> list[tuple[int, torch.optim.Optimizer]]:
        """Return a Muon and an AdamW for each group, where it has parameters for them."""
        optimizers: list[tuple[int, torch.optim.Optimizer]] = []
        for group_index, group in enumerate(self.param_groups):
            muon_parameters = []
            adamw_parameters = []
            for name, parameter in self._named_parameters(group):
                if self._uses_muon(name, parameter):
                    muon_parameters.append(parameter)
                else:
                    adamw_parameters.append(parameter)
            if muon_parameters:
                muon = torch.optim.Muon(muon_parameters, adjust_lr_fn="match_rms_adamw")
                optimizers.append((group_index, muon))
            if adamw_parameters:
                adamw = torch.optim.AdamW(adamw_parameters, fused=True)
                optimizers.append((group_index, adamw))
        return optimizers

    def _named_parameters(self, group: dict[str, Any]) -> Iterable[tuple[str, Tensor]]:
        """Pair a group's parameters with the harness's names, or torch's, or else the model's."""
        parameters = group["params"]
        names = group.get("members") or group.get("param_names")
        if not names:
            names = [self._parameter_names.get(parameter, "") for parameter in parameters]
        return zip(names, parameters, strict=True)

    def _uses_muon(self, name: str, parameter: Tensor) -> bool:
        state = self.state.get(parameter)
        if state:  # a run goes on as it began
            return "momentum_buffer" in state
        if parameter in self._embeddings_and_heads:
            return False
        if any(fnmatchcase(name, str(pattern)) for pattern in self._adamw_patterns):
            return False
        return parameter.ndim == 2

    def _log_split(self) -> None:
        muon_matrices = []
        adamw_matrices = []
        for group in self.param_groups:
            for name, parameter in self._named_parameters(group):
                if parameter.ndim != 2:
                    continue
                if self._uses_muon(name, parameter):
                    muon_matrices.append(name)
                else:
                    adamw_matrices.append(name)
        log.info(
            "Muon takes %s. AdamW takes %s and whatever is not 2-D",
            join_names(muon_matrices) or "no matrix",
            join_names(adamw_matrices) or "no matrix",
        )
