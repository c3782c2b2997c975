"""A run folder's small files, and its lock."""

from __future__ import annotations

import json
import math
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml

from harness.errors import InputError, describe
from harness.files import replacing

FORMAT = 1

Config = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a run ended, as in its result.json."""

    status: str
    """`finished`, `stopped` (to be resumed), `diverged` or `failed`."""
    step: int = 0
    total_steps: int = 0
    computed_steps: int = 0
    skipped_steps: int = 0
    elapsed: float = 0.0
    monitor: str | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    best: dict[str, Any] | None = None
    test: dict[str, float | None] | None = None
    validated_on: str | None = None
    signal: int = 0
    error: str | None = None
    threads: int | None = None
    data: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    """Checksums of the data and of any rates file."""
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def over(self) -> bool:
        """Whether starting the run again would change nothing."""
        return self.status in ("finished", "diverged")


NOT_RUN = Result(status="stopped")
"""The result of a folder that has none yet."""


def read_json(path: Path) -> dict[str, Any] | None:
    """A versioned JSON file, or None if it isn't there."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content.pop("format")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(path, f"is damaged ({error})") from error
    if version > FORMAT:
        raise InputError(
            path, f"has format {version}, and this version reads up to {FORMAT}. Upgrade"
        )
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps({"format": FORMAT, **content}, indent=2) + "\n")


class FolderInUse(InputError):
    """Another live process holds the folder."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for this process. The system frees the lock of a process that dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise FolderInUse(folder, "is in use by another process") from None
    except OSError as error:
        raise InputError(folder, f"can't be written: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def traceback(self) -> Path:
        return self.path / "traceback.txt"

    def exists(self) -> bool:
        return (self.path / "config.yaml").is_file()

    def has_checkpoints(self) -> bool:
        return any(self.checkpoints.glob("step-*.pt"))

    def config(self) -> Config:
        path = self.path / "config.yaml"
        if not self.exists():
            cause = "has no config.yaml" if self.path.is_dir() else "no such folder"
            raise InputError(self.path, f"is not a run folder: {cause}")
        try:
            config = yaml.load(path.read_bytes(), yaml.CSafeLoader)
        except yaml.YAMLError as error:
            raise InputError(path, f"is damaged ({' '.join(str(error).split())})") from error
        if not isinstance(config, dict) or "trainer" not in config:
            raise InputError(path, "is not the config of a run")
        return config

    def launch(self) -> dict[str, Any]:
        """How the run was first started: `cwd`, Hydra's `flags`, `overrides` and the `command`."""
        return read_json(self.path / "launch.json") or {}

    def create(self, config: Config, launch: Mapping[str, Any]) -> None:
        write_json(self.path / "launch.json", launch)
        with replacing(self.path / "config.yaml") as file:
            yaml.safe_dump(config, file, sort_keys=False, allow_unicode=True)

    def result(self) -> Result:
        content = read_json(self.path / "result.json")
        if content is None:
            return NOT_RUN
        return Result(**{f.name: content[f.name] for f in fields(Result) if f.name in content})

    def write_result(self, result: Result) -> None:
        write_json(self.path / "result.json", _strict(asdict(result)))

    def write_failure(self, reached: Result, cause: Exception | str) -> None:
        error = cause if isinstance(cause, str) else describe(cause)
        self.write_result(replace(reached, status="failed", error=error))
        if isinstance(cause, Exception):
            self.traceback.write_text("".join(traceback.format_exception(cause)), "utf-8")


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity: they are written as null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
