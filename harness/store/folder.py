"""A run folder's small files, and its lock."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from harness.errors import InputError, describe_error
from harness.store.documents import read_record, record_or, write_record
from harness.store.schema import NOT_RUN, Config, Damaged, Launch, Result
from harness.store.settings import flatten, is_location
from harness.system.files import atomic_write, set_aside

log = logging.getLogger(__name__)

OWN_FILES = (
    "config.yaml",
    "launch.json",
    "result.json",
    "steps.csv",
    "evals.csv",
    "curves.png",
    "traceback.txt",
)
_SECTIONS = {"trainer", "scheduler", "optimizer", "model", "data", "task", "hooks"}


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
        cause = "is in use by another process"
        if outlives_its_holder(file := Path(lock.lock_file)):
            cause += (
                ", or was when that was killed: this file system has no flock to tell. If nothing "
                f"is running in it, remove {file}"
            )
        raise FolderInUse(folder, cause) from None
    except OSError as error:
        raise InputError(folder, f"can't be written: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def outlives_its_holder(lock: Path) -> bool:
    """Where there is no flock, a lock is a file with the holder's host and process in it."""
    with suppress(OSError):
        return lock.stat().st_size > 0
    return False


@dataclass(frozen=True)
class RunFolder:
    """One run's files. While a checkpoint is whole, the run can do without any of the others."""

    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def traceback(self) -> Path:
        return self.path / "traceback.txt"

    def exists(self) -> bool:
        return (self.path / "config.yaml").is_file() or self.has_checkpoints()

    def has_checkpoints(self) -> bool:
        return any(self.checkpoints.glob("step-*.pt"))

    def is_blank(self) -> bool:
        """True if it holds no run, or one that failed before it had saved anything."""
        return not self.exists() or (
            self.result().status == "failed" and not self.has_checkpoints()
        )

    def foreign_files(self) -> list[Path]:
        """Those that a new run would overwrite, in a folder that holds none."""
        found = [] if self.exists() else [p for n in OWN_FILES if (p := self.path / n).exists()]
        with suppress(Damaged):  # a kill can come between launch.json and config.yaml
            if len(found) == 1 and read_record(self.path / "launch.json", Launch):
                return []
        return found

    def config(self) -> Config:
        """From config.yaml or, if that is lost, from the newest checkpoint."""
        if not self.exists():
            cause = "has no config.yaml" if self.path.is_dir() else "no such folder"
            raise InputError(self.path, f"is not a run folder: {cause}")
        try:
            return self._written_config()
        except Damaged:
            from harness.store.checkpoint import Checkpoints

            if newest := Checkpoints(self.checkpoints).newest():
                return newest.config
            raise

    def launch(self) -> Launch:
        return record_or(self.path / "launch.json", Launch())

    def result(self) -> Result:
        return record_or(self.path / "result.json", NOT_RUN)

    def create(self, config: Config, launch: Launch) -> None:
        write_record(self.path / "launch.json", launch)
        self._write_config(config)

    def mend(self, config: Config, launch: Launch) -> None:
        """Write again whichever of `create`'s files is missing or damaged."""
        if self.launch() == Launch():
            write_record(self.path / "launch.json", launch)
        try:
            self._written_config()
        except Damaged as error:
            path = self.path / "config.yaml"
            kept = f", and the old one kept as {set_aside(path).name}" if path.exists() else ""
            log.warning("%s. It is written anew from the checkpoint%s", error, kept)
            self._write_config(config)

    def write_result(self, result: Result) -> None:
        write_record(self.path / "result.json", result)

    def write_failure(self, reached: Result, cause: Exception | str) -> None:
        error = cause if isinstance(cause, str) else describe_error(cause)
        self.write_result(replace(reached, status="failed", error=error))
        if isinstance(cause, Exception):
            with atomic_write(self.traceback) as file:
                file.writelines(traceback.format_exception(cause))

    def _written_config(self) -> Config:
        path = self.path / "config.yaml"
        try:
            config = yaml.load(path.read_bytes(), yaml.CSafeLoader)
        except (OSError, yaml.YAMLError) as error:
            raise Damaged(path, f"can't be read ({describe_error(error)})") from error
        needed = _SECTIONS if self.has_checkpoints() else {"trainer"}
        if not isinstance(config, dict) or needed - config.keys():
            raise Damaged(path, "is not the config of a run")
        return config

    def _write_config(self, config: Config) -> None:
        with atomic_write(self.path / "config.yaml") as file:
            yaml.safe_dump(config, file, sort_keys=False, allow_unicode=True)


def check_output(flag: str, path: Path, configs: Iterable[Config] = ()) -> None:
    """Refuse to write a command's output over a run's own file, or an input of these configs."""
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(flag, f"{path} must be a file in a folder that exists")
    real = path.resolve()
    if real.name in OWN_FILES and RunFolder(real.parent).exists():
        raise InputError(flag, f"{path} is one of a run's own files. Choose another name")
    for key, value in (pair for config in configs for pair in flatten(config)):
        if is_location(key) and value is not None and Path(value).resolve() == real:
            raise InputError(flag, f"{path} is read as {key}. Choose another name")
