"""Hydra finds option files through this repository, which parses the same text only once."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass
from typing import cast

from hydra._internal.config_repository import ConfigRepository
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf

from harness.config import CONF
from harness.config.old_defaults import restore_option
from harness.config.yaml_source import YamlFolder
from harness.store.migrate import changed_defaults, prefers_shipped_options
from harness.store.schema import FORMAT

USERS_OPTIONS = "config-dir"
"""The provider of the folder that `--config-dir` names."""

# The providers of Hydra's own YAML files, and of the dataclasses that it and its plugins register.
_INSTALLED_PROVIDERS = ("hydra", "schema")


@dataclass
class SharedResult(ConfigResult):
    """A parsed option whose `config` is shared with the cache, and so must not be changed."""

    content_key: Hashable = None
    """This is equal for two results only if they have the same origin and content."""


_parsed: dict[Hashable, ConfigResult] = {}


class Repository(ConfigRepository):
    """A repository whose parsed options last as long as the process.

    They are looked up by their text, which is read each time, so an edited file is never stale.
    """

    defaults_format = FORMAT
    """The shipped options are given with the defaults that they had in this format."""

    def load_config(self, config_path: str) -> ConfigResult | None:
        """Return an option such as `scheduler/noam`, or None if no source has it."""
        key = self._content_key(config_path)
        if key is None:
            return super().load_config(config_path)
        if key not in _parsed:
            result = super().load_config(config_path)
            if result is None:
                return None
            if result.path == f"yaml://{CONF}":
                self._restore_old_defaults(config_path, result)
            _parsed[key] = result
        return SharedResult(**vars(_parsed[key]), content_key=key)

    def __deepcopy__(self, memo: dict[int, object]) -> Repository:
        """Return a shallow copy.

        Hydra copies the repository for each composition, only to give the copy a new list of
        sources. A deep copy would take in the dataclasses of every installed plugin.
        """
        return copy.copy(self)

    def _find_object_source(
        self, config_path: str, object_type: ObjectType | None
    ) -> ConfigSource | None:
        """Hydra calls this to choose among the folders that have a file of this name.

        The user's option comes before ours. Their `config.yaml` does not: it is no option, and is
        likely to be another application's. `--config-path` is the flag that replaces ours.
        """
        first = super()._find_object_source(config_path, object_type)
        if not (first and first.provider == USERS_OPTIONS and object_type == ObjectType.CONFIG):
            return first
        is_primary = config_path.removesuffix(".yaml") == "config"
        if is_primary or prefers_shipped_options(self.defaults_format):
            for source in self.sources:
                if source is not first and source.is_config(config_path):
                    return source
        return first

    def _restore_old_defaults(self, config_path: str, option: ConfigResult) -> None:
        name = config_path.removesuffix(".yaml")
        changed_keys = []
        for change in changed_defaults(self.defaults_format):
            if name not in change.options:
                continue
            if change.key == "defaults":
                old_list = OmegaConf.create(list(change.old))
                option.defaults_list = self._create_defaults_list(config_path, old_list)
            else:
                changed_keys.append(change)
        group = name.rpartition("/")[0]
        package = "" if option.header["package"] == "_global_" else group
        restore_option(cast(DictConfig, option.config), package, changed_keys)

    def _content_key(self, config_path: str) -> Hashable:
        """Return what identifies an option's content, or None if only loading it can tell."""
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if isinstance(source, YamlFolder):
            text = source.read_text(config_path)
            return (source.provider, source.path, config_path, text, self.defaults_format)
        if source and source.provider in _INSTALLED_PROVIDERS and config_path.startswith("hydra/"):
            return (source.provider, config_path)
        return None
