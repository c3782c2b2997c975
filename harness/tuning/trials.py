"""Train the trials that the search asks for, and read their scores from their folders."""

from __future__ import annotations

import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from harness.errors import InputError, join_names
from harness.monitor import Monitor
from harness.run.compatibility import refuse_changed_inputs
from harness.store.folder import RunFolder
from harness.store.tables import EVALS, STEPS
from harness.sweeps.sweep import Sweep
from harness.system.process import messages_from
from harness.tuning.settings import Score, Trial
from harness.tuning.subject import Subject, Variant, train_variants

log = logging.getLogger(__name__)

VALIDATION_LOSS = Monitor("val_loss", "min")


@dataclass(frozen=True)
class Tried:
    """A trial that has ended."""

    trial: Trial
    score: Score
    run: RunFolder


class Trials:
    """The trials of one search, so far.

    They are compared by their validation loss, unless the user has set `trainer.monitor`.
    """

    def __init__(self, subject: Subject, sweep: Sweep) -> None:
        self.tried: list[Tried] = []
        plan = subject.plan
        self.monitor = plan.monitor(plan.task()) if plan.trainer.monitor else VALIDATION_LOSS
        self._by_best = plan.config.get("sweep", {}).get("rank_by") == "best"
        self._subject = subject
        self._sweep = sweep

    def train(self, trials: Sequence[Trial]) -> list[Score]:
        """Train these trials, side by side if the launcher can, and return their scores."""
        variants = [Variant(setting=each.setting, trial_updates=each.updates) for each in trials]
        # Each trial would repeat the warnings of the first.
        with messages_from(logging.ERROR if self.tried else logging.WARNING):
            runs = train_variants(self._subject, self._sweep, variants)

        scores = []
        for trial, run in zip(trials, runs, strict=True):
            shutil.rmtree(run.checkpoints, ignore_errors=True)  # those of a long or resumed trial
            _require_validation_loss(run)
            self.refuse_other_data(run)
            tried = Tried(trial, self.score(run), run)
            self.tried.append(tried)
            scores.append(tried.score)
            log.info("  %-7s  %s: %s", trial.stage, _describe(trial), self._outcome(tried.score))
        return scores

    def score(self, run: RunFolder) -> Score:
        """Return the score of a run that is over."""
        if run.result().status != "finished":
            return Score()
        evaluations = list(EVALS.rows(run.path))
        if not self._by_best:
            evaluations = evaluations[-1:]
        losses = [row["loss"] for row in STEPS.rows(run.path) if not row.get("skipped")]
        validation_loss = min(_badness(row, VALIDATION_LOSS) for row in evaluations)
        if math.isinf(validation_loss) or not losses:
            return Score()
        return Score(
            objective=min(_badness(row, self.monitor) for row in evaluations),
            validation_loss=validation_loss,
            training_loss=fmean(losses),
            first_loss=losses[0],
        )

    def value(self, score: Score) -> float:
        """Return the deciding metric as the run logged it."""
        return score.objective if self.monitor.mode == "min" else -score.objective

    def refuse_other_data(self, run: RunFolder) -> None:
        """Refuse to compare a run with earlier trials if the data has changed in between."""
        if self.tried:
            refuse_changed_inputs(self.tried[0].run.result().inputs, run.result().inputs)

    def _outcome(self, score: Score) -> str:
        if score.has_diverged:
            return "diverged"
        return f"{self.monitor.metric} {self.value(score):.4g}"


def _require_validation_loss(run: RunFolder) -> None:
    """Refuse a trial that has no validation loss at all, since it would count as diverged.

    It is recorded as failed, which leaves the folder to a mended run.
    """
    result = run.result()
    if result.status != "finished" or VALIDATION_LOSS.metric in result.metrics:
        return
    error = InputError(
        VALIDATION_LOSS.metric,
        f"is what tune compares trials by, and the run has only {join_names(result.metrics)}. "
        "Give it data.val, and a task whose metrics include `loss`",
    )
    run.write_failure(result, str(error))
    raise error


def _describe(trial: Trial) -> str:
    if trial.stage == "shape":
        return f"{trial.updates:,} updates of {trial.setting.shape}"
    if trial.stage == "warmup":
        return f"{trial.updates:,} updates with a {trial.setting.warmup} warmup"
    return f"{trial.updates:,} updates at {trial.setting.peak:g}"


def _badness(metrics: dict[str, float], monitor: Monitor) -> float:
    value = metrics.get(monitor.metric, math.nan)
    if not math.isfinite(value):
        return math.inf
    return value if monitor.mode == "min" else -value
