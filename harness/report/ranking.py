"""Rank settings over their seeds, and say how far the ranking can be trusted."""

from __future__ import annotations

import math
import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.clock import parse
from harness.errors import InputError, one_of
from harness.monitor import Monitor
from harness.report.entries import Entry, varying
from harness.store.schema import Result
from harness.store.tables import EVALS
from harness.system.shell import command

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
        counts = Counter(map(_status, self.entries))
        if len(counts) == 1 and "finished" not in counts:
            return next(iter(counts))
        return ", ".join(f"{n} {status}" for status, n in counts.items())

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
    from scipy.stats import ttest_ind

    if not (a.variance_of_mean or b.variance_of_mean):
        return float(a.mean == b.mean)
    with warnings.catch_warnings(action="ignore"):  # on a row whose seeds all tie
        return float(ttest_ind(a.values, b.values, equal_var=False).pvalue)


class Ranking:
    """Rows in order of merit, and the notes that go with them."""

    def __init__(
        self,
        entries: Sequence[Entry],
        metric: str | None = None,
        best: bool = False,
        tune: str | None = None,
        configured: Mapping[str, Any] | None = None,
    ) -> None:
        """Each option defaults to the `sweep` settings in `configured`, or else the runs' own."""
        self.entries, configured = entries, configured or entries[0].config.get("sweep") or {}
        self.by_best = best or str(configured.get("rank_by")).lower() == "best"
        monitors = {entry.result.monitor for entry in entries} - {None}
        if metric is None and len(monitors) > 1:
            listed = ", ".join(sorted(map(str, monitors)))
            raise InputError(
                "--metric", f"the runs monitor different things ({listed}): choose one"
            )
        self.monitor = Monitor.parse(
            "--metric", metric or next(iter(monitors), None) or "val_loss", monitors
        )
        if metric and (known := {name for entry in entries for name in entry.result.metrics}):
            one_of("--metric", self.monitor.metric, known)
        self.columns = [key for key in varying(entries) if key != "seed"]
        grouped: defaultdict[tuple[str, ...], list[Entry]] = defaultdict(list)
        for entry in entries:
            grouped[tuple(entry.setting(key) for key in self.columns)].append(entry)
        rows = [
            Row(
                dict(zip(self.columns, cells, strict=True)),
                own,
                [v for v in map(self.value, own) if math.isfinite(v)],
            )
            for cells, own in grouped.items()
        ]
        sign = -1 if self.monitor.mode == "max" else 1
        # A setting that lost a seed ranks below all that didn't: its mean flatters it.
        self.rows = sorted(
            rows, key=lambda row: (not row.complete, sign * row.mean if row.values else math.inf)
        )
        if tune is not None:
            one_of("--tune", tune, self.columns)
        tune = tune or configured.get("tune")
        self.tune: str | None = tune if tune in self.columns and len(self.columns) > 1 else None
        self.leaders = (
            self.best_of_each([k for k in self.columns if k != self.tune])
            if self.tune
            else self.rows
        )
        """The rows that are ranked: with `tune`, each contender at its own best."""

    def value(self, entry: Entry) -> float:
        result, (name, mode) = entry.result, (self.monitor.metric, self.monitor.mode)
        if result.monitor == str(self.monitor) or result.status != "finished":
            return objective(result, "best" if self.by_best else "last")
        seen = [
            row[name] for row in EVALS.rows(entry.path) if math.isfinite(row.get(name, math.nan))
        ]
        return (
            ((max if mode == "max" else min)(seen) if self.by_best else seen[-1])
            if seen
            else math.nan
        )

    def best_of_each(self, keys: Sequence[str]) -> list[Row]:
        best: dict[tuple[str, ...], Row] = {}
        for row in self.rows:
            best.setdefault(tuple(row.settings[key] for key in keys), row)
        return list(best.values())

    @property
    def heading(self) -> str:
        return f"{'best' if self.by_best else 'last'} {self.monitor.metric}"

    def table(self, rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
        header = ["rank", *self.columns, self.heading, "runs", "status"]
        return header, [
            [
                str(i) if row.values else "",
                *row.settings.values(),
                row.score,
                str(len(row.entries)),
                row.status,
            ]
            for i, row in enumerate(rows, 1)
        ]

    def notes(self) -> list[str]:
        ranked = [row for row in self.leaders if row.values]
        if not ranked:
            return ["No run has finished."]
        notes = [*self._on_chance(ranked), *self._on_edges(ranked)]
        if (
            any(entry.result.validated_on == "test" for entry in self.entries)
            and len(self.rows) > 1
        ):
            notes.append(
                "Selected on the test set, so the best score is optimistic: set data.val_fraction."
            )
        contents = {
            (repr(e.config.get("data")), e.result.inputs["data"])
            for e in self.entries
            if e.result.inputs
        }
        if len(contents) > len(dict(contents)):
            notes.append("The data's content changed between runs that name the same data.")
        total = sum(
            entry.result.step - (entry.config.get("parent") or {}).get("step", 0)
            for entry in self.entries
        )
        computed = sum(entry.result.computed_steps for entry in self.entries)
        if computed < total:
            notes.append(
                f"Shared prefixes: {computed:,} updates were computed for "
                f"{total:,}, saving {1 - computed / total:.0%}."
            )
        return notes

    def problems(self) -> list[tuple[Entry, str]]:
        return [(e, f"{e.result.status}: {e.result.error}") for e in self.entries if e.result.error]

    def rerun(self) -> str | None:
        """The command that trains the winner again."""
        winner = self.rows[0]
        arguments = winner.entries[0].launch.command
        if not winner.values or not arguments:
            return None
        return command(*(a for a in arguments if not a.startswith(("trainer.stop_at=", "sweep."))))

    def _on_chance(self, ranked: list[Row]) -> list[str]:
        if len(ranked) < 2:
            return []
        first, second = ranked[:2]
        if min(len(first.values), len(second.values)) < 2:
            return ["With one run each, a small gap may be chance: add seed=0,1,2."]
        p = p_value(first, second)
        verdict = "is ahead of" if p < 1 - CONFIDENCE else "is not distinguishable from"
        return [
            f"± is a {CONFIDENCE:.0%} interval for the mean over seeds.",
            f"The best ({first.label()}) {verdict} the next "
            f"({second.label()}): Welch's p = {p:.2g}.",
        ]

    def _on_edges(self, ranked: list[Row]) -> list[str]:
        notes = []
        for key in self.columns:
            for row in ranked if key == self.tune else ranked[:1]:
                others = [k for k in self.columns if k != key] if key == self.tune else []
                peers = [
                    r for r in self.rows if all(r.settings[k] == row.settings[k] for k in others)
                ]
                grid = amounts(peer.settings[key] for peer in peers)
                if not grid or len(grid) < 3:
                    continue
                value, whose = (
                    grid[row.settings[key]],
                    f" for {row.label(others)}" if others else "",
                )
                if value == max(grid.values()) or 0 != value == min(grid.values()):
                    way = "larger" if value == max(grid.values()) else "smaller"
                    notes.append(
                        f"The best {key}{whose}, {row.settings[key]}, is "
                        f"on the grid's edge: try {way} values."
                    )
        return notes
