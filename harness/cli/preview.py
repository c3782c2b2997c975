"""Show a schedule without training. With -m, overlay several."""

from __future__ import annotations

import csv
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from hydra.types import RunMode

from harness.cli.arguments import Parser, path, refuse_sweeps
from harness.cli.chart import chart
from harness.clock import Clock, NeedsData
from harness.config.app import App, Job
from harness.config.outline import Outline
from harness.data.source import batch_ramp
from harness.errors import InputError, check_int, prefix_keys
from harness.store.folder import check_output
from harness.store.plot import picture
from harness.system.files import atomic_write
from harness.system.shell import short_path

log = logging.getLogger(__name__)

MAX_CURVES = 64
MAX_CSV_ROWS = 10**7


@dataclass(frozen=True)
class Previewed:
    label: str
    outline: Outline

    def columns(self, most: int) -> dict[str, list[float]]:
        """`step` and each scheduled value, thinned to about `most` points and the landmarks."""
        steps = self.outline.survey.steps
        steps = steps[:: -(-len(steps) // most)]
        steps = sorted(
            {*steps, *(near for k, _ in self.outline.landmarks() for near in (k, max(0, k - 1)))}
        )
        rows = [{"step": k, **self.outline.values(k)} for k in steps]
        return {name: [row[name] for row in rows] for name in rows[0]}


def run(arguments: list[str]) -> int:
    parser = Parser("preview", __doc__)
    parser.add_argument("--multirun", "-m", action="store_true", help="overlay the values of a,b,c")
    parser.add_argument(
        "--steps-per-epoch", type=int, metavar="N", help="in place of the data's size"
    )
    parser.add_argument("--csv", type=path, metavar="FILE", help="write every update's values")
    parser.add_argument(
        "--plot", type=path, metavar="FILE", help="write a picture, such as .png or .pdf"
    )
    args = parser.with_overrides(arguments)
    if args.steps_per_epoch is not None:
        check_int("--steps-per-epoch", args.steps_per_epoch)
    app = App(vars(args), to_run=False)
    composed = app.compose(args.overrides)
    if args.multirun or composed.hydra.mode == RunMode.MULTIRUN:
        points = list(
            {tuple(o for o in p if not o.startswith("seed=")): None for p in app.grid(composed)}
        )
        if len(points) > MAX_CURVES:
            raise InputError(
                "-m", f"at most {MAX_CURVES} schedules can be overlaid, not {len(points)}"
            )
        fixed = set(points[0]).intersection(*points)
        labels = [" ".join(o for o in point if o not in fixed) for point in points]
        jobs = dict(zip(labels, app.jobs(composed, points), strict=True))
    else:
        refuse_sweeps(args.overrides, "add -m to overlay them")
        jobs = {"": app.job(composed)}
    curves = [_previewed(label, job, args.steps_per_epoch) for label, job in jobs.items()]
    for flag, file, write in (("--csv", args.csv, _write_csv), ("--plot", args.plot, _draw)):
        if file:
            check_output(flag, file, (job.config for job in jobs.values()))
            write(curves, file)
    tables = {curve.label: curve.columns(400) for curve in curves}
    lines = {label: list(zip(t["step"], t["lr"], strict=True)) for label, t in tables.items()}
    if len(curves) == 1:
        (table,), derived = tables.values(), curves[0].outline.derived
        lines = {
            name: list(zip(table["step"], table[name], strict=True)) for name in (*derived, "lr")
        }
    print(chart(lines, max(curve.outline.clock.total for curve in curves)))
    for curve in curves:
        _list_landmarks(curve)
    for file in filter(None, (args.csv, args.plot)):
        print(f"wrote {short_path(file)}")
    return 0


def _previewed(label: str, job: Job, steps_per_epoch: int | None) -> Previewed:
    units = Clock()
    if steps_per_epoch:
        size = check_int("data.batch_size", job.config["data"].get("batch_size", 1))
        units = Clock(0, steps_per_epoch, size, steps_per_epoch * size)
    with prefix_keys("data"):
        units = replace(units, ramp=batch_ramp(job.config["data"].get("batch_ramp")))
    try:
        return Previewed(label, Outline(job.plan(units)))
    except NeedsData:  # only now is the data looked at
        try:
            found = job.plan().units
        except InputError as error:
            raise InputError(error.key, f"{error.cause}. Or give --steps-per-epoch") from error
        if steps_per_epoch:
            found = replace(units, tokens_per_example=found.tokens_per_example)
        return Previewed(label, Outline(job.plan(found)))


def _list_landmarks(curve: Previewed) -> None:
    outline, scheduler, clock = curve.outline, curve.outline.scheduler, curve.outline.clock
    widths = {name: max(15, len(name) + 2) for name in outline.values(0)}
    epoch = f"{'epoch':>9}" if clock.steps_per_epoch else ""
    print(
        f"\n{curve.label}".rstrip(),
        f"{'update':>12}{epoch}" + "".join(f"{name:>{width}}" for name, width in widths.items()),
        sep="\n",
    )
    for k, label in outline.landmarks():
        epoch = f"{clock.epoch(k):>9}" if clock.steps_per_epoch else ""
        print(
            f"{k:>12,}{epoch}"
            + "".join(f"{v:>{widths[n]}.6g}" for n, v in outline.values(k).items()),
            "",
            label,
        )
    for note in outline.notes:
        print(note)
    if scheduler.plateau:
        print(
            f"The curve depends on {scheduler.plateau.monitor}: "
            "this is the rate if it never stalls."
        )
    for warning in outline.survey.warnings():
        log.warning("%s", f"{curve.label}: {warning}" if curve.label else warning)


def _write_csv(curves: list[Previewed], file: Path) -> None:
    """Several schedules are stacked, with a `schedule` column that tells them apart."""
    if sum(curve.outline.clock.total for curve in curves) > MAX_CSV_ROWS:
        raise InputError("--csv", f"writes at most {MAX_CSV_ROWS:,} rows")
    names = dict.fromkeys(name for curve in curves for name in curve.outline.values(0))

    def rows() -> Iterator[dict[str, object]]:
        for curve in curves:
            label = {"schedule": curve.label.lstrip("+~")} if len(curves) > 1 else {}
            for k in range(curve.outline.clock.total):
                yield {"step": k, **curve.outline.values(k), **label}

    with atomic_write(file) as out:
        writer = csv.DictWriter(
            out, ["step", *names, *["schedule"] * (len(curves) > 1)], lineterminator="\n"
        )
        writer.writeheader()
        writer.writerows(rows())


def _draw(curves: list[Previewed], file: Path) -> None:
    tables = [curve.columns(2000) for curve in curves]
    beside = curves[0].outline.derived if len(curves) == 1 else {}
    names = list(
        dict.fromkeys(n for table in tables for n in table if n != "step" and n not in beside)
    )
    with picture(file, 7, 1 + 2 * len(names)) as figure:
        panels = figure.subplots(len(names), 1, sharex=True, squeeze=False)[:, 0]
        for axes, name in zip(panels, names, strict=True):
            for curve, table in zip(curves, tables, strict=True):
                axes.plot(
                    table["step"] if name in table else [], table.get(name, []), label=curve.label
                )
            axes.set_ylabel(name)
            axes.set_ylim(bottom=0 if name == "batch_size" else None)
        for name in beside:
            panels[0].plot(tables[0]["step"], tables[0][name], "--", label=name)
        if beside:
            panels[0].legend(loc="upper right")
        panels[0].set_ylim(bottom=0)
        panels[-1].set_xlabel("update")
        if len(curves) > 1:
            figure.legend(
                *panels[0].get_legend_handles_labels(),
                loc="outside lower center",
                ncols=2,
                fontsize=8,
            )
