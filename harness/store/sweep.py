"""A sweep's folder: one run folder a job, named for what decides its result."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.store.changes import config_hash
from harness.store.documents import record_or, write_record
from harness.store.folder import RunFolder
from harness.store.schema import Config, Launch

_REPORT = ("report.csv", "report.png", "report.html")
_SLUG_LENGTH = 60


@dataclass(frozen=True)
class SweepFolder:
    """Holds sweep.json, the jobs' folders and the report."""

    path: Path

    @property
    def scratch(self) -> Path:
        """What jobs share while the sweep is unfinished. Nothing in it is needed afterwards."""
        return self.path / ".shared"

    @property
    def stop_marker(self) -> Path:
        """Holds the number of the signal that is stopping the sweep."""
        return self.scratch / "stop"

    def exists(self) -> bool:
        """Its record may be lost: its jobs are enough."""
        jobs = self.path.glob(f"*-{'[0-9a-f]' * 10}/config.yaml")
        return (self.path / "sweep.json").is_file() or any(jobs)

    def foreign_files(self) -> list[Path]:
        """Those that a new sweep would overwrite, in a folder that holds none."""
        if self.runs() or self.launch() != Launch():
            return []
        return [path for name in ("sweep.json", *_REPORT) if (path := self.path / name).exists()]

    def launch(self) -> Launch:
        """How the sweep was last started."""
        return record_or(self.path / "sweep.json", Launch())

    def record(self, launch: Launch) -> None:
        write_record(self.path / "sweep.json", launch)

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / name)

    def runs(self) -> list[RunFolder]:
        inside = (path for path in sorted(self.path.glob("*/")) if not path.name.startswith("."))
        return [run for run in map(RunFolder, inside) if run.exists()]

    def names(self) -> dict[str, str]:
        """Its job folders, by the hash that each ends with."""
        return {path.name[-10:]: path.name for path in self.path.glob(f"*-{'[0-9a-f]' * 10}")}

    def job_name(
        self, config: Config, swept: Iterable[str], known: Mapping[str, str] | None = None
    ) -> str:
        """A slug of the swept overrides, and a hash, by which a widened grid finds its old jobs."""
        code = config_hash(config)
        if existing := (self.names() if known is None else known).get(code):
            return existing
        pairs = (override.partition("=") for override in swept)
        slug = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, _, value in pairs)
        slug = re.sub(r"[^\w.-]+", "", slug.replace("%", "pc"), flags=re.ASCII).lstrip(".-")
        return f"{slug[:_SLUG_LENGTH] or 'job'}-{code}"
