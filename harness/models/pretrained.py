"""What an option that starts from published weights provides besides a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from torch import nn

from harness.store.schema import Config, DataInfo


class Pretrained(ABC):
    """It is asked for `data_defaults` before the data is loaded, and to `build` after."""

    kept: Path | None = None
    """Set when a run's own weights will be loaded, so that the published ones are not needed: the
    folder that `describe` wrote to. It may have been lost since."""
    has_weights = True
    stores_frozen_once = False
    """Whether checkpoints refer to one stored copy of the frozen weights."""

    @abstractmethod
    def data_defaults(self) -> dict[str, Any]:
        """Values for those keys of `data` that the option has, and that are null."""

    @abstractmethod
    def build(self, info: DataInfo) -> nn.Module: ...

    def describe(self, folder: Path) -> None:  # noqa: B027
        """Write whatever `build` and `data_defaults` would otherwise need the network for."""

    def export(
        self, model: nn.Module, info: DataInfo, config: Config, out: Path, base_is_intact: bool
    ) -> bool:
        """Write the library's own files. Returns whether they hold the weights."""
        return False
