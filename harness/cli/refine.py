"""Derive a schedule from the gradient norms of a run made with trainer.log_grad_norm=true."""

from __future__ import annotations

import csv
import logging
import math
import shlex

from harness.cli.arguments import Parser, path
from harness.errors import InputError
from harness.files import replacing
from harness.runs.folder import RunFolder
from harness.runs.tables import STEPS
from harness.shell import short

log = logging.getLogger(__name__)

_FEWEST_UPDATES = 10


def run(arguments: list[str]) -> int:
    parser = Parser("refine", __doc__)
    parser.add_argument("folder", type=path, metavar="DIR", help="the pilot run")
    parser.add_argument("--out", type=path, required=True, metavar="FILE", help="the CSV to write")
    args = parser.parse_args(arguments)
    folder = RunFolder(args.folder)
    optimizer, status = folder.config()["optimizer"], folder.result().status
    if status != "finished":
        raise InputError(args.folder, f"is {status}, and a pilot must have finished")
    if args.out.is_relative_to(args.folder) and args.out.name in ("steps.csv", "evals.csv"):
        raise InputError("--out", "is one of the pilot's own logs")
    if args.out.is_dir() or not args.out.parent.is_dir():
        raise InputError("--out", "must be a file in a folder that exists")
    adam_like = "beta1" in optimizer or "betas" in optimizer
    column, power = ("grad_norm_l1", 1) if adam_like else ("grad_norm", 2)
    rows = [(row["lr"], row.get(column)) for row in STEPS.rows(args.folder)]
    norms = [norm for _, norm in rows if norm is not None]
    if len(norms) < len(rows):
        raise InputError(
            args.folder, "has no gradient norms: run it with trainer.log_grad_norm=true"
        )
    if len(norms) < _FEWEST_UPDATES:
        raise InputError(
            args.folder, f"has {len(norms)} updates, and a pilot needs {_FEWEST_UPDATES}"
        )

    from harness.advice.refine import refine

    # fp16 overflows are logged as they were.
    largest = max(filter(math.isfinite, norms), default=1.0)
    refined = refine([norm if math.isfinite(norm) else largest for norm in norms], power)
    if refined.fell_back:
        log.warning(
            "the norms collapse late, which would put the peak at the end. Using linear decay"
        )
    peak = max(rate for rate, _ in rows)
    with replacing(args.out) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows(
            [("step", "lr"), *((k, peak * rate) for k, rate in enumerate(refined.rates))]
        )
    print(
        f"wrote {short(args.out)}: the pilot's peak, {peak:.4g}, at "
        f"update {refined.rates.index(1)} of {len(rows)}"
    )
    print(
        "Train with:\n ",
        shlex.join(
            ["scheduler=explicit", f"scheduler.file={short(args.out)}", "scheduler.stretch=true"]
        ),
    )
    return 0
