"""Find the checkpoint that a sweep's branches leave from. The same command finds the same one."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from harness.config.app import Job
from harness.errors import InputError
from harness.run.branch import BranchPoint
from harness.run.saved import SavedCheckpoint
from harness.store.origins import OriginCopy
from harness.store.sweep import SweepFolder


@dataclass(frozen=True)
class Parent:
    """The checkpoint that a sweep's branches leave from."""

    point: BranchPoint
    origin: str
    """The path of the checkpoint in its own run, which may have pruned it by now."""
    saved: SavedCheckpoint
    """The checkpoint, from the sweep's copy if there is one."""

    def adopt(self, job: Job) -> Job:
        """Return a branch of `saved` as one of `origin`, so that it has one name at every start."""
        config = job.config | {"parent": job.config["parent"] | {"checkpoint": self.origin}}
        command = ["branch", self.origin, *job.launch.command[2:]]
        return Job(config, replace(job.launch, command=command, branch_point=self.point.arguments))


def find_parent(point: BranchPoint, folder: SweepFolder) -> Parent:
    """Return the checkpoint that `point` stood for when the sweep began, or else does now."""
    origin = _earlier_origin(point, folder)
    saved = None
    if origin is None:
        saved = point.find()
        origin = str(saved.file)
    copy = OriginCopy(folder.path, origin).file
    if copy:
        return Parent(point, origin, SavedCheckpoint.find(copy))
    if not Path(origin).is_file():
        cause = (
            "is gone, and this sweep's branches left from it. Finish those that have begun with "
            "`resume`, and use another hydra.sweep.dir for new ones"
        )
        raise InputError(origin, cause)
    return Parent(point, origin, saved or SavedCheckpoint.find(Path(origin)))


def _earlier_origin(point: BranchPoint, folder: SweepFolder) -> str | None:
    """Return the checkpoint of the jobs that were asked for by the same point, if there are any."""
    unrecorded = set()
    for run in folder.runs():
        with suppress(InputError):  # a damaged job will be refused by itself
            origin: str | None = (run.config().get("parent") or {}).get("checkpoint")
            recorded = run.launch().branch_point
            if origin and recorded == point.arguments:
                return origin
            if origin and not recorded and Path(origin).is_relative_to(point.source):
                unrecorded.add(origin)
    # Without a record, a run's one checkpoint in this sweep is taken for its newest or its best.
    if len(unrecorded) == 1 and not point.at:
        return unrecorded.pop()
    return None
