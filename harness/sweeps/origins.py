"""Make a sweep's copies of the states that its jobs start from. See `harness.store.origins`."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.errors import InputError
from harness.store.folder import RunFolder
from harness.store.origins import ORIGINS_FOLDER, OriginCopy, adapter_file, origin_of
from harness.store.sweep import SweepFolder
from harness.sweeps.grid import Grid
from harness.system.process import load_torch
from harness.system.shell import short_path

log = logging.getLogger(__name__)


class OriginChanged(InputError):
    """Some jobs have started from weights of which there is no copy, and that have changed."""


def review_copies(folder: SweepFolder) -> None:
    """Deal with each copy whose origin has changed since the sweep was last started.

    If no job could start from it, the user may have mended the origin, so the copy goes.
    """
    if not (folder.path / ORIGINS_FOLDER).is_dir():
        return
    for origin, runs in _runs_by_origin(folder).items():
        copy = OriginCopy(folder.path, origin)
        if not copy.is_outdated():
            continue
        if copy.latest_original() and not any(map(has_begun, runs)):
            shutil.rmtree(copy.folder)
            continue
        log.warning(
            "%s has changed or gone since the sweep began. Its jobs all start from the sweep's "
            "copy, %s. To start from other weights, use another hydra.sweep.dir",
            short_path(Path(origin)),
            short_path(copy.file or copy.folder),
        )


def copy_origins(grid: Grid, folder: SweepFolder) -> None:
    """Copy what the grid's jobs have yet to start from. A job whose origin is lost is refused."""
    for name in grid.runnable:
        run = folder.run(name)
        config = grid.jobs[name].config
        origin = origin_of(config)
        if not origin or run.result().over or run.has_checkpoints():
            continue
        try:
            copy_origin(folder, origin)
        except OriginChanged:
            raise
        except InputError as error:
            key = "parent.checkpoint" if config.get("parent") else "init_from"
            grid.refusals[name] = InputError(key, str(error))
    if grid.jobs and not grid.runnable:
        raise next(iter(grid.refusals.values()))


def copy_origin(folder: SweepFolder, origin: str) -> None:
    """Copy an origin into the sweep's folder, unless it is there. Jobs may call this at once."""
    from filelock import FileLock

    copy = OriginCopy(folder.path, origin)
    if copy.file:
        return
    with FileLock(folder.scratch / "origins.lock"):
        if not copy.file:
            _refuse_a_changed_origin(copy, _runs_by_origin(folder).get(origin, []))
            _write_copy(copy)


def _write_copy(copy: OriginCopy) -> None:
    load_torch()
    from harness.run.saved import SavedCheckpoint
    from harness.store import checkpoint

    path = Path(copy.origin)
    adapter = adapter_file(path)
    if adapter:
        copy.write(adapter, is_of_a_run=False)
        return
    if not path.is_dir() and not checkpoint.is_run_checkpoint(checkpoint.load(path)):
        copy.write(path, is_of_a_run=False)
        return
    saved = SavedCheckpoint.find(path)
    shards = saved.checkpoint.shards
    copy.write(saved.file, is_of_a_run=True, shards=shards["folder"] if shards else None)


def _refuse_a_changed_origin(copy: OriginCopy, runs: Sequence[RunFolder]) -> None:
    """Jobs may have begun without a copy, or it was removed. Then only the files' times tell."""
    original = copy.latest_original()
    launch_files = [run.path / "launch.json" for run in runs if has_begun(run)]
    start_times = [file.stat().st_mtime for file in launch_files if file.is_file()]
    if original and start_times and original.stat().st_mtime > min(start_times):
        raise OriginChanged(
            copy.origin,
            "was written after jobs of this sweep had started from it, and the sweep has no copy "
            "of the weights that they got. Use another hydra.sweep.dir. A job that has begun can "
            "be finished by resuming its own folder",
        )


def _runs_by_origin(folder: SweepFolder) -> dict[str, list[RunFolder]]:
    runs: dict[str, list[RunFolder]] = {}
    for run in folder.runs():
        with suppress(InputError):  # a damaged job will be refused by itself
            origin = origin_of(run.config())
            if origin:
                runs.setdefault(origin, []).append(run)
    return runs


def has_begun(run: RunFolder) -> bool:
    """Return whether a run has loaded its first weights. It then records its inputs."""
    return bool(run.result().inputs) or run.has_checkpoints()
