"""Keep track of which parameters the optimizer holds, as hooks thaw them and add groups."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness.engine.train_state import TrainState
from harness.errors import FullKeyError, join_names

log = logging.getLogger(__name__)

Group = dict[str, Any]
"""One of an optimizer's `param_groups`."""


class ParameterGroups:
    """Sees to it that each parameter that gets a gradient is trained, or is named in a warning."""

    def __init__(
        self,
        optimizer: Optimizer,
        train_state: TrainState,
        pending_groups: Mapping[Tensor, str],
        argument_names: Collection[str],
        foreign: Collection[Tensor] = (),
    ) -> None:
        """
        Args:
            pending_groups: For each frozen parameter, the name of the group that it joins when
                it gets its first gradient.
            argument_names: The arguments of the optimizer's class. They tell a group's settings,
                such as `betas`, from any state that the optimizer keeps in the group.
            foreign: The parameters that are left to the run's other optimizers.
        """
        self.optimizer = optimizer
        self.train_state = train_state
        self.parameters: list[Tensor] = []
        """Every parameter of the model and the task, whether it is trained or not."""
        self.foreign = foreign
        self.owned: list[Tensor] = []
        """Those that are not left to another optimizer."""
        self.not_in_optimizer: dict[str, Tensor] = {}
        self.to_clip: list[Tensor] = []
        """The parameters whose gradients count towards the norm: all but those of a teacher."""
        self.on_change: list[Callable[[], None]] = []
        """Functions to call when groups were added or have other members."""
        self.thaw_log_level = logging.INFO

        self._pending_groups = pending_groups
        self._setting_names = {"lr", "name", *argument_names} - {"params"}
        self._member_ids: list[list[int]] = []
        self._initial_settings: list[Group] = []
        self._warned_of: set[str] = set()
        self._strides: list[tuple[int, ...]] = []
        # Loading adds this default, and a later group must be the same with or without a resume.
        optimizer.defaults.setdefault("differentiable", False)
        self.refresh()

    def refresh(self) -> None:
        """Take note of any groups that hooks have added or changed. It is cheap if none have."""
        if self.optimizer.defaults.get("fused"):
            self._follow_layouts()
        groups = self.optimizer.param_groups
        # `self.parameters` keeps the old members alive, so no new one can have the same id.
        member_ids = [list(map(id, group["params"])) for group in groups]
        if member_ids == self._member_ids:
            return
        self._member_ids = member_ids

        self._name_unknown_parameters()
        named = self.train_state.parameters()
        optimized = {parameter for group in groups for parameter in group["params"]}
        for removed in set(self.optimizer.state).intersection(self.parameters) - optimized:
            del self.optimizer.state[removed]  # torch can't save the state of a non-member
        self.parameters = list(named.values())
        named = {name: p for name, p in named.items() if p not in self.foreign}
        self.owned = list(named.values())
        self.not_in_optimizer = {name: p for name, p in named.items() if p not in optimized}
        # A module that the task holds and the optimizer does not is a teacher.
        teachers = set(self.not_in_optimizer.values()) - set(self.train_state.model.parameters())
        self.to_clip = [parameter for parameter in self.owned if parameter not in teachers]

        for group in groups[len(self._initial_settings) :]:
            self._initial_settings.append(_unscheduled_settings(group))
        for notify in self.on_change:
            notify()

    def add_unfrozen_parameters(self) -> None:
        """Give the optimizer any parameter that has just got its first gradient.

        A parameter that no group waits for is named in a warning instead.
        """
        unfrozen = {}
        for name, parameter in self.not_in_optimizer.items():
            if parameter.grad is not None and name not in self._warned_of:
                unfrozen[name] = parameter
        if not unfrozen:
            return

        joining = {name: p for name, p in unfrozen.items() if p in self._pending_groups}
        self._warn_not_trained([name for name in unfrozen if name not in joining])
        for name, parameter in joining.items():
            self._add_to_pending_group(name, parameter)
        if joining:
            names = join_names(joining)
            log.log(self.thaw_log_level, "thawed, and trained from here on: %s", names)
        self.refresh()

    def warn_unoptimized(self) -> None:
        """Name the parameters that were added to the model during the run, and to no group."""
        known = set(self.parameters)
        named = self.train_state.parameters()
        added = [name for name, p in named.items() if p not in known and p.grad is not None]
        self._warn_not_trained(added)

    def member_names(self) -> list[list[Any]]:
        """Return the names of each group's parameters, with None for one that has no name."""
        names = {parameter: name for name, parameter in self.train_state.parameters().items()}
        members = []
        for group in self.optimizer.param_groups:
            members.append([names.get(parameter) for parameter in group["params"]])
        return members

    def changed_settings(self) -> list[dict[str, Any]]:
        """Return, for each group, the settings that hooks have changed, as [initial, current]."""
        changes = []
        for initial, group in zip(
            self._initial_settings, self.optimizer.param_groups, strict=False
        ):
            changed = {}
            for key, value in _unscheduled_settings(group).items():
                if self._is_setting(key) and key in initial and initial[key] != value:
                    changed[key] = [initial[key], value]
            changes.append(changed)
        return changes

    def load_state(
        self,
        optimizer_state: dict[str, Any],
        member_names: Sequence[Sequence[Any]],
        changed_settings: Sequence[Group],
    ) -> None:
        """Take the groups' members, and the optimizer's moments and counters, from a saved state.

        Settings stay as they are configured now, since a branch may change them. One that a hook
        had changed is restored, unless its configured value has changed too.
        """
        saved_groups = optimizer_state["param_groups"]
        settings = []
        for index, (members, saved) in enumerate(zip(member_names, saved_groups, strict=True)):
            settings.append(self._restore_members(index, members, saved))
        for configured, changed in zip(settings, changed_settings, strict=False):
            for key, (initial, current) in changed.items():
                if configured.get(key) == initial:
                    configured[key] = current

        merged = [saved | kept for saved, kept in zip(saved_groups, settings, strict=True)]
        self.optimizer.load_state_dict({**optimizer_state, "param_groups": merged})

        groups = self.optimizer.param_groups
        for group, saved, configured in zip(groups, saved_groups, settings, strict=True):
            # Loading made copies, and a rate that is a tensor must stay the same object.
            group.update(configured)
            for parameter, index in zip(group["params"], saved["params"], strict=True):
                loaded = self.optimizer.state.get(parameter, {})
                _restore_dtypes(loaded, optimizer_state["state"].get(index, {}))
                _match_layout(loaded, parameter)
        self._member_ids = []  # so that the next `refresh` looks again

    def _follow_layouts(self) -> None:
        """Lay the optimizer's state out anew if a hook has done so with the parameters."""
        strides = list(map(Tensor.stride, self.optimizer.state))
        if strides != self._strides:
            self._strides = strides
            for parameter, state in self.optimizer.state.items():
                _match_layout(state, parameter)

    def _restore_members(self, index: int, members: Sequence[Any], saved: Group) -> Group:
        """Give group number `index` its saved members, and return the settings that it keeps."""
        groups = self.optimizer.param_groups
        if index >= len(groups):
            self.optimizer.add_param_group({"params": self._parameters_named(members)})
            if saved.get("name") != "default":
                return {}  # a hook added this group, so nothing is configured for it
        elif None not in members:
            groups[index]["params"][:] = self._parameters_named(members)

        settings = {}
        for key, value in groups[index].items():
            if self._is_setting(key):
                settings[key] = value
        return settings

    def _is_setting(self, key: str) -> bool:
        """Return whether a group's key is a setting, and not one of the optimizer's counters."""
        return key in self._setting_names or key.endswith("_scale")

    def _parameters_named(self, names: Sequence[Any]) -> list[Tensor]:
        named = self.train_state.parameters()
        for name in names:
            if name not in named:
                cause = f"the checkpoint trains {name}, which is in neither the model nor the task"
                if name.startswith("optimizer."):
                    cause = (
                        "it held a parameter of neither the model nor the task, which a resume "
                        "can't rebuild. A hook that replaces a layer must take the old one's "
                        "parameters out of the optimizer"
                    )
                raise FullKeyError("optimizer", cause)
        return [named[name] for name in names]

    def _name_unknown_parameters(self) -> None:
        """A parameter that only the optimizer holds, such as a hook's, is saved under a number."""
        known = set(self.train_state.parameters().values())
        extra = self.train_state.extra_parameters
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if parameter not in known:
                    extra[f"optimizer.{len(extra)}"] = parameter
                    known.add(parameter)

    def _add_to_pending_group(self, name: str, parameter: Tensor) -> None:
        group_name = self._pending_groups[parameter]
        for group in self.optimizer.param_groups:
            if group.get("name") == group_name:
                group["params"].append(parameter)
                group["members"].append(name)
                return
        new_group = {"name": group_name, "params": [parameter], "members": [name]}
        self.optimizer.add_param_group(new_group)

    def _warn_not_trained(self, names: Sequence[str]) -> None:
        new_names = [name for name in names if name not in self._warned_of]
        if not new_names:
            return
        self._warned_of.update(new_names)
        log.warning(
            "not trained, for the optimizer doesn't hold them, though they get gradients: %s. "
            "Add them to it, or freeze them",
            join_names(new_names),
        )


