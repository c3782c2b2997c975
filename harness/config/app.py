"""`App` is the Hydra application: it composes configs, and makes plain jobs of them.

`@hydra.main` gives no chance to look at a config before its folder is made, or at a grid before its
jobs start, so this drives the object behind it. That is why Hydra has an upper bound.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import cast

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from harness.clock import Clock
from harness.config import CONF
from harness.config.hydra_errors import reword_hydra_errors
from harness.config.hydra_references import (
    refers_to_hydra,
    refuse_hydra_references,
    refuse_launch_values,
)
from harness.config.hydra_versions import allow_targets, register_resolver, use_current_defaults
from harness.config.limits import check_interpolations
from harness.config.loader import BaseConfigs, Loader, set_override_dirname
from harness.config.model_defaults import optimizer_option_for, register_model_resolvers
from harness.config.overrides import is_hydra_key, key_of, raw_overrides, split_hydra_overrides
from harness.config.plan import Plan
from harness.config.repository import USERS_OPTIONS
from harness.config.resolve import resolve_config, to_omegaconf
from harness.config.run_name import new_run_name
from harness.config.yaml_source import YamlFolder
from harness.errors import InputError
from harness.schedules.fields import numeric_fields
from harness.store.folder import RunFolder
from harness.store.migrate import jobs_see_hydras_overrides, upgrade_config
from harness.store.schema import Config, Launch, defaults_format, with_defaults_format
from harness.store.secrets import unresolved_keys
from harness.store.settings import flatten, leaves
from harness.store.sweep import SweepFolder

MAX_JOBS = 10_000
PILOT_EVAL_EVERY = "4%"
"""How often a pilot run is evaluated if its `trainer.eval_every` is null."""

# The provider that each flag's folder is known as. They are searched in this order, and the shipped
# options after them.
_FOLDER_FLAGS = {"config_path": "command-line", "config_dir": USERS_OPTIONS}

# A sweep is finished by its command without these. Its jobs must then have the same configs.
_DROPPED_TO_GO_ON = ("trainer.stop_at", "sweep.halving")


@dataclass(frozen=True)
class Job:
    """A run that is ready to train: its plain config, and the record of how it was asked for."""

    config: Config
    launch: Launch

    def plan(self, units: Clock | None = None) -> Plan:
        """Return the job's plan. `units` stands in for the data's size, if it is known already."""
        return Plan(self.config, units, self.launch.chosen)


class App:
    """An App composes configs from the shipped options and the user's.

    `flags` may hold Hydra's `config_dir`, `config_path` and `config_name`. One that is not given
    is taken from the `earlier` launch, unless it names a folder that is gone. With `to_run=False`
    configs are only looked at, so the user's hooks are not imported.

    Making an App replaces Hydra's global state.
    """

    def __init__(
        self,
        flags: Mapping[str, str | None] | None = None,
        earlier: Launch | None = None,
        to_run: bool = True,
    ) -> None:
        self.to_run = to_run
        self.flags = _settle_flags(flags or {}, earlier or Launch())
        self.config_name = self.flags["config_name"] or "config"

        use_current_defaults()
        SourcesRegistry.instance().register(YamlFolder)
        run_name = new_run_name()
        register_resolver("run_name", lambda: run_name)
        register_model_resolvers()
        self.loader = Loader(_search_path(self.flags))
        self.hydra = Hydra("harness", self.loader)
        GlobalHydra.instance().clear()
        GlobalHydra.instance().initialize(self.hydra)

    @property
    def defaults_format(self) -> int:
        """The format whose defaults configs are composed with. Set it to go on in an old folder."""
        return self.loader.repository.defaults_format

    @defaults_format.setter
    def defaults_format(self, version: int) -> None:
        self.loader.repository.defaults_format = version

    def launch(self, overrides: Sequence[str], command: Sequence[str] | None = None) -> Launch:
        """Return the record of a start in the current folder, with these overrides.

        `command` holds the arguments that would start it again. It defaults to the overrides.
        """
        flags = [f"{_flag(name)}={value}" for name, value in self.flags.items() if value]
        run_overrides, _ = split_hydra_overrides(self.loader.withhold_secrets(overrides))
        return Launch(
            cwd=str(Path.cwd()),
            flags=self.flags,
            overrides=run_overrides,
            command=[*self.loader.withhold_secrets(command or run_overrides), *flags],
        )

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """Return Hydra's config, with its `hydra` node. Overrides that sweep are left unapplied."""

        def config_without(unknown_key: str) -> DictConfig:
            additions = filter(self._adds_keys, overrides)
            return self.compose([other for other in additions if key_of(other) != unknown_key])

        with reword_hydra_errors(self.loader, config_without):
            composed = self.loader.load_configuration(
                self.config_name, list(overrides), RunMode.MULTIRUN, validate_sweep_overrides=False
            )
        check_interpolations(OmegaConf.to_container(composed))
        return composed

    def compose_for_folder(self, overrides: Sequence[str], sweeping: bool) -> DictConfig:
        """Return Hydra's config, with the defaults of the run or sweep folder that it names."""
        composed = self.compose(overrides)
        node = composed.hydra.sweep if sweeping else composed.hydra.run
        path = Path(str(node.dir)).expanduser()
        version = (SweepFolder(path) if sweeping else RunFolder(path)).defaults_format()
        if version == self.defaults_format:
            return composed
        self.defaults_format = version
        return self.compose(overrides)

    def hydra_context(self, composed: DictConfig) -> HydraContext:
        """Return the loader and the config's callbacks, in the form that Hydra's plugins take."""
        callbacks = OmegaConf.to_container(composed.hydra.callbacks)
        targets = [value for key, value in leaves(callbacks) if key.endswith("._target_")]
        with allow_targets(targets):
            return HydraContext(self.loader, Callbacks(composed))

    def resolve(self, composed: DictConfig) -> Config:
        """Return a composed config as the plain dict that a run stores."""
        config = resolve_config(composed, to_run=self.to_run)
        return with_defaults_format(config, self.defaults_format)

    def job(self, composed: DictConfig) -> Job:
        """Resolve a composed config into a job."""
        HydraConfig.instance().set_config(composed)
        overrides = raw_overrides(composed.hydra.overrides.task)
        config = self.resolve(composed)
        if _is_pilot_without_evaluations(config):
            config["trainer"]["eval_every"] = PILOT_EVAL_EVERY

        choices = _chosen_options(composed)
        user_keys = {key_of(override) for override in overrides}
        user_keys |= self._changed_optimizer_keys(config, choices.get("optimizer"))
        optimizer_keys = sorted(
            key for key in user_keys if key.startswith(("optimizer.", "optimizers."))
        )

        # An experiment that is a sweep needs --run to train one of its points alone.
        command = [*overrides, "--run"] if composed.hydra.sweeper.get("params") else None
        launch = self.launch(overrides, command)
        return Job(config, replace(launch, choices=choices, chosen=optimizer_keys))

    def grid(self, composed: DictConfig) -> list[list[str]]:
        """Return the overrides of each job of a sweep: its experiment's, then those typed."""
        params = composed.hydra.sweeper.get("params") or {}
        experiment_axes = [f"{key}={values}" for key, values in params.items()]
        return self.points([*experiment_axes, *raw_overrides(composed.hydra.overrides.task)])

    def points(self, overrides: Sequence[str]) -> list[list[str]]:
        """Expand overrides such as `seed=0,1` into a list of overrides for each combination."""
        overrides = self.loader.hide_secrets(overrides)
        with reword_hydra_errors(self.loader, lambda key: self.compose([])):
            parsed = OverridesParser.create(self.loader).parse_overrides(overrides)
        # These go by key, so that a typed override replaces an experiment's axis.
        axes = {override.get_key_element(): _expand(override) for override in parsed}
        if math.prod(map(len, axes.values())) > MAX_JOBS:
            raise InputError("-m", f"the grid is past the limit of {MAX_JOBS:,} jobs")
        return [list(point) for point in product(*axes.values())]

    def jobs(
        self,
        composed: DictConfig,
        points: Iterable[Sequence[str]],
        bases: BaseConfigs | None = None,
    ) -> Iterator[Job]:
        """Yield the job of each point of the sweep that `composed` describes.

        Calls that are given the same `bases` compose each choice of options only once.
        """
        search_path = [
            override
            for override in raw_overrides(composed.hydra.overrides.hydra)
            if key_of(override) == "hydra.searchpath"
        ]
        if bases is None:
            bases = {}
        for point in points:
            config, remaining = self.loader.base_config(
                point, lambda options: self.compose([*search_path, *options]), bases
            )
            self._apply(remaining, config)
            config.hydra.overrides.task = list(point)
            # That shortcut leaves the `hydra` node as it is without the sweep's overrides.
            if refers_to_hydra(config) and jobs_see_hydras_overrides(self.defaults_format):
                config = self._compose_in_full(composed, point)
            yield self.job(config)

    def amend(self, stored: Config, overrides: Sequence[str]) -> Config:
        """Return a stored config with overrides applied.

        An override that chooses an option, such as `scheduler=wsd`, replaces that whole section.
        """
        refuse_hydra_references(overrides)
        options = list(filter(self.loader.chooses_option, overrides))
        config = to_omegaconf(upgrade_config(stored))
        if options:
            fresh = self._compose_as_of(defaults_format(stored), options)
            with open_dict(config):
                for option in options:
                    self._swap_option(option, config, fresh)
        settings = []
        for override in overrides:
            # A secret is given again as it was first typed, though the config has its key by now.
            if override.startswith("+") and key_of(override) in unresolved_keys(stored):
                override = override.lstrip("+")
            if override not in options:
                settings.append(override)
        self._apply(settings, config)
        return resolve_config(config, stored, self.to_run)

    def give_secrets(self, stored: Config, overrides: Sequence[str]) -> Config:
        """Return a stored config with only those of the overrides that give its secrets again."""
        keys = unresolved_keys(stored)
        secrets = [override for override in overrides if key_of(override) in keys]
        return self.amend(stored, secrets) if secrets else stored

    def _compose_in_full(self, composed: DictConfig, point: Sequence[str]) -> DictConfig:
        """Return the config that Hydra's launcher would compose for a point of a sweep."""
        config = self.compose([*raw_overrides(composed.hydra.overrides.hydra), *point])
        OmegaConf.copy_cache(composed, config)  # so that every job has the same `${now:...}`
        config.hydra.job.config.override_dirname.exclude_keys.extend(_DROPPED_TO_GO_ON)
        set_override_dirname(config.hydra)
        refuse_launch_values(config)
        return config

    def _compose_as_of(self, version: int, options: Sequence[str]) -> Config:
        """Return the config of these options, with the defaults that they had in a format."""
        usual_version = self.defaults_format
        self.defaults_format = version
        try:
            return self.job(self.compose(options)).config
        finally:
            self.defaults_format = usual_version

    def _swap_option(self, override: str, config: DictConfig, fresh: Config) -> None:
        """Copy the section that `override` chooses from the `fresh` config into `config`."""
        group, _, package = key_of(override).partition("@")
        if group not in fresh:
            raise InputError(group, "can't be applied to a stored run: override its keys")
        if override.startswith("hooks="):  # this replaces the options, but not the default hooks
            for option in self.loader.get_group_options("hooks"):
                config.hooks.pop(option, None)
        key = package or group
        section = OmegaConf.select(to_omegaconf(fresh), key)
        OmegaConf.update(config, key, section, merge=group == "hooks", force_add=True)

    def _changed_optimizer_keys(self, config: Config, option_name: str | None) -> set[str]:
        """Return the optimizer's numbers that differ from its option's, as after an experiment."""
        option = self.loader.repository.load_config(f"optimizer/{option_name}")
        if not option or not isinstance(config.get("optimizer"), dict):
            return set()
        content = cast(Config, OmegaConf.to_container(option.config))
        defaults = numeric_fields(optimizer_option_for(config.get("model"), content))
        return {
            f"optimizer.{name}"
            for name, value in numeric_fields(config["optimizer"]).items()
            if defaults.get(name, value) != value
        }

    def _apply(self, overrides: Sequence[str], config: DictConfig) -> None:
        with reword_hydra_errors(self.loader, lambda key: config):
            self.loader.apply_overrides(overrides, config)

    def _adds_keys(self, override: str) -> bool:
        is_addition = override.startswith(("+", "hydra.searchpath="))
        return is_addition or self.loader.chooses_option(override)


