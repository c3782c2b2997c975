"""When a single run ends, a command prints this summary of it."""

from __future__ import annotations

import logging
import shlex
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.config.overrides import key_of
from harness.redaction import WITHHELD
from harness.run.divergence import recovery_arguments
from harness.run.start import Outcome
from harness.store.folder import RunFolder
from harness.store.schema import Result
from harness.store.settings import leaves
from harness.system.shell import harness_command, short_path

log = logging.getLogger(__name__)


def signal_exit_status(number: int) -> int:
    """Return the exit status that shells give to a process that a signal has ended."""
    return 128 + number


def metrics_line(metrics: Mapping[str, float | None]) -> str:
    """Return metrics on one line. A stored result has None for a value that is not finite."""
    parts = []
    for name, value in metrics.items():
        parts.append(f"{name} nan" if value is None else f"{name} {value:.4f}")
    return "  ".join(parts)


def summarize_run(outcome: Outcome, folder: Path, resume_overrides: Sequence[str] = ()) -> int:
    """Print how a run ended and what to do next, and return the exit status.

    `resume_overrides` are those that a later `resume` must be given again.
    """
    result, was_already_over = outcome
    if was_already_over:
        log.info("nothing to do: this run already %s", _headline(result))
    else:
        log.info("%s", _headline(result))
    rows = _result_rows(result) | _next_step_rows(result, folder, resume_overrides)
    for label, text in rows.items():
        if text:
            log.info("  %-7s %s", label, text)
    if result.status == "stopped" and result.signal:
        return signal_exit_status(result.signal)
    return 1 if result.status == "diverged" else 0


def _headline(result: Result) -> str:
    progress = f"step {result.step:,} of {result.total_steps:,}"
    if result.status == "diverged":
        return f"diverged: {result.error}"
    if result.status == "stopped":
        why = f"stopped by {signal.Signals(result.signal).name}" if result.signal else "paused"
        return f"{why} at {progress}, and saved"
    if result.step < result.total_steps:
        return f"finished early at {progress}, in {result.elapsed:.1f} s"
    return f"finished {result.step:,} updates in {result.elapsed:.1f} s"


def _result_rows(result: Result) -> dict[str, str]:
    rows = {"last": metrics_line(result.metrics), "test": metrics_line(result.test or {})}
    if _tested_the_best(result):
        rows["test"] += f"  (of the best weights, at step {result.test_step:,})"
    best = result.best
    if best:
        caveat = " (selected on the test set)" if result.validated_on == "test" else ""
        rows["best"] = f"{best['metric']} {best['value']:.4f} at step {best['step']:,}{caveat}"
    if result.skipped_steps:
        rows["skipped"] = f"{result.skipped_steps:,} of the updates, by a hook or for fp16 overflow"
    return rows


def _tested_the_best(result: Result) -> bool:
    return result.test_step not in (None, result.step)


def _next_step_rows(
    result: Result, folder: Path, resume_overrides: Sequence[str]
) -> dict[str, str]:
    where = short_path(folder)
    rows = {"folder": f"{where}  ({', '.join(_files_worth_opening(result, folder))})"}
    if (folder / "tensorboard").is_dir():
        rows["curves"] = f"tensorboard --logdir {shlex.quote(where)}"
    if result.status == "stopped":
        secrets = _secrets_to_give(RunFolder(folder), resume_overrides)
        rows["resume"] = harness_command("resume", where, *resume_overrides, *secrets)
    elif result.status == "diverged":
        rows["go on"] = harness_command(*recovery_arguments(RunFolder(folder)))
    elif result.status == "finished":
        best = ", best=True" if _tested_the_best(result) else ""
        rows["model"] = f"harness.load_model({where!r}{best})"
    return rows


def _files_worth_opening(result: Result, folder: Path) -> list[str]:
    """Return the names of the folder's main files, without any that it lacks or that is empty."""
    names = ["curves.png", "steps.csv", "evals.csv", "checkpoints/"]
    if not result.metrics:
        names.remove("evals.csv")
    return [name for name in names if (folder / name).exists()]


def _secrets_to_give(folder: RunFolder, overrides: Sequence[str]) -> list[str]:
    """Return a blank override for each secret that the folder lacks, and the overrides lack too."""
    given = set(map(key_of, overrides))
    blanks = []
    for key, value in leaves(folder.config()):
        if value == WITHHELD and key not in given:
            blanks.append(f"{key}={WITHHELD}")
    return blanks
