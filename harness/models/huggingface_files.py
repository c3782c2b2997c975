"""Find a Hugging Face model's files: on the hub or in a folder, under an adapter, or in a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.errors import require_extra
from harness.models.adapters import CONFIG_FILE, read_adapter_config
from harness.models.hub import quiet_hub_access, select_arguments

_ORIGIN_FILE = "origin.txt"
"""A file in a run's `base/`. Its lines are the model's name, and then its untrained weights."""

_ADAPTER_FOLDER = "adapter"
"""A folder in a run's `base/`, with the config of the adapter that the run began with."""

_FILE_ARGUMENTS = ("token", "cache_dir", "local_files_only", "revision", "subfolder")


@dataclass(frozen=True)
class ModelFiles:
    """Where the config, the weights, the tokenizer and any adapter of `model.name` come from."""

    name: str
    access: Mapping[str, Any]
    """The hub's arguments that say how to get at the repository."""
    version: Mapping[str, Any]
    """Those that say which of its files are meant."""
    lora: Mapping[str, Any]
    base_folder: Path | None
    """The `base/` of a run whose weights are about to be loaded."""
    starting_adapter: Path | None
    """The folder of an adapter that `init_from` names."""

    @cached_property
    def are_in_run(self) -> bool:
        """Whether a run's `base/` folder has all that is needed, so the published model is not."""
        if self.base_folder is None:
            return False
        needed_files = ["config.json", _ORIGIN_FILE]
        if self.lora or (self.base_folder / _ADAPTER_FOLDER).is_dir():
            needed_files.append("frozen.safetensors")
        return all((self.base_folder / name).is_file() for name in needed_files)

    @cached_property
    def name_is_adapter(self) -> bool:
        """Whether `name` holds an adapter, and no model of its own."""
        if self.are_in_run:
            return False
        return self._has_file(CONFIG_FILE) and not self._has_file("config.json")

    @property
    def file_arguments(self) -> dict[str, Any]:
        """The hub's arguments for fetching a single file of `name`."""
        return select_arguments({**self.access, **self.version}, _FILE_ARGUMENTS)

    @property
    def adapter_source(self) -> str | None:
        """The folder or repository of the adapter that the run began with, if there is one."""
        if self.are_in_run:
            folder = Path(self.source, _ADAPTER_FOLDER)
            return str(folder) if folder.is_dir() else None
        if self.starting_adapter:
            return str(self.starting_adapter)
        return self.name if self.name_is_adapter else None

    @cached_property
    def adapter_config(self) -> Any:
        """That adapter's config as peft reads it, or None."""
        source = self.adapter_source
        if source is None:
            return None
        require_extra("model", "peft", "huggingface")
        arguments = self.file_arguments if source == self.name else {}
        with quiet_hub_access(source):
            return read_adapter_config(source, self.lora, **arguments)

    @property
    def source(self) -> str:
        """The folder or repository that the configs and the published weights are read from."""
        if self.are_in_run:
            return str(self.base_folder)
        if self.name_is_adapter:
            base: str = self.adapter_config.base_model_name_or_path
            return base
        return self.name

    @property
    def source_arguments(self) -> dict[str, Any]:
        """The hub's arguments for `source`. A run's folder holds just the version that it used."""
        if self.are_in_run:
            return dict(self.access)
        return {**self.access, **self.base_version}

    @property
    def tokenizer_source(self) -> str:
        """The folder or repository of the tokenizer. An adapter may bring its own."""
        if self.name_is_adapter and self._has_file("tokenizer_config.json"):
            return self.name
        return self.source

    @property
    def base_version(self) -> Mapping[str, Any]:
        """Which files of the published model are meant. An adapter names its base's revision."""
        version_is_the_adapters = self.adapter_config and self.original_name() != self.name
        if version_is_the_adapters:
            return select_arguments(vars(self.adapter_config), ["revision"])
        return self.version

    def original_name(self) -> str:
        """Return the model's name, as it was resolved where the run began."""
        if self.are_in_run:
            return self._read_origin_file()[0]
        return self.source

    def stored_untrained_weights(self) -> list[str]:
        """Return the names of the weights that were drawn at random when the run began."""
        return self._read_origin_file()[1:]

    def write_origin(self, folder: Path, untrained_weights: Sequence[str]) -> None:
        """Write into a run's `base/` what the model began as, and from which adapter."""
        if self.adapter_config:
            self.adapter_config.save_pretrained(folder / _ADAPTER_FOLDER)
        lines = [self.original_name(), *untrained_weights]
        (folder / _ORIGIN_FILE).write_text("\n".join(lines), "utf-8")

    def _read_origin_file(self) -> list[str]:
        return Path(self.source, _ORIGIN_FILE).read_text("utf-8").splitlines()

    def _has_file(self, file: str) -> bool:
        """Return whether the folder or repository `name` has a file."""
        from transformers.utils import cached_file

        with suppress(OSError, ValueError):  # loading the model will say what is wrong
            return cached_file(self.name, file, **self.file_arguments) is not None
        return False
