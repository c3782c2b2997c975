"""A subject that overrides describe. Its variants are a sweep's jobs, so any launcher runs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

import yaml
from hydra.core.default_element import GroupDefault
from omegaconf import DictConfig, OmegaConf

from harness.checks.plan import check_plan
from harness.config import CONF
from harness.config.app import App, Job
from harness.config.loader import BaseConfigs
from harness.config.overrides import key_of, raw_overrides
from harness.run.compatibility import check_folder
from harness.schedules import Schedule
from harness.store.changes import differences
from harness.store.folder import RunFolder
from harness.store.schema import Config
from harness.sweeps.grid import Grid
from harness.sweeps.sweep import Sweep
from harness.tuning.settings import Setting
from harness.tuning.subject import Variant, peak_key, takes_any_warmup

_WARMUP_KEY = "scheduler.warmup_steps"
_DEFAULT_SHAPE = "cosine"
_INSPECTION = {"_target_": "harness.tuning.inspection.Inspection"}


class ConfiguredSubject:
    """The run that `composed` describes, with `changes` in place of its overrides of those keys."""

    def __init__(self, app: App, composed: DictConfig, changes: Sequence[str] = ()) -> None:
        self._app = app
        self._composed = composed
        self._bases: BaseConfigs = {}
        typed = raw_overrides(composed.hydra.overrides.task)
        self._overrides = _replacing(typed, app.loader.hide_secrets(changes))
        job = self._job(self._overrides)
        self.plan = job.plan()
        check_plan(self.plan)
        self._peak_key = peak_key(self.plan)

        stated_keys = self._stated_scheduler_keys(job)
        self.states_shape = bool(stated_keys - {_WARMUP_KEY})
        self.states_warmup = _WARMUP_KEY in stated_keys or not takes_any_warmup(self.plan)

    def is_pretrained(self) -> bool:
        pretrained = self.plan.pretrained(None)
        return bool(self.plan.config.get("init_from") or (pretrained and pretrained.has_weights))

    def fix_length(self, updates: int) -> None:
        changes = [f"trainer.duration={updates}"]
        if self.plan.trainer.seconds_per_update:
            changes.append("trainer.seconds_per_update=null")
        self._overrides = _replacing(self._overrides, changes)
        self.plan = self._job(self._overrides).plan()
        check_plan(self.plan)

    def train(self, sweep: Sweep, variants: Sequence[Variant]) -> list[RunFolder]:
        jobs = {}
        for variant in variants:
            job = self._job_of(variant)
            name = variant.name or sweep.folder.job_name(job.config, variant.labels)
            jobs[name] = job
            # A sweep takes a job that is over for granted, since its name has the config's hash.
            if variant.name and not job.plan().trainer.needs_pace:
                check_folder(sweep.folder.run(name), job.plan(), job.launch.overrides)
        sweep.train(Grid(jobs))
        return [sweep.folder.run(name) for name in jobs]

    def schedule_of(self, setting: Setting) -> Schedule:
        return self._job(self._overrides_of(setting)).plan().schedule

    def config_of(self, setting: Setting) -> Config:
        return self._job(self._overrides_of(setting)).config

    def command_of(self, setting: Setting) -> list[str]:
        arguments = self._job(self._overrides_of(setting)).launch.command
        return [each for each in arguments if not each.startswith(("trainer.stop_at=", "sweep."))]

    def _job(self, overrides: Sequence[str]) -> Job:
        return next(self._app.jobs(self._composed, [overrides], self._bases))

    def _job_of(self, variant: Variant) -> Job:
        job = self._job(self._overrides_of(variant.setting))
        config = variant.applied_to(job.config)
        config["trainer"] = config["trainer"] | dict(variant.trainer)
        if variant.inspects:
            config["hooks"] = config["hooks"] | {"inspection": _INSPECTION}
        if not variant.checkpoint:
            return Job(config, job.launch)
        arguments = ["branch", str(variant.checkpoint), self._peak_override(variant.setting)]
        return Job(config, replace(job.launch, command=arguments))

    def _overrides_of(self, setting: Setting) -> list[str]:
        changes = []
        if setting.shape:
            changes.append(f"scheduler={setting.shape.option}")
            for key, value in setting.shape.arguments.items():
                changes.append(f"scheduler.{key}={value}")
        if setting.warmup:
            changes.append(f"{_WARMUP_KEY}={setting.warmup}")
        elif setting.shape:  # the new option has a default of its own, which is not the user's
            changes.append(f"{_WARMUP_KEY}={self.plan.config['scheduler']['warmup_steps']}")
        if self._peak_key == "scheduler.peak" and "base_lr" in self.plan.config["scheduler"]:
            changes += ["scheduler.base_lr=1", "scheduler.dim=null"]  # the peak replaces Noam's
        return _replacing(self._overrides, [*changes, self._peak_override(setting)])

    def _peak_override(self, setting: Setting) -> str:
        section, _, name = self._peak_key.partition(".")
        prefix = "" if name in self.plan.config[section] else "+"
        return f"{prefix}{self._peak_key}={setting.peak:g}"

    def _stated_scheduler_keys(self, job: Job) -> set[str]:
        """Return the schedule's keys that the user chose, in an override or in a file."""
        keys = {key for key in map(key_of, self._overrides) if key.startswith("scheduler")}
        choices = job.launch.choices
        if choices.get("scheduler") != _DEFAULT_SHAPE or self._experiment_names_a_shape(choices):
            keys.add("scheduler")
        # Both are unresolved, since a default may depend on the model.
        section = OmegaConf.to_container(self._composed.scheduler)
        keys.update(differences({"scheduler": self._default_schedule()}, {"scheduler": section}))
        return keys

    def _experiment_names_a_shape(self, choices: Mapping[str, str]) -> bool:
        name = choices.get("experiment")
        experiment = self._app.loader.repository.load_config(f"experiment/{name}")
        if not experiment:
            return False
        groups = [each.group for each in experiment.defaults_list or () if _is_group(each)]
        return "/scheduler" in groups

    def _default_schedule(self) -> Any:
        """Return the section that the shipped options would give this model and data."""
        if self._app.flags["config_name"] or self._app.flags["config_path"]:
            return yaml.safe_load((CONF / f"scheduler/{_DEFAULT_SHAPE}.yaml").read_bytes())
        options = []
        for override in self._overrides:
            group, _, option = override.partition("=")
            if group in ("data", "model", "optimizer") and self._is_shipped(group, option):
                options.append(override)
        return OmegaConf.to_container(self._app.compose(options).scheduler)

    def _is_shipped(self, group: str, option: str) -> bool:
        file = f"{group}/{option}.yaml"
        users_folder = self._app.flags["config_dir"]
        return (CONF / file).is_file() and not (users_folder and Path(users_folder, file).is_file())


def _is_group(default: object) -> TypeGuard[GroupDefault]:
    return isinstance(default, GroupDefault)


def _replacing(overrides: Sequence[str], changes: Sequence[str]) -> list[str]:
    """Return the overrides with `changes` in place of those of the same keys."""
    merged = list(overrides)
    for change in changes:
        replaced = [override for override in merged if key_of(override) == key_of(change)]
        if any(override.startswith("+") for override in replaced) and change[0] not in "+~":
            change = f"+{change}"  # the config lacks the key without it
        merged = [override for override in merged if override not in replaced]
        merged.append(change)
    return merged
