"""A run before it is built. Whatever can be refused without torch is, before it loads."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from harness.clock import Clock
from harness.clock.batches import BatchSchedule, Segment
from harness.config.instantiate import instantiate_as, locate_target
from harness.config.other_frameworks import refuse_foreign
from harness.config.suggestions import unknown_key
from harness.data.source import Source
from harness.engine.hook import Hook
from harness.engine.task import Task
from harness.engine.trainer import Intervals, Trainer
from harness.errors import (
    InputError,
    as_input_error,
    check_bool,
    check_choice,
    check_float,
    check_int,
    prefix_keys,
)
from harness.hooks.scheduler import Scheduler
from harness.monitor import Monitor
from harness.schedules import Frame, Noam, Plateau, Schedule
from harness.schedules.fields import numeric_fields, peaks
from harness.store.schema import Config, DataInfo
from harness.store.settings import flatten, is_location

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from harness.engine.train_state import TrainState
    from harness.models.pretrained import Pretrained

T = TypeVar("T")

SWEEP_DEFAULTS = {
    "share_prefixes": True,
    "rank_by": "last",
    "tune": None,
    "halving": None,
    "pilots": None,
}
_OPTIONAL = (
    "task.scores",
    "task.class_weights",
    "data.val_limit",
    "data.val_path",
    "data.extra_val",
    "data.batch_ramp",
    "scheduler.cooldown_start",
    "scheduler.interpolate",
)
"""Not passed when null, since a user's class under the same option need not take them."""


class Plan:
    """A run's settings, and the way to each of its objects: from the config, or as given."""

    def __init__(
        self,
        config: Config,
        units: Clock | None = None,
        set_by_user: Collection[str] = (),
        given: Mapping[str, Any] | None = None,
    ) -> None:
        """`units` stands in for the data's size, which is otherwise looked up when first needed.

        `set_by_user` are the keys that a schedule may not override. `given` are the objects passed
        to `fit`, by section: the config then only describes them.
        """
        self.config, self.given = config, given or {}
        self._units, self.set_by_user = units, set_by_user
        if not given:
            _check_sections(config)
        self.seed = check_int("seed", config.get("seed"), 0, 2**63)
        self.trainer: Trainer = self.given.get("trainer") or instantiate_as(
            Trainer, {**config["trainer"], "_target_": "harness.Trainer"}, "trainer"
        )

    def _part(self, key: str, kind: type[T], **offered: Any) -> T:
        if self.given:
            return cast(T, self.given[key])
        items = self.config[key].items()
        node = {k: v for k, v in items if v is not None or f"{key}.{k}" not in _OPTIONAL}
        return instantiate_as(kind, node, key, **offered)

    @cached_property
    def schedule(self) -> Schedule:
        return self._part("scheduler", Schedule)

    @cached_property
    def source(self) -> Source:
        if not self.given and any(k.endswith("._target_") for k, _ in flatten(self.config["data"])):
            from harness.engine.randomness import reseed

            reseed("data")  # a user's dataset may draw random numbers as it is built
        return self._part("data", Source)

    @cached_property
    def units(self) -> Clock:
        if not (units := self._units):
            source = self.source
            with as_input_error("data"):
                units = source.units()
        legs = tuple(Segment(*leg) for leg in self.parent.get("legs") or ())
        return dataclasses.replace(
            units, since=self.branch_step if legs else 0, past=BatchSchedule(legs) if legs else None
        )

    @property
    def parent(self) -> Config:
        """What a branch records of the run that it left. Empty for any other run."""
        return self.config.get("parent") or {}

    @property
    def branch_step(self) -> int:
        return int(self.parent.get("step", 0))

    @cached_property
    def intervals(self) -> Intervals:
        units = self.units
        with prefix_keys("trainer"):
            return self.trainer.intervals(units)

    @cached_property
    def frame(self) -> Frame:
        if self.given:
            fields, width = peaks(self.given["optimizer"]), None
        else:
            fields, width = _numbers(self.config["optimizer"]), self.config["model"].get("width")
        clock = self.units.with_duration("trainer.duration", self.trainer.duration)
        width = None if width is None else check_int("model.width", width)
        return Frame(clock, fields.get("lr", 1.0), width=width, optimizer=fields)

    @cached_property
    def _fitted(self) -> Scheduler:
        """Fitting can be slow: a torch class is replayed, and a rates file is read."""
        schedule, frame = self.schedule, self.frame
        with as_input_error("scheduler"):
            return Scheduler(schedule, frame)

    def scheduler(self) -> Scheduler:
        """A fresh scheduler."""
        scheduler = copy.copy(self._fitted)
        curve, fields = scheduler.curve, self.frame.optimizer
        if "lr" not in fields and not curve.absolute:
            raise InputError("optimizer.lr", "is required: it is this schedule's peak")
        if "lr" in fields and curve.absolute and "optimizer.lr" in self.set_by_user:
            own = (
                "scheduler.base_lr or scheduler.peak"
                if isinstance(self.schedule, Noam)
                else "scheduler.peak"
            )
            instead = f"Set {own}" if hasattr(self.schedule, "peak") else "Change those"
            raise InputError(
                "optimizer.lr",
                "has no effect, since this schedule states its own rates. "
                f"{instead}, and leave optimizer.lr unset or null",
            )
        for name in curve.fields.keys() - (self.schedule.fields or {}).keys():
            if f"optimizer.{name}" in self.set_by_user:
                raise InputError(
                    f"optimizer.{name}",
                    "has no effect: the schedule sets it (see its cycle_momentum)",
                )
        if not self.given:
            groups = self.config["optimizer"].get("groups")
            scheduler.check_groups(["default", *(groups if isinstance(groups, Mapping) else ())])
        return scheduler

    def hooks(self) -> dict[str, Hook]:
        if self.given:
            return dict(self.given["hooks"])
        nodes = self.config["hooks"].items()
        return {
            name: instantiate_as(Hook, node, f"hooks.{name}")
            for name, node in nodes
            if node is not None
        }

    def task(self) -> Task:
        return self._part("task", Task)

    def pretrained(self, kept: Path | None) -> Pretrained | None:
        """The model's option, if it is one that starts from published weights.

        `kept` is the `base/` folder of a run whose saved weights are about to be loaded.
        """
        node = self.config.get("model", {})
        if not str(node.get("_target_")).startswith("harness.models."):
            return None
        from harness.models import from_torchvision
        from harness.models.pretrained import Pretrained

        kind = locate_target(node, "model")
        if kind is from_torchvision and node.get("pretrained"):
            node = node | {"_target_": "harness.models.torchvision.Torchvision"}
        elif not (isinstance(kind, type) and issubclass(kind, Pretrained)):
            return None
        option = instantiate_as(Pretrained, node, "model")
        option.kept = kept
        return option

    def model(self, info: DataInfo, pretrained: Pretrained | None) -> nn.Module:
        from torch import nn

        if pretrained:
            with as_input_error("model"):
                return pretrained.build(info)
        offered = {"input_shape": info.input_shape, "num_classes": info.num_classes}
        return self._part("model", nn.Module, **offered)

    def optimizer(self, train_state: TrainState) -> tuple[Optimizer, Mapping[Tensor, str]]:
        """It, and the group that each frozen parameter will join. The user's own takes in none."""
        from harness.config.optimizer import build_optimizer

        if self.given:
            return self.given["optimizer"], {}
        return build_optimizer(self.config["optimizer"], train_state)

    def monitor(self, task: Task) -> Monitor:
        stated = [self.schedule.stated] if isinstance(self.schedule, Plateau) else []
        own = self.trainer.monitor or task.monitor
        return Monitor.parse("trainer.monitor", own, [task.monitor, *stated])

    def files(self) -> dict[str, str]:
        """A checksum for each key that names a rates file."""
        return {
            key: hashlib.sha256(Path(file).read_bytes()).hexdigest()[:8]
            for key, file in flatten(self.config["scheduler"], "scheduler")
            if is_location(key) and file is not None and Path(file).is_file()
        }


