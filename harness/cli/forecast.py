"""Fit tried schedules, and forecast the loss of those that the overrides describe.

A SOURCE is a run, a sweep, a CSV log with step, lr and loss, or two logs as LOSS.csv+RATES.csv.
Comma lists give several candidates, which are ranked.
"""

from __future__ import annotations

import csv
import logging
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

from harness.advice.forecast.candidates import Candidates
from harness.advice.forecast.forecaster import Forecast, Forecaster
from harness.cli.arguments import Parser, path
from harness.config.overrides import key_of
from harness.errors import InputError
from harness.store.folder import check_output
from harness.system.files import atomic_write
from harness.system.shell import harness_command, short_path

log = logging.getLogger(__name__)


def run(arguments: list[str]) -> int:
    parser = Parser("forecast SOURCE...", __doc__)
    parser.add_argument("--csv", type=path, metavar="FILE", help="write step,lr,loss,low,high")
    parser.add_argument("--plot", type=path, metavar="FILE", help="write a picture")
    parser.add_argument(
        "--optimize", type=path, metavar="FILE", help="write the best rates for this length"
    )
    parser.add_argument("--metric", help="the loss to fit; default: the validation loss")
    parser.add_argument("-m", "--multirun", action="store_true", default=True, help="is implied")
    args = parser.with_overrides(arguments, _is_source)
    if not args.sources:
        raise InputError("SOURCE", "is required. To make some: experiment=forecast_pilots")
    forecaster = Forecaster(args.sources, args.metric)
    candidates = Candidates(forecaster, vars(args), args.overrides)
    _check_outputs(
        {"--csv": args.csv, "--plot": args.plot, "--optimize": args.optimize},
        args.sources,
        args.overrides,
    )
    is_asked = not args.optimize or any(key_of(o).startswith("scheduler") for o in args.overrides)
    found = candidates.forecasts() if is_asked else {}
    best, to_train = candidates.optimized(args.optimize) if args.optimize else ({}, [])
    ranked = dict(
        sorted((best | found).items(), key=lambda pair: (not pair[1].trusted, pair[1].loss[-1]))
    )
    if args.csv:
        _write_csv(found or {"optimised": best["optimised"]}, args.csv)
    if args.plot:
        from harness.advice.forecast.figure import draw

        draw(forecaster, ranked, args.plot)
    _print_fit(forecaster)
    _print_ranking(ranked)
    for file in filter(None, (args.csv, args.plot, args.optimize)):
        print(f"wrote {short_path(file)}")
    if best:
        print(f"The nearest ordinary option:\n  {[*best][1]}")
        print(f"Train the optimised schedule with\n  {harness_command(*to_train)}")
    return 0


def _is_source(argument: str) -> bool:
    is_override = re.match(r"~|\+{0,2}[\w.@/-]+=", argument) and not argument.startswith("~/")
    return not is_override or all(Path(part).expanduser().exists() for part in argument.split("+"))


def _check_outputs(
    files: Mapping[str, Path | None], sources: list[str], overrides: list[str]
) -> None:
    named = [*sources, *(part for source in sources for part in source.split("+"))]
    named += [
        part.strip("'")
        for o in overrides
        if key_of(o).endswith(".file")
        for part in o.partition("=")[2].split(",")
    ]
    taken = {Path(name).expanduser().resolve() for name in named}
    for flag, file in files.items():
        if file:
            check_output(flag, file)
            if file.resolve() in taken:
                raise InputError(
                    flag, f"{file} is read or written by this command already. Choose another name"
                )
            taken.add(file.resolve())


def _print_fit(forecaster: Forecaster) -> None:
    runs = forecaster.runs
    print(
        f"Fitted {runs[0].metric} of {len(runs)} curve{'s' * (len(runs) > 1)}, of up to "
        f"{max(len(run.rates) for run in runs):,} updates, with a mean error of "
        f"{forecaster.fit_error:.2%}."
    )
    if errors := forecaster.left_out_errors:
        print("Each of these was then forecast from the others alone, which is a harder test:")
    width = max((len(name) for name, _, _ in errors), default=0)
    for name, mean, final in errors:
        print(f"  {name:{width}}  mean error {mean:6.2%}, final {final:6.2%}")


def _print_ranking(ranked: Mapping[str, Forecast]) -> None:
    tied = [False, *(not a.is_apart_from(b) for a, b in pairwise(ranked.values()))]
    print(f"\nrank  {'updates':>10}  final loss  90% band")
    for rank, ((label, own), is_tied) in enumerate(zip(ranked.items(), tied, strict=True), 1):
        band = f"{own.low[-1]:.4f} to {own.high[-1]:.4f}"
        notes = [label] * (len(ranked) > 1) + ["(can't be trusted)"] * (not own.trusted)
        print(
            f"{'~' * is_tied + str(rank):>4}  {own.steps[-1] + 1:>10,}  "
            f"{own.loss[-1]:>10.4f}  {band}",
            *notes,
            sep="  ",
        )
    if any(tied):
        print("~ can't be told apart from the one above it.")
    for reason in dict.fromkeys(reason for own in ranked.values() for reason in own.doubts):
        whose = [label for label, own in ranked.items() if reason in own.doubts]
        log.warning("%s%s", "" if len(whose) == len(ranked) else f"{'; '.join(whose)}: ", reason)
    if not any(own.trusted for own in ranked.values()):
        log.warning("this forecast can't be trusted")


def _write_csv(found: Mapping[str, Forecast], file: Path) -> None:
    """Several candidates are stacked, with a `schedule` column that tells them apart."""
    several = len(found) > 1
    with atomic_write(file) as out:
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow(["step", "lr", "loss", "low", "high", *["schedule"] * several])
        for label, own in found.items():
            columns = (
                column.tolist() for column in (own.steps, own.lr, own.loss, own.low, own.high)
            )
            writer.writerows(
                [*row, *[label.lstrip("+~-=@")] * several] for row in zip(*columns, strict=True)
            )
