"""Tried schedules and their losses, from run folders, sweep folders and CSV logs."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness.advice.forecast.pools import Floats
from harness.errors import InputError, suggest
from harness.report.entries import Entry, read_entries
from harness.store.tables import EVALS, STEPS
from harness.system.logs import Log, Series, is_rate, reading, words

log = logging.getLogger(__name__)

MAX_UPDATES = 10**7
_LOSS = re.compile(r"loss|\b(nll|ce|xent|cross entropy|bpb|bpc)\b")
_HELD_OUT = re.compile(r"\b(val|valid|validation|eval|dev|test)\b")
_NO_LOSS = re.compile(
    r"\b(acc|accuracy|f1|auroc|auc|precision|recall|bleu|reward|perplexity|ppl)\b"
)


@dataclass(frozen=True, eq=False)
class Tried:
    """`losses[i]` was measured after update `steps[i]`, counted from 0."""

    name: str
    rates: Floats
    steps: NDArray[np.int64]
    losses: Floats
    metric: str
    entry: Entry | None = field(default=None, repr=False)
    steps_per_epoch: int | None = None
    """Known if the run went past its first epoch."""

    @property
    def diverged(self) -> bool:
        return not np.isfinite(self.losses).all() or bool(
            self.entry and self.entry.result.status == "diverged"
        )

    @property
    def warmup(self) -> int:
        return warmup_of(self.rates)


def warmup_of(rates: Floats) -> int:
    """The updates up to the first summit that is about at the peak."""
    near = int(np.argmax(rates >= 0.99 * rates.max()))
    return 1 + near + int(np.argmax(np.diff(rates[near:], append=0) <= 0))


def read_sources(sources: Iterable[str | Path], metric: str | None = None) -> list[Tried]:
    """`metric` names a loss. The default is `val_loss`, or whichever column of a log is one."""
    if metric is not None and not _LOSS.search(words(metric)):
        raise InputError(
            "--metric",
            f"{metric} is not a loss, and the law holds only for losses such as cross-entropy",
        )
    tried: list[Tried] = []
    for source in dict.fromkeys(map(str, sources)):
        if (path := Path(source).expanduser()).is_dir():
            known = {run.entry.path for run in tried if run.entry}
            entries = (
                entry for entry in read_entries([path.absolute()]) if entry.path not in known
            )
            tried += filter(None, (_of_run(entry, metric or "val_loss") for entry in entries))
        else:
            tried += _of_logs(*_files(source), metric)
    return tried


def _of_run(entry: Entry, metric: str) -> Tried | None:
    updates = [(row["step"], row.get("lr"), row.get("epoch")) for row in STEPS.rows(entry.path)]
    rates = [rate for k, (step, rate, _) in enumerate(updates) if step == k and rate is not None]
    epoch = next((int(step) for step, _, epoch in updates if epoch), None)
    if len(rates) < len(updates):
        raise InputError(entry.path / STEPS.name, "lacks the rows of some updates")
    rows = list(EVALS.rows(entry.path, len(rates)))
    if rows and metric not in rows[-1]:
        raise InputError(
            "--metric",
            f"{entry.path} has no {metric}. {suggest(metric, rows[-1].keys() - {'step', 'epoch'})}",
        )
    if not rates:
        log.warning("%s is left out: it has not been trained", entry.path.name)
        return None
    steps, losses = (
        np.array([row[key] for row in rows if metric in row]) for key in ("step", metric)
    )
    name = re.sub(r"-[0-9a-f]{10}$", "", entry.path.name)
    return Tried(
        name,
        np.array(rates),
        steps.astype(np.int64) - 1,
        losses.astype(float),
        metric,
        entry,
        epoch,
    )


def _files(source: str) -> tuple[Path, Path]:
    """Those of the losses and of the rates."""
    cuts = [(source[:i], source[i + 1 :]) for i, letter in enumerate(source) if letter == "+"]
    for names in [(source, source), *cuts]:
        losses, rates = (Path(name).expanduser() for name in names)
        if losses.is_file() and rates.is_file():
            return losses, rates
    raise InputError(
        source, "is not a run, a sweep, a CSV log, or two of those as LOSS.csv+RATES.csv"
    )


def _of_logs(losses: Path, rates: Path, metric: str | None) -> Iterator[Tried]:
    """W&B exports the runs of a chart side by side, each with its name before its columns'."""
    with reading(losses, "") as own:
        by_run = {
            run: _losses(own, columns, metric)
            for run, columns in _runs(own, own.columns(_is_loss)).items()
        }
        if losses == rates:
            if not any(map(is_rate, own.names)):
                raise ValueError(
                    f"has no column named lr. Join it with the rates' file: {losses.name}+RATES.csv"
                )
            schedules = {run: _rates(own, run, len(by_run)) for run in by_run}
    if losses != rates:
        with reading(rates, "") as theirs:
            schedules = {run: _rates(theirs, run, len(by_run)) for run in by_run}
    for run, (name, (at, values)) in by_run.items():
        where = f"{losses}{f' ({run})' if run else ''}"
        is_bare = name.lower() == "value"
        if is_bare and _NO_LOSS.search(words(losses.stem)):
            raise InputError(
                where, "by its name this is not a loss, and the law holds only for losses"
            )
        steps = np.array(at)
        if steps[-1] >= MAX_UPDATES or (steps % 1).any():
            raise InputError(where, f"its steps must count updates, and at most {MAX_UPDATES:,}")
        dense = _dense(schedules[run], int(steps[-1]) + 1, where)
        yield Tried(
            run or losses.stem,
            dense,
            steps.astype(np.int64),
            np.array(values),
            "loss" if is_bare else name.rpartition(" - ")[2],
        )


