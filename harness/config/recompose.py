"""The config loader that launchers are given."""

from __future__ import annotations

import copy

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_search_path import ConfigSearchPath
from omegaconf import DictConfig

from harness.config.overrides import is_hydras, key_of, parse

_bases: dict[tuple[str, ...], DictConfig] = {}
"""This process's, since a launcher sends the loader anew with each job."""


class Recomposing(ConfigLoaderImpl):
    """A launcher composes each job again, which takes longer than a small one trains. This composes
    once for each choice of options, and applies the other overrides to a copy."""

    def __init__(self, search: ConfigSearchPath, token: str) -> None:
        super().__init__(search)
        self.token = token

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        if (
            "hydra.searchpath" in str(master_config.hydra.overrides)
            or master_config.hydra.searchpath
        ):
            return super().load_sweep_config(master_config, sweep_overrides)  # it hides groups
        options = [
            o for o in sweep_overrides if self.repository.group_exists(key_of(o).partition("@")[0])
        ]
        if (key := (self.token, *options)) not in _bases:
            _bases[key] = super().load_sweep_config(master_config, options)
        node = copy.deepcopy(_bases[key])
        self._apply_overrides_to_config(parse(o for o in sweep_overrides if o not in options), node)
        node.hydra.overrides.task = [o for o in sweep_overrides if not is_hydras(key_of(o))]
        return node
