"""Find a sweep's jobs again after their data or rates file has moved, which changes their hash."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness.config.plan import Plan
from harness.errors import InputError
from harness.store.changes import config_hash, identity_keys
from harness.store.folder import RunFolder
from harness.store.schema import Config
from harness.store.settings import is_location
from harness.system.process import load_torch


class Moved:
    """The jobs in a folder that no point of the grid has claimed by its hash."""

    def __init__(self, unclaimed: Iterable[RunFolder]) -> None:
        self._runs: dict[str, list[tuple[RunFolder, Config]]] = {}
        self._checksums: dict[str, str] = {}
        for run in unclaimed:
            with suppress(InputError):
                config = run.config()
                self._runs.setdefault(_placeless(config), []).append((run, config))

    def claim(self, config: Config) -> str | None:
        """The name of one that differs only in where its inputs are, and has the same content."""
        runs = self._runs.get(_placeless(config), [])
        for own in runs:
            with suppress(InputError):  # the job is refused by itself
                if self._is_same(*own, Plan(config)):
                    runs.remove(own)
                    return own[0].path.name
        return None

    def _is_same(self, run: RunFolder, old: Config, plan: Plan) -> bool:
        if not (inputs := run.result().inputs):  # it never began: its old inputs must be gone
            places = (value for key, value in identity_keys(old).items() if is_location(key))
            return not all(Path(place).exists() for place in places)
        if any(inputs.get(key) != checksum for key, checksum in plan.files().items()):
            return False
        return old["data"] == plan.config["data"] or inputs["data"] == self._checksum(plan)

    def _checksum(self, plan: Plan) -> str:
        if (key := repr(plan.config["data"])) not in self._checksums:
            load_torch()
            import torch

            from harness.run.components import load_data

            feed = load_data(plan, plan.pretrained(None), torch.device("cpu"), None)
            self._checksums[key] = feed.info.fingerprint
        return self._checksums[key]


def _placeless(config: Config) -> str:
    moves = {key: "" for key in identity_keys(config) if is_location(key) and key != "init_from"}
    return config_hash(identity_keys(config) | moves)
