"""A run before it is built. Whatever can be refused without torch is, before torch loads."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Container, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from harness.clock import Clock
from harness.clock.batches import BatchSchedule, Segment
from harness.config.instantiate import instantiate_as, locate_target
from harness.config.old_defaults import old_default, with_old_defaults
from harness.config.secrets import reveal_secrets
from harness.config.sections import check_sections, optimizer_numbers
from harness.config.trial import Shrinking
from harness.data.source import Source
from harness.engine.hook import Hook
from harness.engine.task import Task
from harness.engine.trainer import Intervals, Trainer
from harness.errors import InputError, as_input_error, check_int, prefix_keys
from harness.hooks.scheduler import Scheduler
from harness.monitor import Monitor
from harness.schedules import Curve, Frame, Noam, Plateau, Schedule
from harness.schedules.fields import peaks
from harness.schedules.rates_file import rates_checksum
from harness.store.origins import adapter_file, origin_of
from harness.store.schema import Config, DataInfo
from harness.store.secrets import without_secrets
from harness.store.settings import flatten, is_location

if TYPE_CHECKING:
    from torch import Tensor, nn

    from harness.config.optimizer import BuiltOptimizer
    from harness.engine.train_state import TrainState
    from harness.models.pretrained import Pretrained

T = TypeVar("T")

_LARGEST_SEED = 2**63
_STAND_IN_PACE = 0.01
_OMITTED_WHEN_NULL = (
    "task.count",
    "task.shift_labels",
    "task.scores",
    "task.class_weights",
    "data.columns",
    "data.tokens_per_example",
    "data.val_limit",
    "data.val_path",
    "data.extra_val",
    "data.batch_ramp",
    "data.val_collate",
    "data.sampler",
    "data.batch_sampler",
    "data.drop_last",
    "scheduler.cooldown_start",
    "scheduler.interpolate",
    "scheduler.rate_column",
    "scheduler.step_column",
)
"""A user's class that is given as the `_target_` of one of our options need not take these."""


