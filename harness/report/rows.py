"""A row of the ranking, which is one combination of settings, and its statistics over seeds."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from harness.report.entries import Entry
from harness.store.schema import Result

CONFIDENCE = 0.95
"""The level of every interval and significance test in a report."""


@dataclass(frozen=True)
class Row:
    """One combination of settings, with a run for each seed."""

    settings: dict[str, str]
    """The value of each of the ranking's columns."""
    entries: list[Entry]
    scores: list[float]
    """The ranked metric of each run that finished with a finite value of it."""

    @property
    def complete(self) -> bool:
        """Whether every run has a score."""
        return len(self.scores) == len(self.entries)

    @property
    def mean(self) -> float:
        """The mean score, or NaN if no run has one."""
        return statistics.fmean(self.scores) if self.scores else math.nan

    @property
    def variance_of_mean(self) -> float:
        """The square of the mean's standard error. It needs two scores."""
        return statistics.variance(self.scores) / len(self.scores)

    @property
    def margin(self) -> float | None:
        """Half the width of Student's interval for the mean, or None with under two scores."""
        if len(self.scores) < 2:
            return None
        from scipy.special import stdtrit  # the quantile function of Student's t

        quantile = float(stdtrit(len(self.scores) - 1, (1 + CONFIDENCE) / 2))
        return quantile * math.sqrt(self.variance_of_mean)

    @property
    def status(self) -> str:
        """How the runs ended, such as `finished` or `2 finished, 1 diverged`."""
        if self.complete:
            return "finished"
        if all(entry.result.status == "pruned" for entry in self.entries):
            return f"pruned at {self.last_step:,}"
        counts = Counter(_status_of(entry.result) for entry in self.entries)
        if len(counts) == 1 and "finished" not in counts:
            return next(iter(counts))
        return ", ".join(f"{count} {status}" for status, count in counts.items())

    @property
    def run_count(self) -> int:
        """The number of runs, without the seeds that halving pruned before they began."""
        count = 0
        for entry in self.entries:
            has_trained = entry.result.step > entry.branch_step
            if has_trained or not entry.result.pruned:
                count += 1
        return count

    @property
    def last_step(self) -> int:
        """The furthest update that any of the runs reached."""
        return max(entry.result.step for entry in self.entries)

    @property
    def prune_reason(self) -> str | None:
        """When and why halving pruned these settings, if it did."""
        for entry in self.entries:
            if entry.result.pruned:
                return entry.result.pruned
        return None

    def format_mean(self) -> str:
        """Return the mean and its margin as text, which is empty if no run has a score."""
        if not self.scores:
            return ""
        if self.margin is None:
            return f"{self.mean:.4f}"
        return f"{self.mean:.4f} ± {self.margin:.4f}"

    def label(self, keys: Iterable[str] | None = None) -> str:
        """Return a short name such as `lr=0.1, width=8`, from all the settings or from `keys`.

        With no settings to show, the name is that of the first run's folder.
        """
        if keys is None:
            keys = self.settings
        parts = []
        for key in keys:
            short_key = key.rpartition(".")[2]
            parts.append(f"{short_key}={self.settings[key]}")
        return ", ".join(parts) or self.entries[0].path.name


def objective(result: Result, rank_by: str = "last") -> float:
    """Return a run's monitored metric at its `last` or `best` evaluation, or NaN if unfinished."""
    if result.status != "finished" or result.monitor is None:
        return math.nan
    if rank_by.lower() == "best":
        value = result.best["value"] if result.best else None
    else:
        metric = result.monitor.partition(":")[0]
        value = result.metrics.get(metric)
    return math.nan if value is None else float(value)


def welch_p_value(first: Row, second: Row) -> float:
    """Return the p-value of Welch's two-sided t-test that two rows have the same mean."""
    # This is the distribution function of Student's t. scipy.stats takes a second to import.
    from scipy.special import stdtr

    variance = first.variance_of_mean + second.variance_of_mean
    if variance == 0:
        return float(first.mean == second.mean)
    # The degrees of freedom are Welch and Satterthwaite's.
    degrees_of_freedom = 1 / sum(
        (row.variance_of_mean / variance) ** 2 / (len(row.scores) - 1) for row in (first, second)
    )
    t_statistic = abs(first.mean - second.mean) / math.sqrt(variance)
    return float(2 * stdtr(degrees_of_freedom, -t_statistic))


def _status_of(result: Result) -> str:
    if result.status == "stopped" and not result.step:
        return "not run"
    return result.status
