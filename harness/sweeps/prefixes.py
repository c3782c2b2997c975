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
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from harness.build import Plan
from harness.engine import checkpoint
from harness.errors import InputError
from harness.run import Run
from harness.runs.folder import Config
from harness.runs.tables import EVALS, STEPS
from harness.sweeps.jobs import family

_WORTH_SHARING = 2


def common_updates(plan: Plan, other: Plan) -> int:
    """For how many updates two jobs of one family are the same run, saves and evaluations too."""
    ours, theirs = plan.scheduler(), other.scheduler()
    if not (ours.shareable and theirs.shareable):
        return 0
    a, b = plan.timetable, other.timetable
    # A job evaluates or saves where it ends, which its sibling would not.
    limit = min(a.stop_at, b.stop_at) - 1
    for periods in ((a.eval_every, b.eval_every), (a.checkpoint_every, b.checkpoint_every)):
        if periods[0] != periods[1]:
            limit = min(limit, *(period - 1 for period in periods if period))
    return next((k for k in range(limit) if ours.values(k) != theirs.values(k)), limit)


def share(run: Run, plan: Plan, siblings: Iterable[Config], scratch: Path) -> None:
    """Bring `run` to its last fork, computing only what no sibling has."""
    engine = run.engine
    if not all(hook.shareable for hook in engine.hooks.values()):
        return
    steps = set()
    for sibling in siblings:
        try:
            steps.add(common_updates(plan, Plan(sibling, plan.units)))
        except InputError:
            continue  # that job fails by itself
    forks = dict(_named(run, sorted(step for step in steps if step >= _WORTH_SHARING), scratch))
    furthest = max((step for step, fork in forks.items() if fork.is_dir()), default=0)
    for step, fork in forks.items():
        if step <= engine.step or step < furthest:
            continue
        with _holding(fork, run):
            if engine.finished or engine.signal or engine.stop.number:
                return
            if fork.is_dir() and _adopt(run, fork):
                continue
            engine.fit(step)
            if engine.step == step and not (engine.finished or engine.signal):
                _leave(run, fork)


def _named(run: Run, steps: list[int], scratch: Path) -> Iterator[tuple[int, Path]]:
    parts, trainer = run.parts, run.config["trainer"]
    setting = [family(run.config), run.inputs["data"], parts.world.device.type]
    setting += [trainer[key] for key in ("threads", "log_grad_norm", "keep_checkpoints")]
    history, done = hashlib.sha256(json.dumps(setting).encode()), 0
    for step in steps:
        for k in range(done, step):
            history.update(repr(parts.scheduler.values(k)).encode())
        done, name = step, history.copy()
        periods = (parts.timetable.eval_every, parts.timetable.checkpoint_every)
        name.update(repr([p if p and p <= step else None for p in periods]).encode())
        yield step, scratch / f"fork-{step}-{name.hexdigest()[:16]}"


@contextmanager
def _holding(fork: Path, run: Run) -> Iterator[None]:
    """Hold the fork's lock, or give up waiting for it when a signal arrives."""
    lock = FileLock(fork.with_suffix(".lock"))
    while not (lock.is_locked or run.engine.stop.number):
        try:
            lock.acquire(timeout=0.2, poll_interval=0.02)
        except Timeout:
            continue
    try:
        yield
    finally:
        lock.release()


def _leave(run: Run, fork: Path) -> None:
    partial = fork.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    for table in (STEPS, EVALS):
        table.copy(run.folder.path, partial, run.engine.step)
    for path in map(run.checkpoints.path, run.checkpoints.steps()):
        shutil.copyfile(path, partial / path.name)
    checkpoint.write(partial / "state.pt", run.state())
    partial.rename(fork)


def _adopt(run: Run, fork: Path) -> bool:
    """Make the run's folder what it would be had it trained up to the fork itself."""
    theirs = checkpoint.Checkpoints(fork)
    own = run.about()
    computed = run.engine.computed_steps
    try:
        state = checkpoint.read(fork / "state.pt")
        # Logs first and checkpoints in order: at every moment the folder can be resumed.
        run.take_logs(fork, state["step"])
        for step in theirs.steps():
            if step > run.engine.step:
                earlier = checkpoint.read(theirs.path(step))
                earlier["cost"]["computed_steps"] = computed
                run.checkpoints.save(earlier | own)
    except checkpoint.DamagedCheckpoint:
        shutil.rmtree(fork)
        return False
    state["cost"]["computed_steps"] = computed
    run.engine.load_state_dict(state)
    run.prune()
    return True
