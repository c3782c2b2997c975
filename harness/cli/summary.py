"""What a run says when it ends."""

from __future__ import annotations

import logging
import shlex
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness.advice.forecast.pilots import forecast_after
from harness.run.divergence import recovery_arguments
from harness.run.start import Outcome
from harness.store.folder import RunFolder
from harness.system.shell import harness_command, short_path

if TYPE_CHECKING:
    from harness.sweeps.sweep import Sweep

log = logging.getLogger(__name__)


def metrics_line(metrics: Mapping[str, float | None]) -> str:
    return "  ".join(
        f"{name} {'nan' if v is None else format(v, '.4f')}" for name, v in metrics.items()
    )


def close(outcome: Outcome, folder: Path, again: Sequence[str] = ()) -> int:
    """Print the summary, and return the exit status. `again` are overrides that a resume needs."""
    result, already = outcome
    where, reached = short_path(folder), f"step {result.step:,} of {result.total_steps:,}"
    if result.status == "diverged":
        headline = f"diverged: {result.error}"
    elif result.status == "stopped":
        why = f"stopped by {signal.Signals(result.signal).name}" if result.signal else "paused"
        headline = f"{why} at {reached}, and saved"
    elif result.step < result.total_steps:
        headline = f"finished early at {reached}, in {result.elapsed:.1f} s"
    else:
        headline = f"finished {result.step:,} updates in {result.elapsed:.1f} s"
    rows = {"last": metrics_line(result.metrics), "test": metrics_line(result.test or {})}
    if best := result.best:
        caveat = " (selected on the test set)" if result.validated_on == "test" else ""
        rows["best"] = f"{best['metric']} {best['value']:.4f} at step {best['step']:,}{caveat}"
    if result.skipped_steps:
        rows["skipped"] = f"{result.skipped_steps:,} of the updates, by a hook or for fp16 overflow"
    rows["folder"] = f"{where}  (curves.png, steps.csv, evals.csv, checkpoints/)"
    if (folder / "tensorboard").is_dir():
        rows["curves"] = f"tensorboard --logdir {shlex.quote(where)}"
    if result.status == "stopped":
        rows["resume"] = harness_command("resume", where, *again)
    elif result.status == "diverged":
        rows["go on"] = harness_command(*recovery_arguments(RunFolder(folder)))
    elif result.status == "finished":
        rows["model"] = f"harness.load_model({where!r})"
    log.info("%s", f"nothing to do: this run already {headline}" if already else headline)
    for label, text in rows.items():
        if text:
            log.info("  %-7s %s", label, text)
    if result.status == "stopped" and result.signal:
        return 128 + result.signal
    return 1 if result.status == "diverged" else 0


def close_sweep(sweep: Sweep) -> int:
    """Returns the exit status. A diverged job is a result, not a failure."""
    results = sweep.results()
    statuses = {result.status for result in results}
    if "stopped" in statuses:
        again = harness_command("resume", short_path(sweep.folder.path))
        print(f"Some jobs are unfinished. Go on with:\n  {again}")
    elif pilots := forecast_after(sweep.folder):
        print(
            "Forecast other schedules from these, or find the best one, with:\n  "
            f"{harness_command(*pilots)}"
        )
    number = sweep.signal or max((r.signal for r in results if r.status == "stopped"), default=0)
    return 128 + number if number else int("failed" in statuses)
