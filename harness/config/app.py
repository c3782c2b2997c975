"""The Hydra application.

`@hydra.main` gives no chance to look at a config before its folder is made, or at a grid before its
jobs start, so this drives the object behind it. That is why Hydra is held below 1.4.
"""

from __future__ import annotations

import copy
import hashlib
import os
import re
import secrets
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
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

from harness.config import CONF
from harness.config.files import YamlFolder
from harness.config.overrides import as_typed, is_hydras, key_of, parse, parted
from harness.config.resolve import editable, resolved
from harness.errors import InputError
from harness.runs.folder import Config
from harness.runs.settings import flatten
from harness.schedules.fields import numeric_fields
from harness.spellings import unknown_key, unknown_option

MAX_JOBS = 10_000


@dataclass(frozen=True)
class Job:
    """One composed run."""

    config: Config
    launch: dict[str, Any]

    @property
    def chosen(self) -> set[str]:
        """The optimizer keys that the user set, on the command line or in an experiment."""
        return set(self.launch["chosen"])


class App:
    def __init__(
        self,
        config_dir: str | None = None,
        config_path: str | None = None,
        config_name: str | None = None,
    ) -> None:
        self.flags = {
            "config_dir": config_dir,
            "config_path": config_path,
            "config_name": config_name,
        }
        self.name = config_name or "config"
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

    def launch_record(
        self, overrides: Sequence[str], command: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """What a run's launch.json holds."""
        flags = [
            f"--{name.replace('_', '-')}={value}" for name, value in self.flags.items() if value
        ]
        own, _ = parted(overrides)
        return {
            "cwd": str(Path.cwd()),
            "flags": self.flags,
            "overrides": own,
            "command": [*(command or own), *flags],
        }

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """With its `hydra` node. Overrides that sweep are left unapplied."""
        with self._explained():
            return self.loader.load_configuration(
                self.name, list(overrides), RunMode.MULTIRUN, validate_sweep_overrides=False
            )

    def context(self, composed: DictConfig) -> HydraContext:
        return HydraContext(self.loader, Callbacks(composed))

    def job(self, composed: DictConfig) -> Job:
        HydraConfig.instance().set_config(composed)
        overrides, config = as_typed(composed.hydra.overrides.task), resolved(composed)
        chosen = {key_of(override) for override in overrides}
        option = self.loader.repository.load_config(
            f"optimizer/{composed.hydra.runtime.choices.get('optimizer')}"
        )
        if option and isinstance(config.get("optimizer"), dict):
            shipped = cast(Config, OmegaConf.to_container(option.config))
            before, now = numeric_fields(shipped), numeric_fields(config["optimizer"])
            chosen |= {f"optimizer.{k}" for k, v in now.items() if before.get(k, v) != v}
        # An experiment that is a sweep needs --run to train one of its points alone.
        alone = [*overrides, "--run"] if composed.hydra.sweeper.get("params") else None
        choices = {k: v for k, v in composed.hydra.runtime.choices.items() if not is_hydras(k)}
        choices = {group: option for group, option in choices.items() if isinstance(option, str)}
        own = sorted(key for key in chosen if key.startswith("optimizer."))
        return Job(
            config, {**self.launch_record(overrides, alone), "choices": choices, "chosen": own}
        )

    def grid(self, composed: DictConfig) -> list[list[str]]:
        """The overrides of each job of a sweep."""
        params = [f"{k}={v}" for k, v in (composed.hydra.sweeper.get("params") or {}).items()]
        with self._explained():
            parsed = OverridesParser.create(self.loader).parse_overrides(
                [*params, *as_typed(composed.hydra.overrides.task)]
            )
            count = 1
            for override in parsed:
                if override.is_discrete_sweep():
                    count *= sum(
                        1 for _ in zip(override.sweep_iterator(), range(MAX_JOBS + 1), strict=False)
                    )
            if count > MAX_JOBS:
                raise InputError("-m", f"the grid is past the limit of {MAX_JOBS:,} jobs")
            return BasicSweeper.split_arguments(parsed, None)[0]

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
        node = editable(stored)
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
        return resolved(node, known=stored)

    def _apply(self, overrides: Sequence[str], node: DictConfig) -> None:
        with self._explained():
            ConfigLoaderImpl._apply_overrides_to_config(parse(overrides), node)

    def _is_group(self, override: str) -> bool:
        return self.loader.repository.group_exists(key_of(override).partition("@")[0])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Reword Hydra's refusals, with the nearest valid name."""
        try:
            yield
        except MissingConfigException as error:
            group, _, name = (error.missing_cfg_file or "").rpartition("/")
            if not group:
                raise InputError(name, "no such config file") from error
            raise unknown_option(group, name, self.loader.get_group_options(group)) from error
        except HydraException as error:
            if unknown := re.match(r"Could not override '([^']+)'\.\nTo append", str(error)):
                # Hydra raised this with the config in hand, and composing it again is slow.
                *_, (frame, _) = traceback.walk_tb(error.__traceback__)
                keys = [k for k, _ in flatten(OmegaConf.to_container(frame.f_locals["cfg"]))]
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
