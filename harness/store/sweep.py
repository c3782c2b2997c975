"""Find and name the files of a sweep's folder, which holds one run folder for each job."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InputError
from harness.redaction import without_held_references
from harness.store import migrate
from harness.store.changes import HASH_LENGTH, config_hash
from harness.store.documents import format_of, record_or, write_record
from harness.store.folder import RunFolder
from harness.store.schema import FORMAT, Config, Launch, defaults_format
from harness.store.secrets import unresolved_keys
from harness.store.signatures import sign_launch, without_foreign_places

_SWEEP_FILES = ("sweep.json", "report.csv", "report.png", "report.html")
_JOB_FOLDER_GLOB = "*-" + "[0-9a-f]" * HASH_LENGTH
_MAX_SLUG_LENGTH = 60


@dataclass(frozen=True)
class SweepFolder:
    """The folder of one sweep. It holds sweep.json, the jobs' folders and the report."""

    path: Path

    @property
    def launch_file(self) -> Path:
        """The file that says how the sweep was last started."""
        return self.path / "sweep.json"

    @property
    def scratch(self) -> Path:
        """The folder for what jobs share. Nothing in it is needed once the sweep has finished."""
        return self.path / ".shared"

    @property
    def stop_marker(self) -> Path:
        """The file that holds the number of the signal that is stopping the sweep."""
        return self.scratch / "stop"

    def exists(self) -> bool:
        """Return whether the folder holds a sweep. A job is enough, as sweep.json may be lost."""
        if self.launch_file.is_file():
            return True
        return any(self.path.glob(f"{_JOB_FOLDER_GLOB}/config.yaml"))

    def foreign_files(self) -> list[Path]:
        """Return the files that a new sweep would overwrite here, and that belong to no sweep."""
        if self.runs() or record_or(self.launch_file, Launch()) != Launch():
            return []
        paths = [self.path / name for name in _SWEEP_FILES]
        return [path for path in paths if path.exists()]

    def launch(self) -> Launch:
        """Return how the sweep was last started, or an empty record if sweep.json is lost.

        Someone else's record lacks the places that they would have code come from.
        """
        return without_foreign_places(record_or(self.launch_file, Launch()), self.path)

    def record(self, launch: Launch) -> None:
        """Write how the sweep was started to sweep.json."""
        write_record(self.launch_file, sign_launch(launch))

    def defaults_format(self) -> int:
        """Return the format whose defaults the sweep's jobs go by: the one that it began in.

        A job tells, since sweep.json is written anew at each start.
        """
        versions = []
        for run in self.runs():
            with suppress(InputError):  # a damaged job will be refused by itself
                versions.append(defaults_format(run.config()))
        return min(versions, default=FORMAT)

    def run(self, name: str) -> RunFolder:
        """Return the folder of the job with this name, which need not exist yet."""
        return RunFolder(self.path / name)

    def has_job(self, run: RunFolder) -> bool:
        """Return whether a run folder lies in this one, and is named as a job is."""
        return run.path.parent == self.path and run.path.match(_JOB_FOLDER_GLOB)

    def runs(self) -> list[RunFolder]:
        """Return the subfolders that hold a run, sorted by name. Hidden ones are left out."""
        runs = []
        for path in sorted(self.path.glob("*/")):
            run = RunFolder(path)
            if not path.name.startswith(".") and run.exists():
                runs.append(run)
        return runs

    def names(self) -> dict[str, str]:
        """Return the names of the job folders, by the hash of each one's config."""
        names = {}
        for path in self.path.glob(_JOB_FOLDER_GLOB):
            run = RunFolder(path)
            job_hash = path.name[-HASH_LENGTH:]
            if migrate.hashed_secrets(format_of(run.launch_file)):
                with suppress(InputError):  # a damaged job keeps the hash in its name
                    config = run.config()
                    job_hash = config_hash(config) if unresolved_keys(config) else job_hash
            names[job_hash] = path.name
        return names

    def job_name(
        self, config: Config, swept: Iterable[str], known: Mapping[str, str] | None = None
    ) -> str:
        """Return the name of a job's folder: a slug of the `swept` overrides, then a config hash.

        A folder that already has the hash keeps its name, so a widened grid finds its old jobs.
        `known` is the result of `names()`, which saves listing the folder for each job.
        """
        if known is None:
            known = self.names()
        job_hash = config_hash(config)
        if job_hash in known:
            return known[job_hash]
        return f"{_slug(swept)}-{job_hash}"


def _slug(overrides: Iterable[str]) -> str:
    """Turn overrides such as `optimizer.lr=0.1` and `seed=2` into `lr-0.1_seed-2`."""
    parts = []
    for override in overrides:
        key, _, value = without_held_references(override).partition("=")
        short_key = key.rpartition(".")[2]
        parts.append(f"{short_key}-{value}")
    slug = "_".join(parts).replace("%", "pc")
    slug = re.sub(r"[^\w.-]+", "", slug, flags=re.ASCII)
    slug = slug.lstrip(".-")  # so that the folder is not hidden, nor taken for a flag
    return slug[:_MAX_SLUG_LENGTH] or "job"
