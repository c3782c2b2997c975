"""Fit tried schedules, and forecast the loss of those that the overrides describe.

A SOURCE is a run, a sweep, or another trainer's log or its folder: trainer_state.json, event files,
CSV or JSON Lines. Two logs are joined as LOSS.csv+RATES.csv, and a resumed run's as FIRST+SECOND.
Comma lists give several candidates, which are ranked.
"""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

from harness.advice.forecast.comparison import compare_schedules
from harness.advice.forecast.forecaster import Forecast, Forecaster
from harness.advice.forecast.log_options import STEP_UNITS, LogOptions
from harness.cli.arguments import Parser, absolute_path
from harness.errors import InputError
from harness.system.shell import harness_command, short_path

log = logging.getLogger(__name__)

_OVERRIDE_START = re.compile(r"~|\+{0,2}[\w.@/-]+=")


def run(arguments: list[str]) -> int:
    """Forecast, print the fit and the ranking, and return the exit status."""
    args = _parser().parse_with_overrides(arguments, _is_source)
    if not args.sources:
        raise InputError("SOURCE", "is required. To make some: experiment=forecast_pilots")
    options = LogOptions(
        args.metric, args.step_column, args.rate_column, args.steps_per_epoch, args.step_unit
    )
    comparison = compare_schedules(
        args.sources,
        args.overrides,
        vars(args),
        options=options,
        schedules=args.schedule,
        csv_file=args.csv,
        plot_file=args.plot,
        optimized_file=args.optimize,
        trust=args.trust,
    )
    _print_fit(comparison.forecaster)
    if comparison.from_logs:
        settings = [f"{key}={value}" for key, value in comparison.from_logs.items()]
        print(f"\nTaken from the logs: {' '.join(settings)}")
    if comparison.default_scheduler:
        print(f"Not from the logs: scheduler={comparison.default_scheduler}, which is the default")
    _print_ranking(comparison.ranked)
    _warn_of_doubts(comparison.ranked)
    for file in (args.csv, args.plot, args.optimize):
        if file:
            print(f"wrote {short_path(file)}")
    if args.optimize:
        command = harness_command(*comparison.train_arguments)
        print(f"The nearest ordinary option:\n  {comparison.nearest_option}")
        if comparison.is_of_other_trainer:
            _print_scheduler(args.optimize, comparison.ranked["optimised"])
            print(f"To train it here, add your model and your data to\n  {command}")
        else:
            print(f"Train the optimised schedule with\n  {command}")
    return 0


def _parser() -> Parser:
    parser = Parser("forecast SOURCE...", __doc__)
    parser.add_argument(
        "--csv", type=absolute_path, metavar="FILE", help="write step,lr,loss,low,high"
    )
    parser.add_argument("--plot", type=absolute_path, metavar="FILE", help="write a picture")
    parser.add_argument(
        "--optimize",
        type=absolute_path,
        metavar="FILE",
        help="write the best rates for this length",
    )
    parser.add_argument("--metric", help="the loss to fit; default: the validation loss")
    parser.add_argument("--step-column", metavar="NAME", help="a log's column of updates or epochs")
    parser.add_argument("--rate-column", metavar="NAME", help="a log's column of learning rates")
    parser.add_argument(
        "--steps-per-epoch", type=int, metavar="N", help="the updates in one of a log's epochs"
    )
    parser.add_argument("--step-unit", choices=STEP_UNITS, help="what the losses' steps count")
    parser.add_argument(
        "--schedule",
        action="append",
        default=[],
        metavar="OVERRIDES",
        help="for each log without rates in turn, such as 'scheduler=cosine optimizer.lr=1e-3'",
    )
    parser.add_argument("-m", "--multirun", action="store_true", default=True, help="is implied")
    parser.add_trust_flag()
    return parser


def _is_source(argument: str) -> bool:
    """Return whether an argument names files. One such as `lr=0.1/log.csv` does if they exist."""
    if argument.startswith("~/") or not _OVERRIDE_START.match(argument):
        return True
    return all(Path(part).expanduser().exists() for part in argument.split("+"))


def _print_fit(forecaster: Forecaster) -> None:
    runs = forecaster.runs
    curves = "curves" if len(runs) > 1 else "curve"
    longest = max(len(run.rates) for run in runs)
    print(
        f"Fitted {runs[0].metric} of {len(runs)} {curves}, of up to {longest:,} updates, "
        f"with a mean error of {forecaster.fit_error:.2%}."
    )
    if any(run.split == "unstated" for run in runs):
        print("The logs don't say which set that loss is of. It is taken for a validation loss.")
    errors = forecaster.left_out_errors
    if not errors:
        return
    print("Each of these was then forecast from the others alone, which is a harder test:")
    width = max(len(name) for name, _, _ in errors)
    for name, mean_error, final_error in errors:
        print(f"  {name:{width}}  mean error {mean_error:6.2%}, final {final_error:6.2%}")


def _print_scheduler(rates_file: Path, forecast: Forecast) -> None:
    schedule = f"harness.schedules.Explicit(file={short_path(rates_file)!r})"
    scheduler = f"harness.ScheduledLR(optimizer, {schedule}, {forecast.steps[-1] + 1})"
    print(f"In your own script, the optimised schedule is\n  {scheduler}")


def _print_ranking(ranked: Mapping[str, Forecast]) -> None:
    tied_with_previous = [False]
    for better, worse in pairwise(ranked.values()):
        tied_with_previous.append(not better.is_apart_from(worse))

    print(f"\nrank  {'updates':>10}  final loss  90% band")
    for index, (label, forecast) in enumerate(ranked.items()):
        rank = f"~{index + 1}" if tied_with_previous[index] else str(index + 1)
        cells = [
            f"{rank:>4}",
            f"{forecast.steps[-1] + 1:>10,}",
            f"{forecast.loss[-1]:>10.4f}",
            f"{forecast.low[-1]:.4f} to {forecast.high[-1]:.4f}",
        ]
        if len(ranked) > 1:
            cells.append(label)
        if not forecast.trusted:
            cells.append("(can't be trusted)")
        print("  ".join(cells))
    if any(tied_with_previous):
        print("~ can't be told apart from the one above it.")


def _warn_of_doubts(ranked: Mapping[str, Forecast]) -> None:
    """Give each doubt once, with the forecasts that it concerns unless it concerns them all."""
    labels_by_doubt = defaultdict(list)
    for label, forecast in ranked.items():
        for doubt in dict.fromkeys(forecast.doubts):
            labels_by_doubt[doubt].append(label)
    for doubt, labels in labels_by_doubt.items():
        if len(labels) == len(ranked):
            log.warning("%s", doubt)
        else:
            log.warning("%s: %s", "; ".join(labels), doubt)
    if not any(forecast.trusted for forecast in ranked.values()):
        log.warning("this forecast can't be trusted")
