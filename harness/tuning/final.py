"""Train the chosen run in `final/`. If it diverges, go on from before that at a lower peak.

A run that diverged is moved to `diverged-1/`, `diverged-2/` and so on. All decisions follow from
those folders, so a restart makes the same ones.
"""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from statistics import fmean

from harness.config.plan import Plan
from harness.store.folder import RunFolder
from harness.store.sweep import SweepFolder
from harness.store.tables import STEPS, Row
from harness.sweeps.sweep import Sweep
from harness.tuning.settings import Setting, rounded
from harness.tuning.subject import Subject, Variant, train_variants

log = logging.getLogger(__name__)

FINAL = "final"
MOST_FALLBACKS = 3
_PEAK_DIVISOR = 2
_STRETCHES = 20
"""The training loss is averaged over this many stretches of the run."""
_SHORTEST_STRETCH = 10
_BLOW_UP_SHARE = 0.1
"""A loss has blown up if it ends having given back this share of its fall."""


@dataclass(frozen=True)
class FinalRun:
    """The last attempt at the chosen run."""

    run: RunFolder
    setting: Setting
    fallbacks: list[str]
    """A sentence on each earlier attempt."""


def train_final(subject: Subject, sweep: Sweep, setting: Setting, trial_loss: float) -> FinalRun:
    """Train the whole run. `trial_loss` is a validation loss that it should beat with ease."""
    plan = subject.plan
    safe_points = _safe_points(plan)
    keep_at = sorted({*plan.intervals.keep_at, *safe_points})
    variant = Variant(setting=setting, name=FINAL, trainer={"keep_at": keep_at})
    diverged: list[RunFolder] = []
    fallbacks = []
    for number in count(1):
        earlier = _diverged_attempt(sweep.folder, number)
        if not earlier.exists():
            (run,) = train_variants(subject, sweep, [variant])
            if number > MOST_FALLBACKS or not _has_diverged(run, trial_loss):
                break
            run.path.rename(earlier.path)

        diverged.append(earlier)
        checkpoint = _checkpoint_before_trouble(diverged, safe_points)
        lower = replace(variant.setting, peak=rounded(variant.setting.peak / _PEAK_DIVISOR))
        where = f"went on from {checkpoint.name}" if checkpoint else "began again"
        fallbacks.append(
            f"The run at a peak of {variant.setting.peak:g} diverged, and is in "
            f"{earlier.path.name}/. It {where} at {lower.peak:g}."
        )
        log.warning("%s", fallbacks[-1])
        variant = replace(variant, setting=lower, checkpoint=checkpoint)

    if run.result().status == "finished":
        _remove_safe_points(run, plan)
    return FinalRun(run, variant.setting, fallbacks)


def has_begun_final_run(folder: SweepFolder) -> bool:
    """Return whether the folder holds any attempt at the chosen run."""
    return folder.run(FINAL).exists() or _diverged_attempt(folder, 1).exists()


def _diverged_attempt(folder: SweepFolder, number: int) -> RunFolder:
    return folder.run(f"diverged-{number}")


def _safe_points(plan: Plan) -> list[int]:
    """Return the updates to save at. The run's other checkpoints depend on the time of day."""
    total = plan.intervals.clock.total
    return sorted({total * quarter // 4 for quarter in (1, 2, 3)} - {0})


def _has_diverged(run: RunFolder, trial_loss: float) -> bool:
    """Return whether the run's loss stopped being finite, or blew up and never came back."""
    result = run.result()
    if result.status != "finished":
        return result.status == "diverged"
    validation_loss = result.metrics.get("val_loss")
    if validation_loss is not None and validation_loss <= trial_loss:
        return False
    # A run that has only overfitted ends with a low training loss. Noise does not lift every one
    # of the last updates.
    means = list(_smoothed_losses(run).values())
    bar = min(means) + _BLOW_UP_SHARE * (means[0] - min(means))
    last_rows = _applied_updates(run)[-_stretch_length(run) :]
    return len(means) > 1 and all(row["loss"] > bar for row in last_rows)


def _applied_updates(run: RunFolder) -> list[Row]:
    return [row for row in STEPS.rows(run.path) if not row.get("skipped")]


def _stretch_length(run: RunFolder) -> int:
    return max(_SHORTEST_STRETCH, run.result().total_steps // _STRETCHES)


def _smoothed_losses(run: RunFolder) -> dict[int, float]:
    """Return the mean training loss of each stretch of a run, by the stretch's first update."""
    rows = _applied_updates(run)
    size = _stretch_length(run)
    means = {}
    for start in range(0, len(rows) - size + 1, size):
        mean = fmean(row["loss"] for row in rows[start : start + size])
        means[int(rows[start]["step"])] = mean if math.isfinite(mean) else math.inf
    return means or {0: math.inf}


def _checkpoint_before_trouble(attempts: list[RunFolder], safe_points: list[int]) -> Path | None:
    """Return the latest checkpoint at which every attempt's loss had yet to reach its lowest."""
    onsets = []
    for attempt in attempts:
        losses = _smoothed_losses(attempt)
        onsets.append(min(losses, key=losses.__getitem__))
    for step in reversed(safe_points):
        for attempt in reversed(attempts):
            file = attempt.checkpoints / f"step-{step:08d}.pt"
            if step <= min(onsets) and file.is_file():
                return file
    return None


def _remove_safe_points(run: RunFolder, plan: Plan) -> None:
    from harness.store.checkpoint import Checkpoints

    spared = set(plan.intervals.keep_at)
    best = run.result().best
    if best:
        spared.add(best["step"])
    Checkpoints(run.checkpoints).prune(plan.trainer.keep_checkpoints, spared)