def with_later_keys(stored: Config) -> Config:
    """With null for the keys that an earlier version lacked, so that an override can set them."""
    later = {f.name: None for f in dataclasses.fields(Trainer) if f.default is None}
    found = stored | {"trainer": later | stored["trainer"]}
    if "sweep" in stored:
        found["sweep"] = SWEEP_DEFAULTS | stored["sweep"]
    if str(stored["data"].get("_target_")).startswith("harness."):
        found["data"] = {"batch_ramp": None} | stored["data"]
    if stored["scheduler"].get("_target_") == "harness.schedules.WSD":
        found["scheduler"] = {"cooldown_start": None} | stored["scheduler"]
    return found


def _check_sections(config: Config) -> None:
    for key in ("scheduler", "optimizer", "model", "data", "task"):
        if isinstance(config.get(key), Mapping):
            refuse_foreign(key, config[key])
    if isinstance(config.get("model"), Mapping) and "_target_" not in config["model"]:
        raise InputError(
            "model",
            "has no _target_. A run that harness.fit began is continued by its script, "
            "and opened by harness.load_model(folder, into=model)",
        )
    for key in ("trainer", "scheduler", "optimizer", "model", "data", "task", "hooks", "sweep"):
        if not isinstance(config.get(key), Mapping):
            raise InputError(key, f"must be a mapping of settings, not {config.get(key)!r}")
    for key in config["sweep"].keys() - SWEEP_DEFAULTS.keys():
        raise unknown_key(f"sweep.{key}", [f"sweep.{known}" for known in SWEEP_DEFAULTS])
    check_bool("sweep.share_prefixes", config["sweep"].get("share_prefixes"))
    if config["sweep"].get("halving") is not None:
        check_float("sweep.halving", config["sweep"]["halving"], 1, strict=True)
    check_choice("sweep.rank_by", config["sweep"].get("rank_by"), ("last", "best"))


def _numbers(optimizer: Config) -> dict[str, float]:
    """The section's numeric settings, checked before torch would."""
    for key in ("lr", "momentum", "weight_decay", "eps"):
        if optimizer.get(key) is not None:
            check_float(f"optimizer.{key}", optimizer[key])
    if optimizer.get("layer_decay") is not None:
        check_float("optimizer.layer_decay", optimizer["layer_decay"], 1e-6, 1)
    if (betas := optimizer.get("betas")) is not None:
        if not isinstance(betas, list) or len(betas) < 2:
            raise InputError("optimizer.betas", f"must be a list such as [0.9,0.999], not {betas}")
        for beta in betas:
            check_float("optimizer.betas", beta, 0, 1)
    return numeric_fields({**optimizer, "layer_decay": None})
