"""Group runs by their settings, and order the groups by their mean score over seeds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from harness.config.overrides import quote
from harness.errors import InputError, check_choice, check_name
from harness.monitor import Monitor
from harness.report.columns import column_cells, varying_keys
from harness.report.entries import Entry
from harness.report.optimum import MIN_GRID_POINTS, Estimate, PowerLaw, fit_optimum
from harness.report.quantities import parse_numbers
from harness.report.rows import Row, objective
from harness.store.origins import OriginCopy, origin_of
from harness.store.tables import EVALS
from harness.system.shell import harness_command, short_path


class Ranking:
    """The runs of a report, in rows that share every setting but the seed, with the best first.

    Args:
        entries: The runs.
        metric: What to rank by, such as `val_loss:min`. The default is what the runs monitored.
        best: Whether a run's score is its best evaluation, in place of its last.
        tune: A key, such as the rate, at whose best value everything else is compared.
        sweep_settings: The `sweep` section of a config, which gives the defaults of `best` and
            `tune`. The default is the first run's.
        across: A numeric key, such as the width, against which the best `tune` is fitted.
        at: A value of `across` at which to predict the best `tune`.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        metric: str | None = None,
        best: bool = False,
        tune: str | None = None,
        sweep_settings: Mapping[str, Any] | None = None,
        across: str | None = None,
        at: str | None = None,
    ) -> None:
        sweep_config = sweep_settings or entries[0].config.get("sweep") or {}
        self.entries = entries
        self._are_pilots = bool(sweep_config.get("pilots"))
        self.by_best = best or str(sweep_config.get("rank_by")).lower() == "best"
        self.monitor = _choose_monitor(entries, metric)
        self.columns = [key for key in varying_keys(entries) if key != "seed"]
        """The keys that tell the rows apart."""
        self.rows = sorted(self._group_into_rows(), key=self._sort_key)

        self.tune = self._choose_tune(tune, sweep_config.get("tune"))
        self.contenders = self.rows
        """The rows that are compared. With `tune`, each is at its best value of that key."""
        if self.tune:
            self.contenders = self.best_of_each(self.columns_except(self.tune))
        self.across = self._check_across(across) if across else None
        self.at = at
        self.at_number = self._parse_at(at) if at else None

    @property
    def heading(self) -> str:
        """What the rows are ranked by, such as `last val_loss`."""
        evaluation = "best" if self.by_best else "last"
        return f"{evaluation} {self.monitor.metric}"

    @cached_property
    def validation_sets_differ(self) -> bool:
        """Whether the metric was measured on data that differs in both settings and content."""
        fingerprints = {entry.result.inputs.get("data") for entry in self.entries} - {None}
        settings = set()
        for entry in self.entries:
            keys = _validation_set_keys(entry, self.monitor.metric)
            settings.add(tuple(entry.setting(key) for key in keys))
        return len(fingerprints) > 1 and len(settings) > 1

    def score_of(self, entry: Entry) -> float:
        """Return the value that a run is ranked by, or NaN if it has none."""
        result = entry.result
        if result.monitor == str(self.monitor) or result.status != "finished":
            return objective(result, "best" if self.by_best else "last")

        # The run monitored something else, so its result does not say which evaluation was best.
        values = []
        for evaluation in EVALS.rows(entry.path):
            value = evaluation.get(self.monitor.metric, math.nan)
            if math.isfinite(value) and evaluation["step"] > entry.branch_step:
                values.append(value)
        if not values:
            return math.nan
        if not self.by_best:
            return values[-1]
        return max(values) if self.monitor.mode == "max" else min(values)

    def columns_except(self, key: str | None) -> list[str]:
        """Return the columns other than `key`."""
        return [column for column in self.columns if column != key]

    def rows_matching(self, reference: Row, keys: Sequence[str]) -> list[Row]:
        """Return the rows that have the same values of `keys` as `reference`, the best first."""
        matches = []
        for row in self.rows:
            if all(row.settings[key] == reference.settings[key] for key in keys):
                matches.append(row)
        return matches

    def best_of_each(self, keys: Sequence[str]) -> list[Row]:
        """Return the best row for each combination of the values of `keys`, the best first."""
        best_rows: dict[tuple[str, ...], Row] = {}
        for row in self.rows:
            values = tuple(row.settings[key] for key in keys)
            best_rows.setdefault(values, row)
        return list(best_rows.values())

    def optimum(self, key: str, reference: Row) -> Estimate | str | None:
        """Estimate the best value of `key`, with every other key as in `reference`.

        Returns None if `key` has under three numeric values, or the reason if they show no optimum.
        """
        rows = self.rows_matching(reference, self.columns_except(key))
        numbers = parse_numbers(row.settings[key] for row in rows) or {}
        if len(set(numbers.values())) < MIN_GRID_POINTS:
            return None
        return fit_optimum(rows, key, self._sign)

    @cached_property
    def optima(self) -> dict[str, Estimate | str | None]:
        """The `optimum` of `tune` at each value of `across`, in ascending order of those."""
        if not (self.across and self.tune):
            return {}
        optima = {}
        for row in self.best_of_each([self.across]):
            optima[row.settings[self.across]] = self.optimum(self.tune, row)
        scales = parse_numbers(optima) or {}
        return {text: optima[text] for text in sorted(optima, key=scales.__getitem__)}

    @cached_property
    def power_law(self) -> PowerLaw | None:
        """How the best `tune` scales with `across`, if it was found at two or more values."""
        scales = parse_numbers(self.optima) or {}
        positive_optima = {}
        for text, optimum in self.optima.items():
            if isinstance(optimum, Estimate) and min(optimum.value, scales[text]) > 0:
                positive_optima[scales[text]] = optimum
        return PowerLaw(positive_optima) if len(positive_optima) > 1 else None

    def table(self, rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
        """Return the header and the cells of a table that ranks `rows` in the order given."""
        header = ["rank", *self.columns, self.heading, "runs", "status"]
        body = []
        for rank, row in enumerate(rows, 1):
            rank_cell = str(rank) if row.scores else ""
            results = [row.format_mean(), str(row.run_count), row.status]
            body.append([rank_cell, *row.settings.values(), *results])
        return header, body

    def pruned_rows(self) -> list[Row]:
        """Return the rows that halving pruned, starting with those that lasted longest."""
        pruned = [row for row in self.rows if row.prune_reason]
        return sorted(pruned, key=lambda row: -row.last_step)

    def failures(self) -> list[tuple[Entry, str]]:
        """Return each run that diverged or failed, with its status and error as one text."""
        failures = []
        for entry in self.entries:
            if entry.result.error:
                failures.append((entry, f"{entry.result.status}: {entry.result.error}"))
        return failures

    def rerun_command(self) -> str | None:
        """Return the command that trains the winner again.

        A forecast's pilots have no winner, nor have runs whose scores can't be compared.
        """
        winner = self.rows[0]
        arguments = winner.entries[0].launch.command
        if not winner.scores or not arguments or self._are_pilots or self.validation_sets_differ:
            return None
        left_out = ("trainer.stop_at=", "sweep.")
        arguments = [argument for argument in arguments if not argument.startswith(left_out)]
        return harness_command(*_with_kept_origin(arguments, winner.entries[0]))

    @property
    def _sign(self) -> int:
        """The factor that turns a score into something to minimise."""
        return -1 if self.monitor.mode == "max" else 1

    def _group_into_rows(self) -> list[Row]:
        cells_by_column = [column_cells(key, self.entries) for key in self.columns]
        groups: defaultdict[tuple[str, ...], list[Entry]] = defaultdict(list)
        for index, entry in enumerate(self.entries):
            values = tuple(cells[index] for cells in cells_by_column)
            groups[values].append(entry)

        rows = []
        for values, entries in groups.items():
            settings = dict(zip(self.columns, values, strict=True))
            scores = [self.score_of(entry) for entry in entries]
            finite_scores = [score for score in scores if math.isfinite(score)]
            rows.append(Row(settings, entries, finite_scores))
        return rows

    def _sort_key(self, row: Row) -> tuple[bool, float, int]:
        # A setting that lost a seed ranks below all that didn't: its mean flatters it.
        has_lost_a_seed = not row.complete
        badness = self._sign * row.mean if row.scores else math.inf
        pruned_at = row.last_step if row.prune_reason else 0
        return has_lost_a_seed, badness, -pruned_at

    def _choose_tune(self, flag: str | None, default: str | None) -> str | None:
        """Return the key to tune, if it varies and leaves another key to compare."""
        if flag is not None:
            check_name("--tune", flag, self.columns)
        key = flag or default
        if key in self.columns and len(self.columns) > 1:
            return key
        return None

    def _check_across(self, across: str) -> str:
        across = check_choice("--across", across, self.columns_except(self.tune))
        if not self.tune:
            raise InputError("--across", "needs --tune: the key whose best value moves with it")
        for flag, key in (("--tune", self.tune), ("--across", across)):
            if not parse_numbers(row.settings[key] for row in self.rows):
                raise InputError(flag, f"{key} must be numbers, or durations of one unit")
        return across

    def _parse_at(self, at: str) -> float:
        """Return `at` as a positive number, in the unit of the values of `across`."""
        if not self.across:
            raise InputError("--at", "is a value of the key that --across names, and there is none")
        swept = [row.settings[self.across] for row in self.rows]
        numbers = parse_numbers([at, *swept])
        if not numbers or numbers[at] <= 0:
            raise InputError(
                "--at", f"must be a number above 0, in the unit of {swept[0]}, not {at}"
            )
        return numbers[at]


def _validation_set_keys(entry: Entry, metric: str) -> list[str]:
    """Return the config keys that decide on which data a run measured `metric`."""
    data_config = entry.config.get("data") or {}
    for name in data_config.get("extra_val") or ():
        if metric.startswith(f"val_{name}_"):
            return [f"data.extra_val.{name}"]
    if data_config.get("val_path"):
        return ["data.val_path", "data.val_limit"]
    return ["data._target_", "data.name", "data.path", "data.val_fraction", "data.val_limit"]


def _with_kept_origin(arguments: Sequence[str], entry: Entry) -> list[str]:
    """Point a job's command at its sweep's copy of the first weights, if their run has changed."""
    origin = origin_of(entry.config)
    copy = OriginCopy(entry.path.parent, origin) if origin else None
    if not (copy and copy.file and copy.is_outdated()):
        return list(arguments)
    if entry.parent_checkpoint:
        return ["branch", short_path(copy.file), *arguments[2:]]
    others = [argument for argument in arguments if not argument.startswith("init_from=")]
    return [f"init_from={quote(short_path(copy.file))}", *others]


def _choose_monitor(entries: Sequence[Entry], metric: str | None) -> Monitor:
    """Return the metric to rank by, with its direction: `metric`, or what the runs monitored."""
    monitors = {entry.result.monitor for entry in entries} - {None}
    if metric is None and len(monitors) > 1:
        listed = ", ".join(sorted(map(str, monitors)))
        raise InputError("--metric", f"the runs monitor different things ({listed}): choose one")
    default = next(iter(monitors), None) or "val_loss"
    monitor = Monitor.parse("--metric", metric or default, monitors)

    logged_metrics: set[str] = set()
    for entry in entries:
        logged_metrics.update(entry.result.metrics)
    if metric and logged_metrics:
        check_name("--metric", monitor.metric, logged_metrics)
    return monitor