def _flag(name: str) -> str:
    """Return a flag as it is typed: `config_dir` is `--config-dir`."""
    return f"--{name.replace('_', '-')}"


def _settle_flags(typed: Mapping[str, str | None], earlier: Launch) -> dict[str, str | None]:
    """Return the value of each of Hydra's flags, with folders checked and made absolute."""
    flags: dict[str, str | None] = {}
    for name in sorted(_FOLDER_FLAGS):
        value = typed.get(name)
        previous = earlier.flags.get(name)
        if not value and previous and Path(previous).is_dir():
            value = previous
        flags[name] = None
        if value:
            folder = Path(value).expanduser().absolute()
            if not folder.is_dir():
                raise InputError(_flag(name), f"{folder} is not a folder")
            flags[name] = str(folder)
    flags["config_name"] = typed.get("config_name") or earlier.flags.get("config_name")
    return flags


def _search_path(flags: Mapping[str, str | None]) -> ConfigSearchPath:
    """Return the places where Hydra looks for options: the shipped folder and the user's."""
    search_path = create_config_search_path(f"yaml://{CONF}")
    for name, provider in _FOLDER_FLAGS.items():
        if flags[name]:
            shipped = SearchPathQuery(provider="main")
            search_path.prepend(provider, f"yaml://{flags[name]}", shipped)
    return search_path


def _expand(override: Override) -> list[str]:
    """Return a `key=value` for each of an override's values."""
    key = override.get_key_element()
    if not override.is_sweep_override():
        return [f"{key}={override.get_value_element_as_str()}"]
    if not override.is_discrete_sweep():
        cause = "a grid needs a list or a range. To search, add hydra/sweeper=optuna"
        raise InputError(override.input_line, cause)
    # One value past the limit is enough to refuse a huge range.
    values = list(islice(override.sweep_string_iterator(), MAX_JOBS + 1))
    if not values:
        raise InputError(override.input_line, "has no values")
    return [f"{key}={value}" for value in values]


def _chosen_options(composed: DictConfig) -> dict[str, str]:
    """Return the option that was taken from each config group, other than Hydra's own groups."""
    return {
        group: option
        for group, option in composed.hydra.runtime.choices.items()
        if not is_hydra_key(group) and isinstance(option, str)
    }


def _is_pilot_without_evaluations(config: Config) -> bool:
    """Pilots are run for their validation curves, so they can't do without evaluations."""
    settings = dict(flatten(config))
    return bool(settings.get("sweep.pilots")) and settings.get("trainer.eval_every", 0) is None
