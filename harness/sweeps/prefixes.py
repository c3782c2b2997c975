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

from harness.engine.trainer import Intervals
from harness.errors import InputError
from harness.store.changes import MAY_CHANGE, When, prefix_hash
from harness.store.settings import flatten
from harness.store.tables import EVALS, STEPS
from harness.system.files import as_write_error

if TYPE_CHECKING:
    from harness.run.lifecycle import Run

_ALWAYS_IN_A_NAME = ("threads", "log_grad_norm", "keep_checkpoints")
"""Other settings count only when set, so that the forks of a stored sweep keep their names."""


def through_forks(run: Run, steps: Sequence[int], scratch: Path) -> Generator[int, None, None]:
    """Bring `run` to its last fork. Yields the steps that it must train up to by itself."""
    engine = run.engine
    if not all(hook.shareable or hook.reports_only for hook in run.parts.hooks.values()):
        return
    forks = dict(_named(run, [step for step in steps if step > engine.step], scratch))
    furthest = max((step for step, fork in forks.items() if fork.is_dir()), default=0)
    for step, fork in forks.items():
        if step <= engine.step or step < furthest:
            continue
        with _holding(fork, run):
            if engine.finished or engine.signal or engine.stop.number:
                return
            if fork.is_dir() and _adopt(run, fork):
                continue
            yield step
            if engine.step == step and not (engine.finished or engine.signal):
                _leave(run, fork)


def _named(run: Run, steps: list[int], scratch: Path) -> Iterator[tuple[int, Path]]:
    scheduler, intervals = run.plan.scheduler(), run.plan.intervals
    setting: list[object] = [prefix_hash(run.config), run.inputs["data"], run.world.device.type]
    flat, always = dict(flatten(run.config)), [f"trainer.{key}" for key in _ALWAYS_IN_A_NAME]
    unshared = (k for k, when in MAY_CHANGE.items() if when & When.RESUME and not when & When.SHARE)
    setting += [flat.get(key) for key in always]
    setting += [(key, flat[key]) for key in unshared if key not in always and flat.get(key)]
    setting += filter(None, [run.engine.feed.info.examples_checksum])
    history, done = hashlib.sha256(json.dumps(setting).encode()), 0
    for step in steps:
        for k in range(done, step):
            history.update(repr(scheduler.values(k)).encode())
        done, name = step, history.copy()
        name.update(_events(intervals, step).encode())
        yield step, scratch / f"fork-{step}-{name.hexdigest()[:16]}"


def _events(intervals: Intervals, step: int) -> str:
    """The evaluations and saves up to `step`. A steady period is named by its first one."""
    due = [[*filter(own, range(1, step + 1))] for own in (intervals.evaluates, intervals.saves)]
    if intervals.clock.batch_schedule or any(kept <= step for kept in intervals.keep_at):
        return repr([due, sorted(intervals.keep_at.intersection(due[1]))])
    return repr([own[0] if own else None for own in due])


@contextmanager
def _holding(fork: Path, run: Run) -> Iterator[None]:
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


def _leave(run: Run, fork: Path) -> None:
    from harness.store import checkpoint

    partial = fork.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    for table in (STEPS, EVALS):
        table.copy(run.folder.path, partial, run.engine.step)
    for path in map(run.checkpoints.path, run.checkpoints.steps()):
        with as_write_error(partial / path.name):
            shutil.copyfile(path, partial / path.name)
    checkpoint.write(partial / "state.pt", run.checkpoint(run.engine.state()))
    partial.rename(fork)


def _adopt(run: Run, fork: Path) -> bool:
    """Make the run's folder what it would be had it trained up to the fork itself.

    A fork that is not whole is removed, to be computed again.
    """
    from harness.run.upgrade import corrections
    from harness.store import checkpoint

    engine, theirs = run.engine, checkpoint.Checkpoints(fork)
    try:
        state = checkpoint.read(fork / "state.pt")
        best = [state.progress.best["step"]] if state.progress.best else []
        steps = sorted(step for step in {*theirs.steps(), *best} if step > engine.step)
        for step in steps:
            checkpoint.read(theirs.path(step))
    except InputError:
        state = None
    if state is None or run.holes(fork, state.step) or any(corrections(run.parts, state)):
        shutil.rmtree(fork)
        return False
    # Logs first and checkpoints in order: at every moment the folder can be resumed.
    run.take_logs(fork, state.step)
    for step in steps:
        earlier = checkpoint.read(theirs.path(step))
        earlier.cost.computed_steps = engine.cost.computed_steps
        run.checkpoints.save(run.checkpoint(earlier))
    state.cost.computed_steps = engine.cost.computed_steps
    engine.load_state(run.base.filled(state, engine.model))
    run.prune()
    return True
