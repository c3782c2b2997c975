"""The ways to choose a peak that the study compares. Each gives its final run's validation loss."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median, stdev
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import harness
from harness.advice.find_lr import find_lr
from harness.config.app import App
from scripts.tune_study.runs import CHECKS_PER_RUN, cached, run
from scripts.tune_study.works import SHAPES, USUAL_SHAPE, Work

_PEAKS_IN_A_GRID = 6
_STUDENTS_T = 4.303
"""For a 95% interval over three seeds."""
_RANGE_TEST_UPDATES = 300
_OPTUNA_TRIALS_IN_A_RUN = 8
_OPTUNA_RANDOM_TRIALS = 3
_OPTUNA_RANGE = (1e-5, 1)


class Best(NamedTuple):
    """The best setting of a grid."""

    loss: float
    shape: str
    peak: float


def grid(work: Work) -> Best:
    """Train six peaks in each shape, or in one if the work is costly, and return the best."""
    shapes = list(SHAPES)[:1] if work.is_costly else list(SHAPES)
    results = []
    for shape in shapes:
        for doublings in range(_PEAKS_IN_A_GRID):
            peak = work.lowest_peak * 2**doublings
            results.append(Best(run(work, SHAPES[shape], peak)["loss"], shape, peak))
    return min(results)


def seed_interval(work: Work, best: Best) -> tuple[float, float]:
    """Return the 95% interval of the mean loss of a grid's best setting, over three seeds."""
    losses = [run(work, SHAPES[best.shape], best.peak, seed=seed)["loss"] for seed in range(3)]
    margin = _STUDENTS_T * stdev(losses) / math.sqrt(len(losses))
    return fmean(losses) - margin, fmean(losses) + margin


def tuned(work: Work, start: float, budget: float, proxy: Sequence[str] = ()) -> dict[str, Any]:
    """Run `harness.tune`, and return its `loss`, `peak` and `cost`."""
    overrides = [*work.arguments(), f"optimizer.lr={start:.3g}"]

    def measure() -> dict[str, Any]:
        with TemporaryDirectory() as folder:
            result = harness.tune(overrides, budget=budget, proxy=proxy, folder=folder)
        assert result.final
        return {
            "loss": result.final.metrics.get("val_loss") or math.inf,
            "peak": result.peak,
            "cost": result.cost,
            "is_bracketed": result.is_bracketed,
            "notes": result.notes,
            "trials": [[row["updates"], row["peak"], row.get("val_loss")] for row in result],
        }

    return cached(["tune", *overrides, f"--budget={budget}", *proxy], measure)


def with_the_defaults(work: Work) -> float:
    """Train at the default rate, with the default cosine."""
    return float(run(work, (), work.default_rate)["loss"])


def with_find_lr(work: Work) -> float:
    """Train at a tenth of the rate where a range test's loss leaves its valley, if there is one."""

    def measure() -> dict[str, Any]:
        app = App()
        config = app.job(app.compose(work.arguments())).config
        with TemporaryDirectory() as folder:
            steps = min(_RANGE_TEST_UPDATES, work.updates)
            return {"peak": find_lr(config, 1e-5, 10, steps, Path(folder))}

    peak = cached(["find-lr", *work.arguments()], measure)["peak"]
    if isinstance(peak, str):
        return math.nan
    return float(run(work, USUAL_SHAPE, peak)["loss"])


def with_optuna(work: Work) -> float:
    """Return the median over the sampler's seeds. A costly work has only one."""
    seeds = range(1 if work.is_costly else 3)
    return float(
        median(run(work, USUAL_SHAPE, _optunas_peak(work, seed))["loss"] for seed in seeds)
    )


def _optunas_peak(work: Work, seed: int) -> float:
    """Spend one run's updates on TPE with median pruning.

    A whole run as a trial would use them all at once, so a trial is an eighth of one.
    """
    import optuna

    optuna.logging.set_verbosity(logging.ERROR)
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=_OPTUNA_RANDOM_TRIALS),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=_OPTUNA_RANDOM_TRIALS),
    )
    length = work.updates // _OPTUNA_TRIALS_IN_A_RUN
    spent = 0
    while spent + length <= work.updates:
        trial = study.ask()
        peak = _on_the_lattice(work, trial.suggest_float("peak", *_OPTUNA_RANGE, log=True))
        trial.set_user_attr("peak", peak)
        outcome = run(work, USUAL_SHAPE, peak, length)
        # The pruner is replayed on the trial's log, and only the updates up to its verdict count.
        for part, loss in enumerate(outcome["training"][:-1], start=1):
            trial.report(loss, part)
            if trial.should_prune():
                spent += length * part // CHECKS_PER_RUN
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            spent += outcome["updates"]
            study.tell(trial, outcome["loss"])
    return float(study.best_trial.user_attrs["peak"])


def _on_the_lattice(work: Work, peak: float) -> float:
    """Round a peak to the grid's, or to halfway between two, so that runs can be used again."""
    half_doublings = round(2 * math.log2(peak / work.lowest_peak))
    return float(work.lowest_peak * 2 ** (half_doublings / 2))
