"""Compute once the updates that several jobs have in common.

Jobs that differ only in schedule or length are the same run for as long as their scheduled values
agree. Each point where a job parts from a sibling is a fork, named by a hash of all that led up to
it. Whoever first takes a fork's lock trains up to it and leaves a snapshot; the others wait and
take the snapshot. So no order among jobs is needed, and a job that dies blocks nobody.
"""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from harness.config.extra_optimizers import ScheduledValues
from harness.engine.trainer import Intervals
from harness.errors import InputError
from harness.store.changes import MAY_CHANGE, When, prefix_hash
from harness.store.schema import Checkpoint
from harness.store.settings import flatten
from harness.store.tables import EVALS, STEPS
from harness.system.files import as_write_error

if TYPE_CHECKING:
    from harness.run.lifecycle import Run

_ALWAYS_HASHED = ("trainer.threads", "trainer.log_grad_norm", "trainer.keep_checkpoints")
"""Other settings count only when set, so that the forks of a stored sweep keep their names."""
_STATE_FILE = "state.pt"


def through_forks(run: Run, steps: Sequence[int], scratch: Path) -> Generator[int, None, None]:
    """Bring `run` to its last fork. Yields each step that it must train up to by itself."""
    engine = run.engine
    if not all(hook.shareable or hook.reports_only for hook in engine.hooks.values()):
        return
    if not engine.task.engine_findings.repeatable:  # a snapshot would lack some of its state
        return
    forks = _fork_folders(run, [step for step in steps if step > engine.step], scratch)
    furthest_snapshot = max((step for step, fork in forks.items() if fork.is_dir()), default=0)
    for step, fork in forks.items():
        if step <= engine.step or step < furthest_snapshot:
            continue
        with _locked(fork, run):
            if engine.finished or engine.signal or engine.stop.number:
                return
            if fork.is_dir() and _load_snapshot(run, fork):
                continue
            yield step
            if run.training.unsaved_state.would_lose_any():
                return
            if engine.step == step and not (engine.finished or engine.signal):
                _write_snapshot(run, fork)


def _fork_folders(run: Run, steps: Sequence[int], scratch: Path) -> dict[int, Path]:
    """Name each fork by a hash of the settings, rates, evaluations and saves that lead up to it."""
    scheduled = ScheduledValues(run.plan)
    history = hashlib.sha256(json.dumps(_shared_settings(run)).encode())
    folders = {}
    hashed_up_to = 0
    for step in steps:
        for update in range(hashed_up_to, step):
            history.update(repr(scheduled.at(update)).encode())
        hashed_up_to = step
        fork_hash = history.copy()
        fork_hash.update(_describe_events(run.plan.intervals, step).encode())
        folders[step] = scratch / f"fork-{step}-{fork_hash.hexdigest()[:16]}"
    return folders


def _shared_settings(run: Run) -> list[object]:
    """Return all, besides the schedule, that must be equal for two jobs to share updates."""
    config = run.checkpointer.config
    values = dict(flatten(config))
    settings: list[object] = [
        prefix_hash(config),
        run.checkpointer.inputs["data"],
        run.world.device.type,
    ]
    settings.extend(values.get(key) for key in _ALWAYS_HASHED)
    # A key that may change on resume is no part of `prefix_hash`, and yet may change the bits.
    for key, when in MAY_CHANGE.items():
        bars_sharing = when & When.RESUME and not when & When.SHARE
        if bars_sharing and key not in _ALWAYS_HASHED and values.get(key):
            settings.append((key, values[key]))
    if run.components.info.examples_checksum:
        settings.append(run.components.info.examples_checksum)
    return settings


def _describe_events(intervals: Intervals, step: int) -> str:
    """Describe the evaluations and saves up to `step`. A steady period needs only its first."""
    steps = range(1, step + 1)
    evaluations = list(filter(intervals.evaluates, steps))
    saves = list(filter(intervals.saves, steps))
    protected = sorted(intervals.keep_at.intersection(saves))
    if intervals.clock.batch_schedule or protected:
        return repr([[evaluations, saves], protected])
    return repr([min(evaluations, default=None), min(saves, default=None)])


@contextmanager
def _locked(fork: Path, run: Run) -> Iterator[None]:
    """Hold the fork's lock, or give up waiting for it when a signal arrives."""
    from filelock import FileLock, Timeout

    lock = FileLock(fork.with_suffix(".lock"))
    while not (lock.is_locked or run.engine.stop.number):
        try:
            lock.acquire(timeout=0.2, poll_interval=0.02)
        except Timeout:
            import_module("matplotlib.figure")  # for curves.png, while there is nothing else to do
    try:
        yield
    finally:
        lock.release()


def _write_snapshot(run: Run, fork: Path) -> None:
    """Copy the run's logs, checkpoints and present state into the fork's folder."""
    from harness.store import checkpoint

    partial = fork.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    for table in (STEPS, EVALS):
        table.copy(run.folder.path, partial, run.engine.step)
    checkpoints = run.checkpointer.checkpoints
    for step in checkpoints.steps():
        source = checkpoints.path(step)
        with as_write_error(partial / source.name):
            shutil.copyfile(source, partial / source.name)
    checkpoint.write(partial / _STATE_FILE, run.checkpointer.as_checkpoint(run.engine.state()))
    partial.rename(fork)


def _load_snapshot(run: Run, fork: Path) -> bool:
    """Make the run, and its folder, what they would be had it trained up to the fork itself.

    Returns whether that could be done. A snapshot that can't be used is removed, to be computed
    again.
    """
    from harness.store import checkpoint

    state = _read_snapshot(run, fork)
    if state is None:
        shutil.rmtree(fork)
        return False

    engine = run.engine
    checkpointer = run.checkpointer
    # Logs first and checkpoints in order, so that the folder can be resumed at every moment.
    run.copy_logs(fork, state.step)
    for file in _checkpoints_to_copy(run, fork, state):
        earlier = checkpoint.read(file)
        earlier.cost.computed_steps = engine.cost.computed_steps
        checkpointer.checkpoints.save(checkpointer.as_checkpoint(earlier))
    state.cost.computed_steps = engine.cost.computed_steps
    run.training.load_state(checkpointer.frozen_weights.restore(state, engine.model))
    checkpointer.prune(engine)
    return True


def _read_snapshot(run: Run, fork: Path) -> Checkpoint | None:
    """Return the fork's state, unless a file is damaged or this release would compute otherwise."""
    from harness.run.traits import corrections_since
    from harness.store import checkpoint

    try:
        state = checkpoint.read(fork / _STATE_FILE)
        for file in _checkpoints_to_copy(run, fork, state):
            checkpoint.read(file)
    except InputError:
        return None
    if run.missing_rows(fork, state.step) or corrections_since(state, run.training):
        return None
    return state


def _checkpoints_to_copy(run: Run, fork: Path, state: Checkpoint) -> list[Path]:
    """Return the files of the fork's checkpoints that lie ahead of the run, oldest first."""
    from harness.store.checkpoint import Checkpoints

    checkpoints = Checkpoints(fork)
    steps = set(checkpoints.steps())
    if state.progress.best:  # it must be there
        steps.add(state.progress.best["step"])
    return [checkpoints.path(step) for step in sorted(steps) if step > run.engine.step]
