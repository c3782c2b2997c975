"""From a resolved config to objects. Whatever can be refused without torch is, before it loads."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from harness.clock import Clock
from harness.data.source import Source
from harness.engine.hook import Hook
from harness.engine.protocols import Task
from harness.engine.trainer import Timetable, Trainer
from harness.errors import InputError, flag, number, one_of, whole, within
from harness.hooks import EarlyStop
from harness.hooks.scheduler import Scheduler
from harness.instantiate import blamed_on, instantiate, parameters, target
from harness.runs.folder import Config
from harness.runs.settings import flatten, is_location
from harness.schedules import Frame, Noam, Schedule
from harness.schedules.fields import numeric_fields
from harness.spellings import unknown_key

if TYPE_CHECKING:
    import torch
    from torch import nn

    from harness.engine.world import World
    from harness.parts import Parts

T = TypeVar("T")

_SWEEP_KEYS = ("share_prefixes", "rank_by", "tune")


def _built(kind: type[T], node: Any, key: str, *args: Any, **offered: Any) -> T:
    made = instantiate(node, key, *args, **offered)
    if not isinstance(made, kind):
        raise InputError(
            f"{key}._target_", f"must give a {kind.__name__}, not a {type(made).__name__}"
        )
    return made


class Plan:
    """The parts of a config that need no torch: lengths, the data's size and the schedule."""

    def __init__(self, config: Config, units: Clock | None = None) -> None:
        """`units` stands in for the data's size, which is otherwise looked up when first needed."""
        if isinstance(config.get("model"), Mapping) and "_target_" not in config["model"]:
            raise InputError(
                "model",
                "has no _target_. A run that harness.fit began is continued by its script, "
                "and opened by harness.load_model(folder, into=model)",
            )
        for key in ("trainer", "scheduler", "optimizer", "model", "data", "task", "hooks", "sweep"):
            if not isinstance(config.get(key), Mapping):
                raise InputError(key, f"must be a mapping of settings, not {config.get(key)!r}")
        self.config, self._units = config, units
        self.seed = whole("seed", config.get("seed"), 0, 2**63)
        self.trainer = _built(
            Trainer, {**config["trainer"], "_target_": "harness.Trainer"}, "trainer"
        )
        self.schedule = _built(Schedule, config["scheduler"], "scheduler")
        for key in config["sweep"].keys() - set(_SWEEP_KEYS):
            raise unknown_key(f"sweep.{key}", [f"sweep.{known}" for known in _SWEEP_KEYS])
        flag("sweep.share_prefixes", config["sweep"].get("share_prefixes"))
        one_of("sweep.rank_by", config["sweep"].get("rank_by"), ("last", "best"))

    @cached_property
    def source(self) -> Source:
        if any(key.endswith("._target_") for key, _ in flatten(self.config["data"])):
            from harness.engine.randomness import reseed

            reseed("data")  # a user's dataset may draw random numbers as it is built
        return _built(Source, self.config["data"], "data")

    @cached_property
    def units(self) -> Clock:
        if self._units:
            return self._units
        source = self.source
        with blamed_on("data"):
            return source.units()

    @cached_property
    def timetable(self) -> Timetable:
        units = self.units
        with within("trainer"):
            return self.trainer.timetable(units)

    @cached_property
    def frame(self) -> Frame:
        optimizer, width = self.config["optimizer"], self.config["model"].get("width")
        for key in ("lr", "momentum", "weight_decay", "eps"):
            if optimizer.get(key) is not None:
                number(f"optimizer.{key}", optimizer[key])
        if (betas := optimizer.get("betas")) is not None:
            if not isinstance(betas, list) or len(betas) < 2:
                raise InputError(
                    "optimizer.betas", f"must be a list such as [0.9,0.999], not {betas}"
                )
            for beta in betas:
                number("optimizer.betas", beta, 0, 1)
        fields = numeric_fields(optimizer)
        clock = self.units.lasting("trainer.duration", self.trainer.duration)
        width = None if width is None else whole("model.width", width)
        return Frame(clock, fields.get("lr", 1.0), width=width, optimizer=fields)

    @cached_property
    def _fitted(self) -> Scheduler:
        """Fitting can be slow: a torch class is replayed, and a rates file is read."""
        frame = self.frame
        with blamed_on("scheduler"):
            return Scheduler(self.schedule, frame)

    def scheduler(self, chosen: Collection[str] = ()) -> Scheduler:
        """A fresh scheduler. `chosen` are the keys the user set, which it may not override."""
        scheduler = copy.copy(self._fitted)
        curve, fields = scheduler.curve, self.frame.optimizer
        if "lr" not in fields and not curve.absolute:
            raise InputError("optimizer.lr", "is required: it is this schedule's peak")
        if "lr" in fields and curve.absolute and "optimizer.lr" in chosen:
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
            if f"optimizer.{name}" in chosen:
                raise InputError(
                    f"optimizer.{name}",
                    "has no effect: the schedule sets it (see its cycle_momentum)",
                )
        groups = self.config["optimizer"].get("groups")
        scheduler.check_groups(["default", *(groups if isinstance(groups, Mapping) else ())])
        return scheduler

    def check(self, chosen: Collection[str] = ()) -> None:
        timetable, scheduler, hooks = self.timetable, self.scheduler(chosen), self.hooks()
        watched = scheduler.plateau or any(isinstance(h, EarlyStop) for h in hooks.values())
        if watched and timetable.eval_every is None:
            raise InputError(
                "trainer.eval_every", "is null, and plateau and early stopping act on evaluations"
            )

    def hooks(self) -> dict[str, Hook]:
        nodes = self.config["hooks"].items()
        return {
            name: _built(Hook, node, f"hooks.{name}") for name, node in nodes if node is not None
        }

    def task(self) -> Task:
        return _built(Task, self.config["task"], "task")

    def files(self) -> dict[str, str]:
        """A checksum for each key that names a rates file."""
        return {
            key: hashlib.sha256(Path(file).read_bytes()).hexdigest()[:8]
            for key, file in flatten(self.config["scheduler"], "scheduler")
            if is_location(key) and file is not None and Path(file).is_file()
        }

    def parts(self, world: World, scratch: Path | None = None) -> Parts:
        from harness.engine.layout import place
        from harness.engine.randomness import reseed
        from harness.parts import Parts

        scheduler, task = self.scheduler(), self.task()
        source = self.source
        with blamed_on("data"):
            feed = source.load(self.seed, world.device, scratch)
        reseed(self.seed, "model", device=world.device)
        model = build_model(self.config, feed.info.input_shape, feed.info.num_classes)
        place(model, feed, world.device)
        return Parts(
            model=model,
            optimizer=_optimizer(self.config["optimizer"], model),
            task=task,
            feed=feed,
            scheduler=scheduler,
            hooks=self.hooks(),
            trainer=self.trainer,
            timetable=self.timetable,
            seed=self.seed,
            world=world,
            config=self.config,
            files=self.files(),
        )


