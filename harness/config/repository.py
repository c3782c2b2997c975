"""Hydra finds option files through this repository, which parses the same text only once."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass

from hydra._internal.config_repository import ConfigRepository
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult

from harness.config.yaml_source import YamlFolder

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

    def load_config(self, config_path: str) -> ConfigResult | None:
        """Return an option such as `scheduler/noam`, or None if no source has it."""
        key = self._content_key(config_path)
        if key is None:
            return super().load_config(config_path)
        if key not in _parsed:
            result = super().load_config(config_path)
            if result is None:
                return None
            _parsed[key] = result
        return SharedResult(**vars(_parsed[key]), content_key=key)

    def __deepcopy__(self, memo: dict[int, object]) -> Repository:
        """Return a shallow copy.

        Hydra copies the repository for each composition, only to give the copy a new list of
        sources. A deep copy would take in the dataclasses of every installed plugin.
        """
        return copy.copy(self)

    def _content_key(self, config_path: str) -> Hashable:
        """Return what identifies an option's content, or None if only loading it can tell."""
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if isinstance(source, YamlFolder):
            return (source.provider, source.path, config_path, source.read_text(config_path))
        if source and source.provider in _INSTALLED_PROVIDERS and config_path.startswith("hydra/"):
            return (source.provider, config_path)
        return None