def _is_loss(name: str) -> bool:
    return bool(_LOSS.search(words(name))) and "scale" not in words(name)


def _runs(own: Log, columns: Sequence[int]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for column in columns:
        found.setdefault(own.names[column].rpartition(" - ")[0], []).append(column)
    return found or {"": []}


def _losses(own: Log, columns: list[int], metric: str | None) -> tuple[str, Series]:
    named = [i for i in columns if words(own.names[i]) in (words(metric or ""), "value")]
    held_out = [i for i in columns if _HELD_OUT.search(words(own.names[i]))]
    column = own.only(
        named if metric else held_out or columns, metric or "loss", "Choose one with --metric"
    )
    return own.names[column], own.series(column, _counter(own), any_number=True)


def _rates(own: Log, run: str, runs: int) -> Series:
    """Those under the run's name or, if the file has only one run's, those."""
    by_run = _runs(own, own.columns(is_rate))
    among = by_run.get(run, []) if max(runs, len(by_run)) > 1 else None
    return own.series(own.rates(among), _counter(own))


def _counter(own: Log) -> int:
    if own.steps is None:
        raise ValueError("has no column named step, and a forecast counts updates")
    return own.steps


def _dense(rates: Series, length: int, where: str) -> Floats:
    """On straight lines between the rows. A warmup that they begin in is taken to start at 0."""
    at, values = list(rates.at), list(rates.values)
    gap = max(np.diff([0, *at]))
    if at[-1] + gap < length - 1 and len(at) > 1 and values[-1] != values[-2]:
        raise InputError(
            where, f"its rates end at step {at[-1]:,g}, and its losses go on to {length - 1:,}"
        )
    if at[0] > 0.2 * length or not max(values):
        raise InputError(
            where, f"has no rates before step {at[0]:,g}, and the law needs the whole schedule"
        )
    if at[0] > 0 and len(at) > 1 and values[1] > values[0]:
        at, values = [0, *at], [0, *values]
    return np.asarray(np.interp(np.arange(length), at, values))
