"""Show a schedule without training. With -m, overlay several."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from hydra.types import RunMode

from harness.advice import preview
from harness.cli.arguments import Parser, absolute_path
from harness.cli.chart import Points, chart
from harness.config.app import App
from harness.config.outline import Outline
from harness.config.overrides import refuse_sweeps
from harness.errors import check_int
from harness.store.folder import check_output
from harness.system.shell import short_path

log = logging.getLogger(__name__)

_CHART_POINTS = 400
_MIN_COLUMN_WIDTH = 15


def run(arguments: list[str]) -> int:
    """Print a chart and each schedule's landmarks, write any files, and return the exit status."""
    args = _parser().parse_with_overrides(arguments)
    if args.steps_per_epoch is not None:
        check_int("--steps-per-epoch", args.steps_per_epoch)
    app = App(vars(args), to_run=False)
    composed = app.compose(args.overrides)
    if args.multirun or composed.hydra.mode == RunMode.MULTIRUN:
        jobs = preview.jobs_to_overlay(app, composed)
    else:
        refuse_sweeps(args.overrides, "add -m to overlay them")
        jobs = {"": app.job(composed)}

    outlines = {
        label: preview.outline_job(job, args.steps_per_epoch) for label, job in jobs.items()
    }
    configs = [job.config for job in jobs.values()]
    if args.csv:
        check_output("--csv", args.csv, configs)
        preview.write_csv(outlines, args.csv)
    if args.plot:
        check_output("--plot", args.plot, configs)
        preview.draw(outlines, args.plot)

    longest = max(outline.clock.total for outline in outlines.values())
    print(chart(_chart_curves(outlines), longest))
    for label, outline in outlines.items():
        if label:
            print(f"\n{label}")
        else:
            print()
        _print_landmarks(outline)
        _print_notes(label, outline)
    for file in (args.csv, args.plot):
        if file:
            print(f"wrote {short_path(file)}")
    return 0


def _parser() -> Parser:
    parser = Parser("preview", __doc__)
    parser.add_argument("--multirun", "-m", action="store_true", help="overlay the values of a,b,c")
    parser.add_argument(
        "--steps-per-epoch", type=int, metavar="N", help="in place of the data's size"
    )
    parser.add_argument(
        "--csv", type=absolute_path, metavar="FILE", help="write every update's values"
    )
    parser.add_argument(
        "--plot", type=absolute_path, metavar="FILE", help="write a picture, such as .png or .pdf"
    )
    return parser


def _chart_curves(outlines: Mapping[str, Outline]) -> dict[str, Points]:
    """Return the rate of each schedule, or of a lone one with its other rates."""
    curves: dict[str, Points] = {}
    for label, outline in outlines.items():
        columns = preview.sample_columns(outline, _CHART_POINTS)
        if len(outlines) > 1:
            curves[label] = list(zip(columns["step"], columns["lr"], strict=True))
            continue
        for name in [*outline.other_rates, "lr"]:
            curves[name] = list(zip(columns["step"], columns[name], strict=True))
    return curves


def _print_landmarks(outline: Outline) -> None:
    """Print a table of the values at each update where something changes."""
    clock = outline.clock
    widths = {name: max(_MIN_COLUMN_WIDTH, len(name) + 2) for name in outline.values(0)}
    header = f"{'update':>12}"
    if clock.steps_per_epoch:
        header += f"{'epoch':>9}"
    header += "".join(name.rjust(width) for name, width in widths.items())
    print(header)
    for step, description in outline.landmarks():
        row = f"{step:>12,}"
        if clock.steps_per_epoch:
            row += f"{clock.epoch(step):>9}"
        for name, value in outline.values(step).items():
            row += f"{value:>{widths[name]}.6g}"
        print(f"{row}  {description}")


def _print_notes(label: str, outline: Outline) -> None:
    for note in outline.notes:
        print(note)
    plateau = outline.scheduler.plateau
    if plateau:
        print(f"The curve depends on {plateau.monitor}: this is the rate if it never stalls.")
    for warning in outline.survey.warnings():
        log.warning("%s", f"{label}: {warning}" if label else warning)