def build_model(
    config: Config, input_shape: tuple[int, ...] | None, num_classes: int | None
) -> nn.Module:
    from torch import nn

    return _built(
        nn.Module, config["model"], "model", input_shape=input_shape, num_classes=num_classes
    )


def _optimizer(node: Mapping[str, Any], model: nn.Module) -> torch.optim.Optimizer:
    import torch

    from harness.optim.groups import parameter_groups

    kind = target(node, "optimizer")
    accepted = parameters(kind)
    settings = list(accepted)[1:]
    for key in node.keys() & accepted.keys():
        if isinstance(accepted[key].default, bool):
            flag(f"optimizer.{key}", node[key])
    with within("optimizer"):
        groups = parameter_groups(model, node.get("groups"), settings)
    options = {key: value for key, value in node.items() if key != "groups"}
    options["lr"] = 1.0 if options.get("lr") is None else options["lr"]
    if options.get("betas"):
        options["betas"] = tuple(map(float, options["betas"]))
    sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    real = all(p.is_floating_point() for group in groups for p in group["params"])
    # Not SGD: fused, its momentum is uninitialised memory if the first update overflows, and it
    # fails on a parameter whose first gradient comes late.
    adam = kind in (torch.optim.Adam, torch.optim.AdamW)
    fusable = adam and real and not sparse and not options.get("foreach")
    return _built(torch.optim.Optimizer, options, "optimizer", groups, fused=fusable or None)
