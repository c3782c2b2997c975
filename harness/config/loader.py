"""These config loaders compose what Hydra's own would, with less repeated work."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from datetime import datetime
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from harness.config.overrides import is_hydra_key, key_of, parse, raw_overrides
from harness.config.repository import Repository, SharedResult
from harness.config.secrets import (
    hide_in_composed,
    hide_in_override,
    refers_to_a_secret,
    sets_a_secret,
)
from harness.redaction import without_held_references

BaseConfigs = dict[tuple[str, ...], DictConfig]
"""The configs that a sweep's jobs start from, by the overrides that choose their options."""

_bases_by_sweep: dict[str, BaseConfigs] = {}
"""This belongs to the process, since a launcher pickles its loader anew for each job."""

_merged: dict[Hashable, DictConfig] = {}
"""The latest merges of option files, before any override, by the files' content. Oldest first."""
_MAX_MERGED = 16


class Loader(ConfigLoaderImpl):
    """A Hydra config loader that neither parses nor merges the same option files twice.

    No config that it returns holds a literal secret, since Hydra and its plugins save them.
    """

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.repository: Repository = Repository(search_path)
        self._secret_keys: set[str] = set()  # of every config so far

    def load_configuration(self, *args: Any, **kwargs: Any) -> DictConfig:
        """Return the config that Hydra composes, with references in place of literal secrets."""
        config = super().load_configuration(*args, **kwargs)
        self._secret_keys |= hide_in_composed(config)
        overrides = config.hydra.overrides
        overrides.task = self.hide_secrets(raw_overrides(overrides.task))
        overrides.hydra = self.hide_secrets(raw_overrides(overrides.hydra))
        if self._exclude_secrets_from_dirname(config):
            set_override_dirname(config.hydra)
        return config

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        """Return the config of the sweep's job that has these overrides.

        Hydra 1.4's own method goes round `load_configuration`, and so would leave secrets in. It
        also refuses a sweep whose launcher's settings were filled in after composing, as ours are.
        """
        hydra = master_config.hydra
        overrides = [*raw_overrides(hydra.overrides.hydra), *sweep_overrides]
        config = self.load_configuration(hydra.job.config_name, overrides, RunMode.RUN)
        OmegaConf.copy_cache(master_config, config)  # so that every job has the same `${now:...}`
        return config

    def sets_a_secret(self, override: str) -> bool:
        """Return whether an override gives a secret, as a literal or by a reference."""
        return sets_a_secret(override, self._secret_keys) and not self.chooses_option(override)

    def hide_secrets(self, overrides: Sequence[str]) -> list[str]:
        """Return overrides with a reference in place of each literal secret."""
        hidden = []
        for override in overrides:
            if self.sets_a_secret(override):
                override = hide_in_override(override, self._secret_keys)
            hidden.append(override)
        return hidden

    def withhold_secrets(self, overrides: Sequence[str]) -> list[str]:
        """Return overrides as they may be stored or printed."""
        return [without_held_references(override) for override in self.hide_secrets(overrides)]

    def chooses_option(self, override: str) -> bool:
        """Return whether an override picks from a config group, as `scheduler=noam` does."""
        return self.repository.group_exists(_key_or_group(override))

    def base_config(
        self,
        overrides: Sequence[str],
        compose: Callable[[list[str]], DictConfig],
        bases: BaseConfigs,
    ) -> tuple[DictConfig, list[str]]:
        """Return a config with the options that `overrides` choose, and the overrides left over.

        Composing takes longer than a small job trains. So `compose` is called once for each choice
        of options, its result is kept in `bases`, and the caller gets a copy to change.
        """
        options = tuple(filter(self.chooses_option, overrides))
        if options not in bases:
            bases[options] = compose(list(options))
        remaining = [override for override in overrides if override not in options]
        return copy.deepcopy(bases[options]), remaining

    def apply_overrides(self, overrides: Sequence[str], config: DictConfig) -> None:
        """Apply overrides that set, add or delete keys to `config`, in place."""
        self._apply_overrides_to_config(parse(overrides), config)
        self._secret_keys |= hide_in_composed(config)

    def _exclude_secrets_from_dirname(self, config: DictConfig) -> bool:
        """Exclude secrets from `hydra.job.override_dirname`, after which people name folders.

        Returns whether there are any.
        """
        private_keys = []
        for override in raw_overrides(config.hydra.overrides.task):
            if self.sets_a_secret(override) or refers_to_a_secret(override, config):
                private_keys.append(_key_or_group(override))
        config.hydra.job.config.override_dirname.exclude_keys.extend(private_keys)
        return bool(private_keys)

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        """Hydra calls this to merge the chosen options, before it applies the other overrides."""
        key = _merge_key(defaults, repo)
        merged = _merged.pop(key, None)
        if merged is None:
            _unshare_options(defaults, repo)
            merged = super()._compose_config_from_defaults_list(defaults, repo)
        if key is None:
            return merged
        _merged[key] = merged
        if len(_merged) > _MAX_MERGED:
            del _merged[next(iter(_merged))]
        config = copy.deepcopy(merged)
        _refresh_timestamps(config)
        return config


