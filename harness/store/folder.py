"""Read and write a run folder's config and records, and guard the folder against other writers."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from harness.errors import InputError, describe_error
from harness.redaction import redact
from harness.store.documents import format_of, read_record, record_or, write_record
from harness.store.schema import (
    FORMAT,
    NOT_RUN,
    Config,
    Damaged,
    Launch,
    Result,
    defaults_format,
    with_defaults_format,
)
from harness.store.secrets import withhold_secrets
from harness.store.settings import as_list, flatten, is_location
from harness.store.signatures import sign_launch, without_foreign_places
from harness.system.files import atomic_write, set_aside

log = logging.getLogger(__name__)

_RUN_FILES = (
    "config.yaml",
    "launch.json",
    "result.json",
    "steps.csv",
    "evals.csv",
    "curves.png",
    "traceback.txt",
)
_CONFIG_SECTIONS = {"trainer", "scheduler", "optimizer", "model", "data", "task", "hooks"}


class FolderInUse(InputError):
    """Another live process holds the folder's lock."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder if need be, and hold its lock, or raise `FolderInUse` without waiting.

    The system frees the lock of a process that dies.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        cause = "is in use by another process"
        lock_file = Path(lock.lock_file)
        if outlives_its_holder(lock_file):
            cause += (
                ", or was when that was killed: this file system has no flock to tell. If nothing "
                f"is running in it, remove {lock_file}"
            )
        raise FolderInUse(folder, cause) from None
    except OSError as error:
        raise InputError(folder, f"can't be written: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def outlives_its_holder(lock: Path) -> bool:
    """Return whether a lock file is of the kind that stays locked when its holder is killed.

    Where there is no flock, a lock is a file with the holder's host and process in it. Elsewhere
    the file is empty.
    """
    try:
        return lock.stat().st_size > 0
    except OSError:
        return False


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run. While a checkpoint is intact, the run can do without other files."""

    path: Path

    @property
    def checkpoints(self) -> Path:
        """The folder that holds the run's checkpoints."""
        return self.path / "checkpoints"

    @property
    def launch_file(self) -> Path:
        """The file that says how the run was started."""
        return self.path / "launch.json"

    @property
    def traceback(self) -> Path:
        """The file that holds the traceback of the error that ended the run, if one did."""
        return self.path / "traceback.txt"

    def exists(self) -> bool:
        """Return whether the folder holds a run: a config, or a checkpoint."""
        return self._config_file.is_file() or self.has_checkpoints()

    def has_checkpoints(self) -> bool:
        """Return whether there is any checkpoint file, intact or not."""
        return any(self.checkpoints.glob("step-*.pt"))

    def is_blank(self) -> bool:
        """Return whether the folder holds no run, or one that failed before it saved anything."""
        if not self.exists():
            return True
        return self.result().status == "failed" and not self.has_checkpoints()

    def foreign_files(self) -> list[Path]:
        """Return the files that a new run would overwrite here, and that belong to no run."""
        if self.exists():
            return []
        paths = [self.path / name for name in _RUN_FILES]
        existing = [path for path in paths if path.exists()]
        # A kill can come between the writing of launch.json and of config.yaml.
        if len(existing) == 1 and self._has_readable_launch():
            return []
        return existing

    def config(self) -> Config:
        """Return the run's config, from config.yaml or, if that is lost, the newest checkpoint."""
        if not self.exists():
            cause = "has no config.yaml" if self.path.is_dir() else "no such folder"
            raise InputError(self.path, f"is not a run folder: {cause}")
        try:
            return with_defaults_format(self._read_config(), self._format())
        except Damaged:
            from harness.store.checkpoint import Checkpoints

            newest = Checkpoints(self.checkpoints).newest()
            if newest is None:
                raise
            return newest.config

    def launch(self) -> Launch:
        """Return how the run was started, or an empty record if launch.json is lost.

        Someone else's record lacks the places that they would have code come from.
        """
        return without_foreign_places(record_or(self.launch_file, Launch()), self.path)

    def defaults_format(self) -> int:
        """Return the format whose defaults a run in this folder goes by: the one it began in."""
        return FORMAT if self.is_blank() else defaults_format(self.config())

    def result(self) -> Result:
        """Return how the run last ended, or `NOT_RUN` if result.json is missing or damaged."""
        return record_or(self._result_file, NOT_RUN)

    def create(self, config: Config, launch: Launch) -> None:
        """Write a new run's launch.json and config.yaml."""
        write_record(self.launch_file, sign_launch(launch, config))
        self._write_config(config)

    def mend(self, config: Config, launch: Launch) -> None:
        """Write launch.json and config.yaml again, where they are missing or damaged."""
        try:
            stored = self._read_config()
        except Damaged as error:
            backup_note = ""
            if self._config_file.exists():
                backup = set_aside(self._config_file)
                backup_note = f", and the old one kept as {backup.name}"
            log.warning("%s. It is written anew from the checkpoint%s", error, backup_note)
            self._write_config(config)
            stored = config
        if record_or(self.launch_file, Launch()) != Launch():
            return
        # A new launch.json is of the present format, so config.yaml must say if the run is older.
        marked = with_defaults_format(stored, defaults_format(config))
        if marked != stored:
            self._write_config(marked)
        write_record(self.launch_file, sign_launch(launch, config))

    def write_result(self, result: Result) -> None:
        """Write result.json."""
        write_record(self._result_file, result)

    def write_failure(self, reached: Result, cause: Exception | str) -> None:
        """Record that the run failed, with how far it had `reached`, and any traceback."""
        message = redact(cause) if isinstance(cause, str) else describe_error(cause)
        self.write_result(replace(reached, status="failed", error=message))
        if isinstance(cause, Exception):
            with atomic_write(self.traceback) as file:
                file.write(redact("".join(traceback.format_exception(cause))))

    @property
    def _config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def _result_file(self) -> Path:
        return self.path / "result.json"

    def _format(self) -> int | None:
        """Return the format of config.yaml: that of launch.json, or else of a checkpoint."""
        if self._has_readable_launch():
            return format_of(self.launch_file)
        if not self.has_checkpoints():
            return None
        from harness.store.checkpoint import Checkpoints

        newest = Checkpoints(self.checkpoints).peek()
        return defaults_format(newest.config) if newest else None

    def _has_readable_launch(self) -> bool:
        try:
            return read_record(self.launch_file, Launch) is not None
        except Damaged:
            return False

    def _read_config(self) -> Config:
        """Return what config.yaml holds, or raise `Damaged` if it is missing or incomplete."""
        path = self._config_file
        try:
            config = yaml.load(path.read_bytes(), yaml.CSafeLoader)
        except (OSError, yaml.YAMLError) as error:
            raise Damaged(path, f"can't be read ({describe_error(error)})") from error
        required = _CONFIG_SECTIONS if self.has_checkpoints() else {"trainer"}
        if not isinstance(config, dict) or not required.issubset(config):
            raise Damaged(path, "is not the config of a run")
        return config

    def _write_config(self, config: Config) -> None:
        with atomic_write(self._config_file) as file:
            yaml.safe_dump(withhold_secrets(config), file, sort_keys=False, allow_unicode=True)


def check_output(flag: str, path: Path, configs: Iterable[Config] = ()) -> None:
    """Refuse a command's output path if it is a run's own file, or an input of one of `configs`.

    `flag` is the command-line flag that gave the path, which the refusal names.
    """
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(flag, f"{path} must be a file in a folder that exists")
    resolved = path.resolve()
    if resolved.name in _RUN_FILES and RunFolder(resolved.parent).exists():
        raise InputError(flag, f"{path} is one of a run's own files. Choose another name")
    for config in configs:
        for key, value in flatten(config):
            inputs = as_list(value) if is_location(key) and value is not None else []
            if any(Path(file).resolve() == resolved for file in inputs):
                raise InputError(flag, f"{path} is read as {key}. Choose another name")
