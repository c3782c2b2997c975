"""Find the run folders below some folders, and read what each one stored."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.config.overrides import key_of
from harness.config.secrets import withhold_in_override
from harness.errors import InputError
from harness.store.documents import read_record
from harness.store.folder import RunFolder
from harness.store.schema import NOT_RUN, Config, Launch, Result
from harness.store.secrets import secret_keys, withhold_secrets
from harness.store.settings import flatten, format_value

_MAX_DEPTH = 4  # how many levels of subfolders are searched for runs
_MAX_SHOWN_AS_INT = 1e15  # larger floats keep their exponent


@dataclass(frozen=True)
class Entry:
    """One run folder, with its config, the command that launched it and its result."""

    path: Path
    config: Config
    launch: Launch
    result: Result

    @cached_property
    def overrides(self) -> dict[str, str]:
        """The value of each command-line override as it was typed, by its key without + or ~."""
        values = {}
        for override in self.launch.overrides:
            key, _, value = override.partition("=")
            values[key.lstrip("+~")] = value
        return values

    @cached_property
    def flat_config(self) -> dict[str, Any]:
        """The config's values by dotted key. A trial's duration is that of the trial."""
        values = dict(flatten(self.config))
        values["trainer.duration"] = values.get("trial.updates") or values.get("trainer.duration")
        return values

    @property
    def branch_step(self) -> int:
        """The update at which the run branched from its parent, or 0 if it is not a branch."""
        return int(self.flat_config.get("parent.step", 0))

    @property
    def parent_checkpoint(self) -> str | None:
        """The checkpoint that the run branched from, if it is a branch."""
        return self.flat_config.get("parent.checkpoint")

    def setting(self, key: str) -> str:
        """Return a config key's value as text or, for a config group, the option chosen."""
        if key not in self.flat_config:
            return self.overrides.get(key) or self.launch.choices.get(key) or "null"
        value = self.flat_config[key]
        if isinstance(value, float):
            value = float(f"{value:.14g}")  # Hydra's ranges give 0.17200000000000001
            if value.is_integer() and value < _MAX_SHOWN_AS_INT:
                value = int(value)
        return format_value(value)


def read_entries(folders: Iterable[Path]) -> list[Entry]:
    """Read every run at or below `folders`, once each. A folder with no runs is refused."""
    run_paths: list[Path] = []
    for folder in folders:
        if not folder.is_dir():
            raise InputError(folder, "no such folder")
        paths_below = list(_find_runs(folder, _MAX_DEPTH))
        if not paths_below:
            raise InputError(folder, "holds no runs")
        run_paths += paths_below
    return [_read_entry(RunFolder(path)) for path in dict.fromkeys(run_paths)]


def holds_runs(folder: Path) -> bool:
    """Return whether a folder is a run, or has any below it."""
    return next(_find_runs(folder, _MAX_DEPTH), None) is not None


def _find_runs(folder: Path, depth: int) -> Iterator[Path]:
    """Yield `folder` if it is a run, and otherwise the runs up to `depth` levels below it."""
    run = RunFolder(folder)
    if run.has_checkpoints() or (run.exists() and (folder / "launch.json").is_file()):
        yield folder
    elif depth > 0:
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _find_runs(child, depth - 1)


def _read_entry(run: RunFolder) -> Entry:
    try:
        result = read_record(run.path / "result.json", Result) or NOT_RUN
    except InputError as error:  # one damaged file must not cost the report on the rest
        result = Result(status="failed", error=str(error))
    # An earlier release may have stored a secret, which must not spread to a report.
    config = run.config()
    launch = run.launch()
    secrets = secret_keys(config)

    def withhold(argument: str) -> str:
        is_option = key_of(argument) in launch.choices
        return argument if is_option else withhold_in_override(argument, secrets)

    overrides = list(map(withhold, launch.overrides))
    launch = replace(launch, overrides=overrides, command=list(map(withhold, launch.command)))
    return Entry(run.path, withhold_secrets(config), launch, result)