def _key_or_group(override: str) -> str:
    """Return an override's key without any `@package`."""
    return key_of(override).partition("@")[0]


def set_override_dirname(hydra: DictConfig) -> None:
    """Join the overrides that are not excluded into `hydra.job.override_dirname`, as Hydra does."""
    style = hydra.job.config.override_dirname
    included = []
    for override in raw_overrides(hydra.overrides.task):
        if _key_or_group(override) not in style.exclude_keys:
            included.append(override)
    hydra.job.override_dirname = style.item_sep.join(sorted(included)).replace("=", style.kv_sep)


def _merge_key(defaults: list[ResultDefault], repo: IConfigRepository) -> Hashable:
    """Return what identifies a merge's result, or None if some option's content is unknown."""
    parts = []
    for default in defaults:
        option = repo.load_config(str(default.config_path))
        if not isinstance(option, SharedResult):
            return None
        parts.append((option.content_key, default.package, default.primary))
    return tuple(parts)


def _unshare_options(defaults: list[ResultDefault], repo: IConfigRepository) -> None:
    """Give this composition its own copy of each option, since merging takes them apart."""
    for default in defaults:
        option = repo.load_config(str(default.config_path))
        if isinstance(option, SharedResult):
            option.config = copy.deepcopy(option.config)


def _refresh_timestamps(config: DictConfig) -> None:
    """Merging evaluates some `${now:...}`, and a config remembers them. Make them the present."""
    timestamps = OmegaConf.get_cache(config).get("now", {})
    for arguments in timestamps:
        timestamps[arguments] = datetime.now().strftime(*arguments)


class LauncherLoader(Loader):
    """The loader for a Hydra launcher, which asks for each job's config again before running it.

    `sweep_id` names one start of a sweep. Jobs with the same id share their base configs.
    """

    def __init__(self, search_path: ConfigSearchPath, sweep_id: str) -> None:
        super().__init__(search_path)
        self.sweep_id = sweep_id

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        """Return the config of the job that has these overrides."""
        compose = super().load_sweep_config
        hydra = master_config.hydra
        if "hydra.searchpath" in str(hydra.overrides) or hydra.searchpath:
            # `chooses_option` can't see the groups that these folders add.
            return compose(master_config, sweep_overrides)
        config, remaining = self.base_config(
            sweep_overrides,
            lambda options: compose(master_config, options),
            _bases_by_sweep.setdefault(self.sweep_id, {}),
        )
        self.apply_overrides(remaining, config)
        config.hydra.overrides.task = [
            override for override in sweep_overrides if not is_hydra_key(key_of(override))
        ]
        self._exclude_secrets_from_dirname(config)
        set_override_dirname(config.hydra)
        return config
