"""tune.json holds what a search was asked for, and what it measured before its trials."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from harness.errors import InputError
from harness.store.documents import read_json, write_json
from harness.store.folder import RunFolder, locked
from harness.store.origins import OriginCopy, origin_of
from harness.store.schema import Config, Damaged
from harness.store.sweep import SweepFolder
from harness.tuning.final import has_begun_final_run

FILE_NAME = "tune.json"


@dataclass(kw_only=True)
class Record:
    """The content of tune.json. With the trials' folders, it is all that a restart needs."""

    run: str
    """A hash of the run that is tuned."""
    budget: float
    proxy_run: str | None = None
    """A hash of the proxy's run."""
    proxy: list[str] = field(default_factory=list)
    """The overrides that make the proxy."""
    signatures: list[str] = field(default_factory=list)
    """The user's signatures of any code that those name."""
    trains: bool = True
    is_scripted: bool = False
    """Whether a function describes the run, so that only its script can go on."""
    updates: int | None = None
    """What a duration that is a time was measured to be."""
    untrained: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The fields of each inspected model's `Untrained`, by a hash of its run."""

    @classmethod
    def read(cls, folder: SweepFolder) -> Record | None:
        """Return a folder's record, or None if `tune` has not been there."""
        path = folder.path / FILE_NAME
        content = read_json(path)
        try:
            return None if content is None else cls(**content)
        except TypeError as error:
            raise Damaged(path, f"is damaged ({error})") from error

    def write(self, folder: SweepFolder) -> None:
        """Write the record into a folder."""
        write_json(folder.path / FILE_NAME, asdict(self))

    def take_over(self, folder: SweepFolder) -> None:
        """Adopt what an earlier start measured in the folder, or refuse it if its run differs."""
        earlier = Record.read(folder)
        if earlier is None:
            if folder.runs():
                raise InputError(
                    folder.path, "holds a sweep that is not tune's. Use another folder"
                )
            return
        # The user may have mended what made it fail, and so changed what was measured.
        if _has_only_failures(folder):
            return
        if earlier.run != self.run:
            raise InputError(folder.path, "holds the search for another run. Use another folder")
        is_other_search = (earlier.budget, earlier.proxy_run) != (self.budget, self.proxy_run)
        if is_other_search and has_begun_final_run(folder):
            cause = "holds the run that another budget or proxy chose. Use another folder"
            raise InputError(folder.path, cause)
        self.updates = earlier.updates
        self.untrained = earlier.untrained


def clear_failed_start(folder: SweepFolder, configs: Iterable[Config]) -> None:
    """Remove what a search that got nowhere has left, before one with these `configs` begins.

    That is its trials, which a report would rank, and its copy of any weights that have changed.
    """
    with locked(folder.path):
        if not _has_only_failures(folder):
            return
        for run in folder.runs():
            shutil.rmtree(run.path)
        for origin in filter(None, map(origin_of, configs)):
            copy = OriginCopy(folder.path, origin)
            # If the original has gone, the copy is all that is left of it.
            if copy.is_outdated() and copy.latest_original():
                shutil.rmtree(copy.folder)


def _has_only_failures(folder: SweepFolder) -> bool:
    return all(_is_failed_trial(run) for run in folder.runs())


def _is_failed_trial(run: RunFolder) -> bool:
    """Return whether a run is a trial that failed, and left nothing to go on from."""
    has_failed = run.result().status == "failed" and not run.has_checkpoints()
    return has_failed and "trial" in run.config()