def _unscheduled_settings(group: Group) -> Group:
    """Return the group's plain settings that no schedule assigns."""
    # A scheduled setting has a scale beside it: `momentum_scale`, or `beta1_scale` for `betas`.
    scheduled = {"lr"}
    for key in group:
        if key.endswith("_scale"):
            scheduled.add(key)
            scheduled.add(key.removesuffix("_scale").rstrip("12"))

    settings: Group = {}
    for key, value in group.items():
        if key in scheduled or key.rstrip("s") in scheduled:
            continue
        if isinstance(value, float):
            settings[key] = float(value)  # NumPy's floats can't be loaded from a checkpoint
        elif isinstance(value, bool | int | tuple):
            settings[key] = value
    return settings


def _restore_dtypes(loaded: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Undo torch's cast of a state to its parameter's type, which rounds half weights' moments."""
    for key, saved_value in saved.items():
        value = loaded.get(key)
        if key == "step" or not (isinstance(saved_value, Tensor) and isinstance(value, Tensor)):
            continue
        if value.dtype != saved_value.dtype:
            loaded[key] = saved_value.to(value.device)


def _match_layout(state: dict[str, Any], parameter: Tensor) -> None:
    """Lay a parameter's state out in memory as the parameter is, which a saving run need not have.

    A fused optimizer walks through both as flat memory, so it would pair the wrong elements.
    """
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            continue
        if value.shape == parameter.shape and value.stride() != parameter.stride():
            like_parameter = torch.empty_like(parameter, dtype=value.dtype, device=value.device)
            state[key] = like_parameter.copy_(value)
