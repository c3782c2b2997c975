"""A sweep's folder: one run folder a job, named for what decides its result."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.runs.folder import Config, RunFolder, read_json, write_json
from harness.runs.settings import digest

_SLUG_LENGTH = 60


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @property
    def scratch(self) -> Path:
        """What jobs share while the sweep is unfinished. Nothing in it is needed afterwards."""
        return self.path / ".shared"

    @property
    def stop_marker(self) -> Path:
        """Holds the number of the signal that is stopping the sweep."""
        return self.scratch / "stop"

    def launch(self) -> dict[str, Any] | None:
        """How the sweep was last started; None if this is not a sweep's folder."""
        return read_json(self.path / "sweep.json")

    def record(self, launch: Mapping[str, Any]) -> None:
        write_json(self.path / "sweep.json", launch)

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / name)

    def runs(self) -> list[RunFolder]:
        return [RunFolder(config.parent) for config in sorted(self.path.glob("*/config.yaml"))]

    def job_name(self, config: Config, swept: Iterable[str]) -> str:
        """A slug of the swept overrides, and a hash, by which a widened grid finds its old jobs."""
        code = digest(config)
        for existing in self.path.glob(f"*-{code}"):
            return existing.name
        pairs = (override.partition("=") for override in swept)
        slug = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, _, value in pairs)
        slug = re.sub(r"[^\w.-]+", "", slug.replace("%", "pc"), flags=re.ASCII).lstrip(".-")
        return f"{slug[:_SLUG_LENGTH] or 'job'}-{code}"
