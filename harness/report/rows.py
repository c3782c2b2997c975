"""One combination of settings, with a run for each seed."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from harness.clock import parse
from harness.errors import InputError
from harness.report.entries import Entry
from harness.store.schema import Result

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Row:
    """One combination of settings, with a run for each seed."""

    settings: dict[str, str]
    entries: list[Entry]
    values: list[float]
    """Of the runs that finished."""

    @property
    def complete(self) -> bool:
        return len(self.values) == len(self.entries)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values) if self.values else math.nan

    @property
    def margin(self) -> float | None:
        """Half the width of Student's interval for the mean."""
        if len(self.values) < 2:
            return None
        from scipy.special import stdtrit

        quantile = float(stdtrit(len(self.values) - 1, (1 + CONFIDENCE) / 2))
        return quantile * math.sqrt(self.variance_of_mean)

    @property
    def variance_of_mean(self) -> float:
        return statistics.variance(self.values) / len(self.values)

    @property
    def score(self) -> str:
        margin = "" if self.margin is None else f" ± {self.margin:.4f}"
        return f"{self.mean:.4f}{margin}" if self.values else ""

    @property
    def status(self) -> str:
        if self.complete:
            return "finished"
        if {entry.result.status for entry in self.entries} == {"pruned"}:
            return f"pruned at {self.reached:,}"
        counts = Counter(map(_status, self.entries))
        if len(counts) == 1 and "finished" not in counts:
            return next(iter(counts))
        return ", ".join(f"{n} {status}" for status, n in counts.items())

    @property
    def runs(self) -> int:
        """The seeds that halving dropped before they began are not counted."""
        return sum(not e.result.pruned or e.result.step > e.since for e in self.entries)

    @property
    def reached(self) -> int:
        return max(entry.result.step for entry in self.entries)

    @property
    def pruned(self) -> str | None:
        """Why halving dropped it."""
        return next(filter(None, (entry.result.pruned for entry in self.entries)), None)

    def label(self, keys: Iterable[str] | None = None) -> str:
        named = self.settings if keys is None else keys
        return (
            ", ".join(f"{k.rpartition('.')[2]}={self.settings[k]}" for k in named)
            or self.entries[0].path.name
        )


def objective(result: Result, rank_by: str = "last") -> float:
    """The value that a finished run is ranked by; NaN for any other."""
    if result.status != "finished" or result.monitor is None:
        return math.nan
    value = result.metrics.get(result.monitor.partition(":")[0])
    if rank_by == "best":
        value = result.best["value"] if result.best else None
    return math.nan if value is None else float(value)


def _status(entry: Entry) -> str:
    result = entry.result
    return "not run" if result.status == "stopped" and not result.step else result.status


def amounts(values: Iterable[str]) -> dict[str, float] | None:
    """Each value as a number, if all are numbers or durations of one unit."""
    found, units = {}, set()
    for text in set(values):
        try:
            found[text], unit = float(text), ""
        except ValueError:
            try:
                amount, unit = parse("", text)
            except InputError:
                return None
            found[text] = float(amount)
        units |= {unit} if found[text] else set()
    return found if len(units) < 2 and all(map(math.isfinite, found.values())) else None


def p_value(a: Row, b: Row) -> float:
    """Welch's two-sided test that two rows have the same mean."""
    from scipy.special import stdtr  # scipy.stats takes a second to import

    if not (a.variance_of_mean or b.variance_of_mean):
        return float(a.mean == b.mean)
    variance = a.variance_of_mean + b.variance_of_mean
    freedom = 1 / sum((r.variance_of_mean / variance) ** 2 / (len(r.values) - 1) for r in (a, b))
    return float(2 * stdtr(freedom, -abs(a.mean - b.mean) / math.sqrt(variance)))
