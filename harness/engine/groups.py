"""Which parameters the optimizer holds, as hooks thaw them and add groups."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from harness.engine.train_state import TrainState
from harness.errors import FullKeyError, join_names
from harness.store.schema import State

log = logging.getLogger(__name__)


class Groups:
    """Sees to it that a parameter with a gradient is trained, or named in a warning."""

    def __init__(
        self, optimizer: Optimizer, train_state: TrainState, homes: Mapping[Tensor, str]
    ) -> None:
        """`homes` names the group that each frozen parameter joins with its first gradient."""
        self.optimizer, self.train_state, self.homes = optimizer, train_state, homes
        self.on_new_group: Callable[[], None] = lambda: None
        self.news_level = logging.INFO
        # Loading adds this default, and a later group must be the same with or without a resume.
        optimizer.defaults.setdefault("differentiable", False)
        self._sizes: list[int] = []
        self._named: set[str] = set()
        self._configured: list[dict[str, Any]] = []
        self.refresh()

    def refresh(self) -> None:
        """Take note of the groups that hooks have added or changed."""
        groups = self.optimizer.param_groups
        if (sizes := [len(group["params"]) for group in groups]) == self._sizes:
            return
        self._sizes, known = sizes, set(self.train_state.parameters().values())
        inside = dict.fromkeys(p for group in groups for p in group["params"])
        for parameter in (p for p in inside if p not in known):
            self.train_state.loose[f"optimizer.{len(self.train_state.loose)}"] = parameter
        named = self.train_state.parameters()
        self.parameters = list(named.values())
        self.outside = {name: p for name, p in named.items() if p not in inside}
        teachers = set(self.outside.values()) - set(self.train_state.model.parameters())
        self.clipped = [p for p in self.parameters if p not in teachers]
        self._configured += map(_tunable, groups[len(self._configured) :])
        self.on_new_group()

    def take_in(self) -> None:
        """After a backward pass."""
        new = [n for n, p in self.outside.items() if p.grad is not None and n not in self._named]
        if not new:
            return
        joining = {name: self.outside[name] for name in new if self.outside[name] in self.homes}
        self._warn_of([name for name in new if name not in joining])
        for name, parameter in joining.items():
            home, groups = self.homes[parameter], self.optimizer.param_groups
            if group := next((group for group in groups if group.get("name") == home), None):
                group["params"].append(parameter)
                group["members"].append(name)
            else:
                self.optimizer.add_param_group(
                    {"name": home, "params": [parameter], "members": [name]}
                )
        if joining:
            log.log(self.news_level, "thawed, and trained from here on: %s", join_names(joining))
        self.refresh()

    def look_for_strays(self) -> None:
        """Parameters that were added to the model after the start, and to no group."""
        known = set(self.parameters)
        named = self.train_state.parameters().items()
        self._warn_of([n for n, p in named if p not in known and p.grad is not None])

    @contextmanager
    def ignoring_repeats(self) -> Iterator[None]:
        """A hook that adds a group as it starts would add it again on resume."""
        optimizer: Any = self.optimizer
        add = optimizer.add_param_group

        def add_once(group: dict[str, Any]) -> None:
            given = [group["params"]] if isinstance(group["params"], Tensor) else [*group["params"]]
            tensors = {item[1] if isinstance(item, tuple) else item for item in given}
            if all(tensors != set(own["params"]) for own in optimizer.param_groups):
                add({**group, "params": given})

        optimizer.add_param_group = add_once
        try:
            yield
        finally:
            del optimizer.add_param_group

    def members(self) -> list[list[str | int | None]]:
        self.refresh()
        names = {parameter: name for name, parameter in self.train_state.parameters().items()}
        return [[names.get(p) for p in group["params"]] for group in self.optimizer.param_groups]

    def tuned(self) -> list[dict[str, Any]]:
        """The settings that hooks have changed, each as it was configured and as it is."""
        pairs = zip(self._configured, map(_tunable, self.optimizer.param_groups), strict=False)
        return [
            {k: [old[k], v] for k, v in now.items() if old.get(k, v) != v} for old, now in pairs
        ]

    def load(self, state: State) -> None:
        """Take the members, moments and counters from `state`. Settings stay as configured,
        but for those that a hook had changed from the same value."""
        optimizer, saved, configured = self.optimizer, state.optimizer, []
        for i, (members, old) in enumerate(zip(state.groups, saved["param_groups"], strict=True)):
            if late := i >= len(optimizer.param_groups):
                optimizer.add_param_group({"params": self._found(members)})
            elif None not in members:
                optimizer.param_groups[i]["params"][:] = self._found(members)
            by_a_hook = late and old.get("name") != "default"
            configured.append({} if by_a_hook else _settings(optimizer, optimizer.param_groups[i]))
            if late and state.flags is None:  # format 1 did not record what was frozen
                for parameter in optimizer.param_groups[i]["params"]:
                    parameter.requires_grad_()
        for own, tuned in zip(configured, state.tuned, strict=False):
            own.update({key: now for key, (old, now) in tuned.items() if own.get(key) == old})
        groups = [old | own for old, own in zip(saved["param_groups"], configured, strict=True)]
        optimizer.load_state_dict({**saved, "param_groups": groups})
        for group, old, own in zip(optimizer.param_groups, groups, configured, strict=True):
            group.update(own)  # loading copied them, and a tensor rate must stay the same object
            for parameter, index in zip(group["params"], old["params"], strict=True):
                _keep_precision(optimizer.state.get(parameter, {}), saved["state"].get(index, {}))
        self._sizes = []

    def _found(self, members: Sequence[str | int | None]) -> list[Tensor]:
        """Format 1 gives places in `model.parameters()`, and later ones names."""
        known: dict[Any, Tensor] = dict(enumerate(self.train_state.model.parameters()))
        known |= self.train_state.parameters()
        for member in (member for member in members if member not in known):
            cause = f"the checkpoint trains {member}, which is in neither the model nor the task"
            raise FullKeyError("optimizer", cause)
        return [known[member] for member in members]

    def _warn_of(self, names: Sequence[str]) -> None:
        if names := [name for name in names if name not in self._named]:
            self._named.update(names)
            log.warning(
                "not trained, for the optimizer doesn't hold them, though they get gradients: %s. "
                "Add them to it, or freeze them",
                join_names(names),
            )


def _settings(optimizer: Optimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    keys = {"lr", "name", *inspect.signature(type(optimizer)).parameters} - {"params"}
    return {key: value for key, value in group.items() if key in keys or key.endswith("_scale")}


def _tunable(group: Mapping[str, Any]) -> dict[str, Any]:
    """The plain settings that no schedule assigns."""
    scheduled = {
        "lr",
        *(key.removesuffix("_scale").rstrip("12") for key in group if key.endswith("_scale")),
    }
    return {
        key: float(value) if isinstance(value, float) else value
        for key, value in group.items()
        if isinstance(value, bool | int | float | tuple)
        and not {key, key.rstrip("s")} & scheduled
        and not key.endswith("_scale")
    }


def _keep_precision(loaded: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """torch casts state to its parameter's type, which rounds the moments of half weights."""
    for key, value in saved.items():
        now = loaded.get(key)
        if isinstance(value, Tensor) and isinstance(now, Tensor) and key != "step":
            loaded[key] = now if now.dtype == value.dtype else value.to(now.device)
