"""-m: sweep, then report."""

from __future__ import annotations

from collections.abc import Callable

from omegaconf import DictConfig

from harness.cli.arguments import path
from harness.config.app import App
from harness.errors import InputError
from harness.shell import command, short
from harness.sweeps.folder import SweepFolder
from harness.sweeps.launch import Sweep
from harness.sweeps.report.entries import read_entries
from harness.sweeps.report.ranking import Ranking
from harness.sweeps.report.write import write_report
from harness.sweeps.search import search


def sweep(app: App, overrides: list[str], composed: DictConfig) -> int:
    started = Sweep(app, composed, SweepFolder(path(str(composed.hydra.sweep.dir))))
    launch = {**app.launch_record([]), "overrides": overrides}
    return reported(
        started, lambda: search(started, launch) if started.is_search else started.run_grid(launch)
    )


def reported(started: Sweep, work: Callable[[], None]) -> int:
    """Do the work and report on it, however it ends. A diverged job is a result, not a failure."""
    folder = started.folder.path
    try:
        work()
    except InputError:
        raise
    except BaseException:
        _report(started)
        raise
    statuses = _report(started)
    if "stopped" in statuses:
        print(f"Some jobs are unfinished. Go on with:\n  {command('resume', short(folder))}")
    if started.signal:
        return 128 + started.signal
    return int("failed" in statuses)


def _report(started: Sweep) -> set[str]:
    if not started.folder.runs():
        return set()
    entries = read_entries([started.folder.path])
    monitors = [entry.result.monitor for entry in entries if entry.result.monitor]
    write_report(
        Ranking(entries, next(iter(monitors), None), configured=started.settings),
        started.folder.path,
    )
    started.context.callbacks.on_multirun_end(config=started.composed, config_name=started.app.name)
    # Jobs that an earlier, different grid left in the folder are reported but not judged.
    return {e.result.status for e in entries if e.path.name in (started.names or [e.path.name])}
