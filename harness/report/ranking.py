"""Rank settings over their seeds, and say how far the ranking can be trusted."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from harness.errors import InputError, one_of
from harness.monitor import Monitor
from harness.report.entries import Entry, cells_of, varying
from harness.report.optimum import Optimum, PowerLaw, amount_like, optimum
from harness.report.rows import CONFIDENCE, Row, amounts, objective, p_value
from harness.store.tables import EVALS
from harness.system.shell import command


class Ranking:
    """Rows in order of merit, and the notes that go with them."""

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
            one_of("--metric", self.monitor.metric, known)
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
            one_of("--tune", tune, self.columns)
        tune = tune or configured.get("tune")
        self.tune: str | None = tune if tune in self.columns and len(self.columns) > 1 else None
        self.leaders = (
            self.best_of_each([k for k in self.columns if k != self.tune])
            if self.tune
            else self.rows
        )
        """The rows that are ranked: with `tune`, each contender at its own best."""
        self.across = across and one_of(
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

    def notes(self) -> list[str]:
        ranked = [row for row in self.leaders if row.values]
        if not ranked:
            return ["No run has finished."]
        notes = [*self._on_chance(ranked), *self._on_edges(ranked), *self._on_optima(ranked)]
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
        if self._validation_sets() > 1:
            notes.append(
                "The runs validate on different data, so their scores are not comparable. Give "
                "all the same data.extra_val, and rank by it with trainer.monitor or --metric."
            )
        total = sum(max(0, entry.result.step - entry.since) for entry in self.entries)
        computed = sum(entry.result.computed_steps for entry in self.entries)
        if computed < total:
            notes.append(
                f"Shared prefixes: {computed:,} updates were computed for "
                f"{total:,}, saving {1 - computed / total:.0%}."
            )
        if dropped := self.dropped():
            whole = sum(entry.result.total_steps - entry.since for entry in self.entries)
            notes.append(
                f"Halving dropped {len(dropped):,} of {len(self.rows):,} settings: "
                f"{computed:,} updates "
                f"were computed, of the whole grid's {whole:,}, saving {1 - computed / whole:.0%}."
            )
        return notes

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
        return command(*(a for a in arguments if not a.startswith(("trainer.stop_at=", "sweep."))))

    @property
    def _tunable(self) -> list[str]:
        """The length is a budget: that the longest run wins is no reason to widen the grid."""
        return [key for key in self.columns if key != "trainer.duration" or key == self.tune]

    def _validation_sets(self) -> int:
        """How many different ones the metric was measured on."""

        def source(entry: Entry) -> tuple[str, ...]:
            data = entry.config.get("data") or {}
            for name in data.get("extra_val") or ():
                if self.monitor.metric.startswith(f"val_{name}_"):
                    return (f"data.extra_val.{name}",)
            own = ("data._target_", "data.name", "data.path")
            return ("data.val_path",) if data.get("val_path") else own

        contents = {entry.result.inputs.get("data") for entry in self.entries} - {None}
        places = {tuple(map(entry.setting, source(entry))) for entry in self.entries}
        return min(len(contents), len(places))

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

    def _on_optima(self, ranked: list[Row]) -> list[str]:
        def told(key: str, where: str, found: Optimum | str | None) -> list[str]:
            if isinstance(found, Optimum):
                return [f"The fitted best {key}{where} is {found}."]
            return [f"The best {key}{where} {found or 'needs three values to be fitted'}."]

        if not self.across:
            fitted = {
                key: self.optimum(key, ranked[0])
                for key in ([self.tune] if self.tune else self._tunable)
            }
            where = (
                f" for {ranked[0].label(k for k in self.columns if k != self.tune)}"
                if self.tune
                else ""
            )
            return [note for key, own in fitted.items() if own for note in told(key, where, own)]
        key, law = str(self.tune), self.power_law
        notes = [
            n for at, own in self.optima.items() for n in told(key, f" at {self.across}={at}", own)
        ]
        if not law:
            return [
                *notes,
                f"A power law needs a bracketed optimum at two values of {self.across}.",
            ]
        notes.append(f"It goes as {self.across} to the power {law.exponent}.")
        if self.at_amount:
            notes.append(
                f"Carried to {self.across}={self.at}, the best {key} is {law.at(self.at_amount)}."
            )
        return notes

    def _on_edges(self, ranked: list[Row]) -> list[str]:
        notes = []
        for key in self._tunable:
            for row in ranked if key == self.tune else ranked[:1]:
                others = [k for k in self.columns if k != key] if key == self.tune else []
                peers = [
                    r for r in self.rows if all(r.settings[k] == row.settings[k] for k in others)
                ]
                grid = amounts(peer.settings[key] for peer in peers)
                if not grid or len(grid) < 3 or self.across:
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
