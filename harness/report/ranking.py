"""Rank settings over their seeds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from harness.errors import InputError, check_choice
from harness.monitor import Monitor
from harness.report.entries import Entry, cells_of, varying
from harness.report.optimum import Optimum, PowerLaw, amount_like, optimum
from harness.report.rows import Row, amounts, objective
from harness.store.tables import EVALS
from harness.system.shell import harness_command


class Ranking:
    """Rows in order of merit."""

    def __init__(
        self,
        entries: Sequence[Entry],
        metric: str | None = None,
        best: bool = False,
        tune: str | None = None,
        configured: Mapping[str, Any] | None = None,
        across: str | None = None,
        at: str | None = None,
    ) -> None:
        """Each option defaults to the `sweep` settings in `configured`, or else the runs' own."""
        self.entries, configured = entries, configured or entries[0].config.get("sweep") or {}
        self._are_pilots = bool(configured.get("pilots"))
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
            check_choice("--metric", self.monitor.metric, known)
        self.columns = [key for key in varying(entries) if key != "seed"]
        grouped: defaultdict[tuple[str, ...], list[Entry]] = defaultdict(list)
        columns = [cells_of(key, entries) for key in self.columns]
        for entry, *cells in zip(entries, *columns, strict=True):
            grouped[tuple(cells)].append(entry)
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
            rows,
            key=lambda row: (
                not row.complete,
                sign * row.mean if row.values else math.inf,
                -row.reached if row.pruned else 0,
            ),
        )
        if tune is not None:
            check_choice("--tune", tune, self.columns)
        tune = tune or configured.get("tune")
        self.tune: str | None = tune if tune in self.columns and len(self.columns) > 1 else None
        self.leaders = (
            self.best_of_each([k for k in self.columns if k != self.tune])
            if self.tune
            else self.rows
        )
        """The rows that are ranked: with `tune`, each contender at its own best."""
        self.across = across and check_choice(
            "--across", across, (k for k in self.columns if k != self.tune)
        )
        if across and not self.tune:
            raise InputError("--across", "needs --tune: the key whose best value moves with it")
        for flag, key in {"--tune": self.tune, "--across": self.across}.items() if across else ():
            if not amounts(row.settings[str(key)] for row in self.rows):
                raise InputError(flag, f"{key} must be numbers, or durations of one unit")
        if at and not across:
            raise InputError("--at", "is a value of the key that --across names, and there is none")
        self.at = at
        """The value of `across` to carry the optimum to."""
        self.at_amount = (
            amount_like("--at", at, [row.settings[str(self.across)] for row in self.rows])
            if at
            else None
        )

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

    def optimum(self, key: str, around: Row) -> Optimum | str | None:
        """With every other key as in that row. None if the key has under three numeric values."""
        others = [k for k in self.columns if k != key]
        peers = [r for r in self.rows if all(r.settings[k] == around.settings[k] for k in others)]
        if len(set((amounts(peer.settings[key] for peer in peers) or {}).values())) < 3:
            return None
        return optimum(peers, key, -1 if self.monitor.mode == "max" else 1)

    @cached_property
    def optima(self) -> dict[str, Optimum | str | None]:
        """That of `tune`, at each value of `across`."""
        if not (self.across and self.tune):
            return {}
        numbers = amounts(row.settings[self.across] for row in self.rows) or {}
        found = {
            r.settings[self.across]: self.optimum(self.tune, r)
            for r in self.best_of_each([self.across])
        }
        return dict(sorted(found.items(), key=lambda pair: numbers[pair[0]]))

    @cached_property
    def power_law(self) -> PowerLaw | None:
        numbers = amounts(self.optima) or {}
        found = {
            numbers[text]: own
            for text, own in self.optima.items()
            if isinstance(own, Optimum) and min(own.value, numbers[text]) > 0
        }
        return PowerLaw(found) if len(found) > 1 else None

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
                str(row.runs),
                row.status,
            ]
            for i, row in enumerate(rows, 1)
        ]

    def dropped(self) -> list[tuple[Row, str]]:
        """The settings that halving dropped, the last first, each with when and why."""
        found = [(row, row.pruned) for row in self.rows if row.pruned]
        return sorted(found, key=lambda pair: -pair[0].reached)

    def problems(self) -> list[tuple[Entry, str]]:
        return [(e, f"{e.result.status}: {e.result.error}") for e in self.entries if e.result.error]

    def rerun(self) -> str | None:
        """The command that trains the winner again. A forecast's pilots have none."""
        winner = self.rows[0]
        arguments = winner.entries[0].launch.command
        if not winner.values or not arguments or self._are_pilots:
            return None
        return harness_command(
            *(a for a in arguments if not a.startswith(("trainer.stop_at=", "sweep.")))
        )
