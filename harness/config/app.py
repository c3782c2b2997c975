"""The Hydra application.

`@hydra.main` gives no chance to look at a config before its folder is made, or at a grid before its
jobs start, so this drives the object behind it. That is why Hydra is held below 1.4.
"""

from __future__ import annotations

import copy
import hashlib
import math
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice, product
from pathlib import Path
from typing import cast

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from harness.clock import Clock
from harness.config import CONF
from harness.config.files import YamlFolder
from harness.config.limits import check_interpolations
from harness.config.overrides import as_typed, is_hydras, key_of, parse, split_hydra_overrides
from harness.config.plan import Plan, with_later_keys
from harness.config.resolve import editable, resolved
from harness.config.spellings import unknown_key, unknown_option
from harness.errors import InputError
from harness.schedules.fields import numeric_fields
from harness.store.schema import Config, Launch
from harness.store.settings import flatten

MAX_JOBS = 10_000
PILOTS_EVALUATE = "4%"
FLAGS = ("config_dir", "config_path", "config_name")


@dataclass(frozen=True)
class Job:
    """One composed run."""

    config: Config
    launch: Launch

    def plan(self, units: Clock | None = None) -> Plan:
        return Plan(self.config, units, self.launch.chosen)


class App:
    """Composes configs from the shipped options and the user's."""

    def __init__(
        self,
        flags: Mapping[str, str | None] | None = None,
        earlier: Launch | None = None,
        to_run: bool = True,
    ) -> None:
        """A flag that is not given now is that of the `earlier` launch, if its folder is there.

        Without `to_run`, configs are only looked at, so the user's hooks are not imported.
        """
        self.to_run = to_run
        self.flags: dict[str, str | None] = {}
        for flag in FLAGS:
            old = earlier.flags.get(flag) if earlier else None
            usable = old if flag == "config_name" or (old and Path(old).is_dir()) else None
            self.flags[flag] = (flags or {}).get(flag) or usable
        self.name = self.flags["config_name"] or "config"
        version.setbase("1.3")
        SourcesRegistry.instance().register(YamlFolder)
        search = create_config_search_path(f"yaml://{CONF}")
        for flag in ("config_dir", "config_path"):
            if (given := self.flags[flag]) is None:
                continue
            folder = Path(given).expanduser().absolute()
            if not folder.is_dir():
                raise InputError(f"--{flag.replace('_', '-')}", f"{folder} is not a folder")
            self.flags[flag] = str(folder)
            # As in Hydra: --config-path comes before the shipped options, and --config-dir after.
            anchor = SearchPathQuery(provider="schema" if flag == "config_dir" else "main")
            search.prepend("command-line", f"yaml://{folder}", anchor)
        name = _run_name()
        OmegaConf.register_new_resolver("run_name", lambda: name, replace=True)
        GlobalHydra.instance().clear()
        self.hydra = Hydra.create_main_hydra2("harness", search)
        self.loader = cast(ConfigLoaderImpl, self.hydra.config_loader)

    def launch(self, overrides: Sequence[str], command: Sequence[str] | None = None) -> Launch:
        """The record of starting here with these overrides. `command` defaults to them."""
        flags = [
            f"--{name.replace('_', '-')}={value}" for name, value in self.flags.items() if value
        ]
        own, _ = split_hydra_overrides(overrides)
        again = [*(command or own), *flags]
        return Launch(cwd=str(Path.cwd()), flags=self.flags, overrides=own, command=again)

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """With its `hydra` node. Overrides that sweep are left unapplied."""

        def without(key: str) -> DictConfig:
            return self.compose([o for o in overrides if self._adds_keys(o) and key_of(o) != key])

        with self._explained(without):
            composed = self.loader.load_configuration(
                self.name, list(overrides), RunMode.MULTIRUN, validate_sweep_overrides=False
            )
        check_interpolations(OmegaConf.to_container(composed))
        return composed

    def context(self, composed: DictConfig) -> HydraContext:
        return HydraContext(self.loader, Callbacks(composed))

    def job(self, composed: DictConfig) -> Job:
        HydraConfig.instance().set_config(composed)
        overrides = as_typed(composed.hydra.overrides.task)
        config = resolved(composed, to_run=self.to_run)
        if _lacks_evaluations(config):
            config["trainer"]["eval_every"] = PILOTS_EVALUATE
        set_by_user = {key_of(override) for override in overrides}
        option = self.loader.repository.load_config(
            f"optimizer/{composed.hydra.runtime.choices.get('optimizer')}"
        )
        if option and isinstance(config.get("optimizer"), dict):
            shipped = cast(Config, OmegaConf.to_container(option.config))
            before, now = numeric_fields(shipped), numeric_fields(config["optimizer"])
            set_by_user |= {f"optimizer.{k}" for k, v in now.items() if before.get(k, v) != v}
        # An experiment that is a sweep needs --run to train one of its points alone.
        alone = [*overrides, "--run"] if composed.hydra.sweeper.get("params") else None
        choices = {k: v for k, v in composed.hydra.runtime.choices.items() if not is_hydras(k)}
        choices = {group: option for group, option in choices.items() if isinstance(option, str)}
        own = sorted(key for key in set_by_user if key.startswith("optimizer."))
        return Job(config, replace(self.launch(overrides, alone), choices=choices, chosen=own))

    def grid(self, composed: DictConfig) -> list[list[str]]:
        """The overrides of each job of a sweep."""
        params = [f"{k}={v}" for k, v in (composed.hydra.sweeper.get("params") or {}).items()]
        return self.points([*params, *as_typed(composed.hydra.overrides.task)])

    def points(self, overrides: Sequence[str]) -> list[list[str]]:
        """Every combination of the values that these list."""
        with self._explained(lambda key: self.compose([])):
            parsed = OverridesParser.create(self.loader).parse_overrides(list(overrides))
        axes = {}  # by key, so that an override replaces an experiment's axis
        for override in parsed:
            key = override.get_key_element()
            if override.is_sweep_override() and not override.is_discrete_sweep():
                cause = "a grid needs a list or a range. To search, add hydra/sweeper=optuna"
                raise InputError(override.input_line, cause)
            values = (
                islice(override.sweep_string_iterator(), MAX_JOBS + 1)
                if override.is_sweep_override()
                else [override.get_value_element_as_str()]
            )
            axes[key] = [f"{key}={value}" for value in values]
            if not axes[key]:
                raise InputError(override.input_line, "has no values")
        if math.prod(map(len, axes.values())) > MAX_JOBS:
            raise InputError("-m", f"the grid is past the limit of {MAX_JOBS:,} jobs")
        return [list(point) for point in product(*axes.values())]

    def jobs(self, composed: DictConfig, points: Iterable[Sequence[str]]) -> Iterator[Job]:
        """The job of each point of a grid. Composing is slow, so points that choose the same
        options are composed once."""
        own = as_typed(composed.hydra.overrides.hydra)
        searched = [override for override in own if key_of(override) == "hydra.searchpath"]
        bases: dict[tuple[str, ...], DictConfig] = {}
        for point in points:
            options = tuple(override for override in point if self._is_group(override))
            if options not in bases:
                bases[options] = self.compose([*searched, *options])
            node = copy.deepcopy(bases[options])
            self._apply([override for override in point if override not in options], node)
            node.hydra.overrides.task = list(point)
            yield self.job(node)

    def amend(self, stored: Config, overrides: Sequence[str]) -> Config:
        """A stored config with overrides applied. Choosing an option replaces that part of it."""
        swaps = [o for o in overrides if self._is_group(o)]
        node = editable(with_later_keys(stored))
        if swaps:
            fresh = self.job(self.compose(swaps)).config
            with open_dict(node):
                for swap in swaps:
                    group, _, package = key_of(swap).partition("@")
                    if group not in fresh:
                        raise InputError(
                            group, "can't be applied to a stored run: override its keys"
                        )
                    if swap.startswith("hooks="):  # it replaces the options, not the default hooks
                        for option in self.loader.get_group_options("hooks"):
                            node.hooks.pop(option, None)
                    value = OmegaConf.select(editable(fresh), package or group)
                    OmegaConf.update(
                        node, package or group, value, merge=group == "hooks", force_add=True
                    )
        self._apply([override for override in overrides if override not in swaps], node)
        return resolved(node, stored, self.to_run)

    def _apply(self, overrides: Sequence[str], node: DictConfig) -> None:
        with self._explained(lambda key: node):
            ConfigLoaderImpl._apply_overrides_to_config(parse(overrides), node)

    def _adds_keys(self, override: str) -> bool:
        return override.startswith(("+", "hydra.searchpath=")) or self._is_group(override)

    def _is_group(self, override: str) -> bool:
        return self.loader.repository.group_exists(key_of(override).partition("@")[0])

    @contextmanager
    def _explained(self, config: Callable[[str], DictConfig]) -> Iterator[None]:
        """Reword Hydra's refusals, with the nearest valid name in `config(unknown key)`."""
        try:
            yield
        except MissingConfigException as error:
            group, _, name = (error.missing_cfg_file or "").rpartition("/")
            if not group:
                raise InputError(name, "no such config file") from error
            raise unknown_option(group, name, self.loader.get_group_options(group)) from error
        except HydraException as error:
            if unknown := re.match(r"Could not override '([^']+)'\.\nTo append", str(error)):
                keys = [k for k, _ in flatten(OmegaConf.to_container(config(unknown[1])))]
                own = [k for k in keys if is_hydras(k) == is_hydras(unknown[1])]
                refusal = unknown_key(unknown[1], own)
                if (
                    refusal.cause.startswith(("unknown", "there is"))
                    and "Did you mean" not in refusal.cause
                ):
                    refusal.cause += f" To add it, write +{unknown[1]}=..."
                raise refusal from error
            cause = str(error.__cause__ or "").partition("\n")[0]
            raise InputError("", f"{' '.join(str(error).split())} {cause}".strip()) from error


def _lacks_evaluations(config: Config) -> bool:
    """Pilots are run for their curves, so for them a null `eval_every` is the usual one."""
    settings = dict(flatten(config))
    return bool(settings.get("sweep.pilots")) and settings.get("trainer.eval_every", 0) is None


def _run_name() -> str:
    """Unique to a run, yet the same on all its ranks and after torchrun restarts them."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        get = os.environ.get
        # The id is "none" unless given. On one node the agent, which outlives restarts, tells them
        # apart.
        agent = (
            os.getppid() if get("LOCAL_WORLD_SIZE") == get("WORLD_SIZE") else get("SLURM_JOB_ID")
        )
        run_id = get("TORCHELASTIC_RUN_ID")
        launch = ascii([agent if run_id == "none" else run_id, sys.argv[1:]])
        return f"torchrun/{hashlib.sha256(launch.encode()).hexdigest()[:10]}"
    return f"{datetime.now():%Y-%m-%d/%H-%M-%S}-{secrets.token_hex(3)}"
