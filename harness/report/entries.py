"""Read runs, and find the settings that tell them apart."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.store.changes import identity_keys
from harness.store.documents import read_record
from harness.store.folder import RunFolder
from harness.store.schema import NOT_RUN, Config, Launch, Result
from harness.store.settings import flatten, format_value, is_location


@dataclass(frozen=True)
class Entry:
    """One run, as the report sees it."""

    path: Path
    config: Config
    launch: Launch
    result: Result

    @cached_property
    def typed(self) -> dict[str, str]:
        """Each override's key and value."""
        pairs = (override.partition("=") for override in self.launch.overrides)
        return {key.lstrip("+~"): value for key, _, value in pairs}

    @cached_property
    def flat(self) -> dict[str, Any]:
        return dict(flatten(self.config))

    @property
    def since(self) -> int:
        """The update at which it left its trunk, if it is a branch."""
        return int(self.flat.get("parent.step", 0))

    def setting(self, key: str) -> str:
        """A config key's value or, for a group, the option chosen."""
        if key in self.flat:
            value = self.flat[key]
            if isinstance(value, float):  # Hydra's ranges give 0.17200000000000001
                value = float(f"{value:.14g}")
            return format_value(
                int(value)
                if isinstance(value, float) and value.is_integer() and value < 1e15
                else value
            )
        return self.typed.get(key) or self.launch.choices.get(key) or "null"


def read_entries(folders: Iterable[Path]) -> list[Entry]:
    """Every run at or below these folders."""
    found: dict[Path, None] = {}
    for folder in folders:
        if not folder.is_dir():
            raise InputError(folder, "no such folder")
        runs = list(_runs_below(folder))
        if not runs:
            raise InputError(folder, "holds no runs")
        found |= dict.fromkeys(runs)
    entries = []
    for run in map(RunFolder, found):
        try:
            result = read_record(run.path / "result.json", Result) or NOT_RUN
        except InputError as error:  # one damaged file must not cost the report on the rest
            result = Result(status="failed", error=str(error))
        entries.append(Entry(run.path, run.config(), run.launch(), result))
    return entries


def _runs_below(folder: Path, depth: int = 4) -> Iterable[Path]:
    run = RunFolder(folder)
    if run.has_checkpoints() or (run.exists() and (folder / "launch.json").is_file()):
        yield folder
    elif depth:
        for inner in sorted(folder.iterdir()):
            if inner.is_dir() and not inner.name.startswith("."):
                yield from _runs_below(inner, depth - 1)


def cells_of(key: str, entries: Sequence[Entry]) -> list[str]:
    """Each run's setting. Paths go without the folders that they all share."""
    cells = [entry.setting(key) for entry in entries]
    paths = [Path(cell) for cell in cells if is_location(key) and Path(cell).is_absolute()]
    shared = os.path.commonpath([path.parent for path in paths]) + os.sep if paths else ""
    return [cell.removeprefix(shared) for cell in cells]


def varying(entries: Sequence[Entry]) -> list[str]:
    """The keys that were typed with different values, and any other that those don't account for.

    So `scheduler=noam,cosine` is one column, and not one for each key that the two files differ in.
    """
    typed = dict.fromkeys(key for entry in entries for key in entry.typed)
    typed.pop("trainer.stop_at", None)  # it held only until the run was resumed
    # Data or a rates file that has only moved is no setting.
    inputs = {repr(entry.result.inputs) for entry in entries if entry.result.inputs}
    settings = dict.fromkeys(key for entry in entries for key in identity_keys(entry.config))
    origins = {(entry.since, entry.flat.get("parent.checkpoint")) for entry in entries}
    telling = ["parent.step", *["parent.checkpoint"] * (len(origins) > len(dict(origins)))]
    settings = {k: None for k in settings if not k.startswith("parent.") or k in telling}
    for key in [key for key in settings if is_location(key) and key != "init_from"]:
        if len(inputs) == 1 and not all(Path(entry.setting(key)).exists() for entry in entries):
            typed.pop(key, None), settings.pop(key)
    keys = [key for key in typed if len({entry.setting(key) for entry in entries}) > 1]
    cells = [tuple(entry.setting(key) for key in keys) for entry in entries]
    for key in settings:
        values = [entry.setting(key) for entry in entries]
        if len(set(zip(cells, values, strict=True))) > len(set(cells)):
            keys.append(key)
    return keys