class Plan:
    """A run's settings, and a way to build each of its objects.

    The objects are instantiated from the config or, under `harness.fit`, are the user's own.
    """

    def __init__(
        self,
        config: Config,
        units: Clock | None = None,
        set_by_user: Collection[str] = (),
        objects: Mapping[str, Any] | None = None,
    ) -> None:
        """
        Args:
            units: Stands in for the data's size, which is otherwise looked up when first needed.
            set_by_user: The keys that the user chose, which a schedule may not override.
            objects: What was passed to `fit`, by section. The config then only describes them.
        """
        self.config = config
        self.set_by_user = set_by_user
        self.objects = objects or {}
        self._units = units
        origin = origin_of(config)
        self.origin = Path(origin) if origin else None
        """Where the first weights are read: a branch's checkpoint, or else `init_from`."""
        if not self.objects:
            check_sections(config)
        self.seed = check_int("seed", config.get("seed"), 0, _LARGEST_SEED)
        self.trainer = self._build_trainer()

    def starting_from(self, origin: Path) -> Plan:
        """Return the same plan, but that it reads its first weights from a copy at `origin`."""
        plan = copy.copy(self)
        plan.origin = origin
        return plan

    @cached_property
    def schedule(self) -> Schedule:
        """The schedule as it is configured, before it is fitted to the run's length."""
        return self._build("scheduler", Schedule)

    @cached_property
    def source(self) -> Source:
        """The data, before it is loaded."""
        if not self.objects and _has_nested_target(self.config["data"]):
            from harness.engine.randomness import reseed

            reseed("data")  # a user's dataset may draw random numbers as it is built
        return self._build("data", Source)

    @cached_property
    def units(self) -> Clock:
        """A clock with no length yet, which converts epochs, samples and tokens to updates."""
        units = self._units
        if units is None:
            source = self.source
            with as_input_error("data"):
                units = source.units()
                sampled = source.sampled_epochs(self.seed)
                if sampled:
                    units = units.with_sampler(sampled)
        inherited = tuple(Segment(*fields) for fields in self.parent.get("legs") or ())
        if not inherited:
            return dataclasses.replace(units, since=0, past=None)
        return dataclasses.replace(units, since=self.branch_step, past=BatchSchedule(inherited))

    @property
    def parent(self) -> Config:
        """What a branch records of the run that it left. It is empty for any other run."""
        return self.config.get("parent") or {}

    @property
    def parent_checkpoint(self) -> Path:
        """The file that a branch reads its parent's state from."""
        assert self.parent and self.origin, "only a branch has a parent"
        return self.origin

    @property
    def is_trial(self) -> bool:
        """Whether the run is one of `tune`'s trials, of which only the score is wanted."""
        return "trial" in self.config

    @property
    def branch_step(self) -> int:
        """The update at which this run left its parent, or 0 if it is no branch."""
        return int(self.parent.get("step", 0))

    @cached_property
    def intervals(self) -> Intervals:
        """The trainer's lengths and periods, in updates."""
        units = self.units
        shrinking = self._shrinking()
        keeps_evaluations = self.is_trial and self._acts_on_evaluations()
        trainer = self.trainer
        if not self.has_validation:
            trainer = dataclasses.replace(trainer, eval_every=None)
        with prefix_keys("trainer"):
            if shrinking:
                return shrinking.intervals(units, keeps_evaluations)
            return trainer.intervals(units)

    @cached_property
    def has_validation(self) -> bool:
        """Whether the run is evaluated. A config that names a set need not be built to tell."""
        if not self.objects and self.config["data"].get("val") is not None:
            return True
        return self.source.has_validation

    @cached_property
    def frame(self) -> Frame:
        """What a schedule needs to know of the run: its clock, peak rate and model's width."""
        width = None
        if self.objects:
            settings = peaks(self.objects["optimizer"])
        else:
            settings = optimizer_numbers(self.config["optimizer"])
            width = self.config["model"].get("width")
        clock = self.units.with_duration("trainer.duration", self.trainer.length)
        if width is not None:
            width = check_int("model.width", width)
        guesses_steps = bool(old_default("scheduler.guesses_steps", self.config))
        peak = settings.get("lr", 1.0)
        return Frame(clock, peak, width=width, optimizer=settings, guesses_steps=guesses_steps)

    def with_pace(self, seconds_per_update: float) -> Plan:
        """Return this plan at a pace, which turns a duration that is a time into updates."""
        pace: dict[str, Any] = {"seconds_per_update": seconds_per_update}
        config = self.config | {"trainer": self.config.get("trainer", {}) | pace}
        objects = dict(self.objects)
        if objects:
            objects["trainer"] = dataclasses.replace(self.trainer, **pace)
        paced = Plan(config, self._units, self.set_by_user, objects)
        paced.origin = self.origin
        return paced

    def at_some_pace(self) -> Plan:
        """Return a plan that has a length in updates, for a caller to whom any length will do."""
        if not self.trainer.needs_pace:
            return self
        return self.with_pace(_STAND_IN_PACE).estimated()

    def estimated(self) -> Plan:
        """Return a plan that counts none of a sampler's epochs, for a run that will not finish."""
        if not self.units.sampled:
            return self
        units = dataclasses.replace(self.units, is_estimate=True)
        estimate = Plan(self.config, units, self.set_by_user, self.objects)
        estimate.origin = self.origin
        return estimate

    def scheduler(self) -> Scheduler:
        """Return a new hook that assigns the schedule's values, if that fits the optimizer."""
        scheduler = copy.copy(self._fitted_scheduler)
        self._refuse_ineffective_optimizer_keys(scheduler.curve)
        if not self.objects:
            groups = self.config["optimizer"].get("groups")
            group_names = list(groups) if isinstance(groups, Mapping) else []
            scheduler.check_groups(["default", *group_names])
        return scheduler

    def hooks(self) -> dict[str, Hook]:
        """Return the configured hooks, by name. One that is null is switched off."""
        if self.objects:
            hooks = dict(self.objects["hooks"])
        else:
            hooks = {}
            for name, section in self._section("hooks").items():
                if section is not None:
                    hooks[name] = instantiate_as(Hook, section, f"hooks.{name}")
        shrinking = self._shrinking()
        return shrinking.hooks(hooks) if shrinking else hooks

    def task(self) -> Task:
        """Return the task."""
        return self._build("task", Task)

    def pretrained(self, base_folder: Path | None) -> Pretrained | None:
        """Return the model's option, if it is one that starts from published weights.

        `base_folder` is the `base/` of a run whose saved weights are about to be loaded.
        """
        section = self.config.get("model", {})
        if not str(section.get("_target_")).startswith("harness.models."):
            return None
        from harness.models import from_torchvision
        from harness.models.pretrained import Pretrained

        try:
            section = self._section("model")
        except InputError:  # a stored run's `base/` spares it the hub, and so its token
            section = without_secrets(self.config)["model"]
        factory = locate_target(section, "model")
        if factory is from_torchvision and section.get("pretrained"):
            section = section | {"_target_": "harness.models.torchvision.Torchvision"}
        elif not (isinstance(factory, type) and issubclass(factory, Pretrained)):
            return None
        option = instantiate_as(Pretrained, section, "model")
        option.base_folder = base_folder
        init_from = self.config.get("init_from")
        adapter = adapter_file(Path(init_from)) if init_from else None
        option.starting_adapter = adapter.parent if adapter else None
        return with_old_defaults("model", option, self.config)

    def model(self, info: DataInfo, pretrained: Pretrained | None) -> nn.Module:
        """Return the model, on the CPU, with the shapes of the data that `info` describes."""
        from torch import nn

        if pretrained:
            with as_input_error("model"):
                return pretrained.build(info)
        return self._build(
            "model", nn.Module, input_shape=info.input_shape, num_classes=info.num_classes
        )

    def optimizer(
        self, state: TrainState, is_pretrained: bool, foreign: Container[Tensor] = ()
    ) -> BuiltOptimizer:
        """Return the optimizer of all parameters but the `foreign` ones.

        Nothing is ever added to one that was passed to `fit`.
        """
        from harness.config.optimizer import BuiltOptimizer, build_optimizer

        if self.objects:
            return BuiltOptimizer(self.objects["optimizer"], pending_groups={})
        decays_by_default = old_default("optimizer.decay_norms_and_biases", self.config)
        return build_optimizer(
            self._section("optimizer"), state, decays_by_default or not is_pretrained, foreign
        )

    def monitor(self, task: Task) -> Monitor:
        """Return the metric that chooses the best checkpoint, and which way it is better."""
        others: list[object] = [task.monitor]  # either may state the metric's direction
        if isinstance(self.schedule, Plateau):
            others.append(self.schedule.stated)
        return Monitor.parse("trainer.monitor", self.trainer.monitor or task.monitor, others)

    def files(self) -> dict[str, str]:
        """Return a checksum for each key that names a rates file."""
        checksums = {}
        sections = {key: self.config.get(key) for key in ("scheduler", "optimizers")}
        for key, value in flatten(sections):
            if is_location(key) and value is not None:
                checksum = rates_checksum(value)
                if checksum:
                    checksums[key] = checksum
        return checksums

    def _section(self, key: str) -> Config:
        """Return a section with its secrets filled in. It is only for building an object."""
        return cast(Config, reveal_secrets(self.config, key))

    def _build(self, key: str, expected_type: type[T], **defaults: Any) -> T:
        """Return a section's object. `defaults` are for arguments that it takes and leaves null."""
        if self.objects:
            return cast(T, self.objects[key])
        section = {}
        for name, value in self._section(key).items():
            if value is not None or f"{key}.{name}" not in _OMITTED_WHEN_NULL:
                section[name] = value
        instance = instantiate_as(expected_type, section, key, **defaults)
        return with_old_defaults(key, instance, self.config)

    def _build_trainer(self) -> Trainer:
        if self.objects:
            return cast(Trainer, self.objects["trainer"])
        section = {**self.config["trainer"], "_target_": "harness.Trainer"}
        trainer = instantiate_as(Trainer, section, "trainer")
        return with_old_defaults("trainer", trainer, self.config)

    def _shrinking(self) -> Shrinking | None:
        if not self.is_trial:
            return None
        return Shrinking(self.trainer, self.frame.clock, self.config["trial"]["updates"])

    def _acts_on_evaluations(self) -> bool:
        """Return whether the evaluations before the last can change the run's score."""
        if isinstance(self.schedule, Plateau):
            return True
        if self.config.get("optimizers"):  # one of their schedules may be a plateau
            return True
        if self.config.get("sweep", {}).get("rank_by") == "best":
            return True
        acting_hooks = [hook for hook in self.hooks().values() if not hook.reports_only]
        return any(type(hook).on_eval_end is not Hook.on_eval_end for hook in acting_hooks)

    @cached_property
    def _fitted_scheduler(self) -> Scheduler:
        """Fitting can be slow: a torch class is replayed, and a rates file is read."""
        schedule = self.schedule
        frame = self.frame
        shrunk_to = self.intervals.clock if self.is_trial else None
        with as_input_error("scheduler"):
            return Scheduler(schedule, frame, shrunk_to)

    def _refuse_ineffective_optimizer_keys(self, curve: Curve) -> None:
        """Refuse a missing rate, and a user's optimizer key that the schedule overrides."""
        has_rate = "lr" in self.frame.optimizer
        if not has_rate and not curve.absolute:
            raise InputError("optimizer.lr", "is required: it is this schedule's peak")
        if has_rate and curve.absolute and "optimizer.lr" in self.set_by_user:
            raise InputError(
                "optimizer.lr",
                "has no effect, since this schedule states its own rates. "
                f"{_how_to_set_rates(self.schedule)}, and leave optimizer.lr unset or null",
            )
        # A field that the user has scheduled takes the optimizer's value as its peak.
        scheduled_by_user = self.schedule.fields or {}
        for name in curve.fields:
            if name not in scheduled_by_user and f"optimizer.{name}" in self.set_by_user:
                cause = "has no effect: the schedule sets it (see its cycle_momentum)"
                raise InputError(f"optimizer.{name}", cause)


def _has_nested_target(section: Config) -> bool:
    return any(key.endswith("._target_") for key, _ in flatten(section))


def _how_to_set_rates(schedule: Schedule) -> str:
    if isinstance(schedule, Noam):
        return "Set scheduler.base_lr or scheduler.peak"
    if hasattr(schedule, "peak"):
        return "Set scheduler.peak"
    return "Change those"
