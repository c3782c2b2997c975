"""Derive a schedule from the gradient norms of a run made with trainer.log_grad_norm=true."""

from __future__ import annotations

import shlex

from harness.cli.arguments import Parser, absolute_path
from harness.store.folder import RunFolder, check_output
from harness.system.shell import short_path


def run(arguments: list[str]) -> int:
    """Write the refined rates, print the overrides that use them, and return the exit status."""
    parser = Parser("refine", __doc__)
    parser.add_argument("folder", type=absolute_path, metavar="DIR", help="the pilot run")
    parser.add_argument(
        "--out", type=absolute_path, required=True, metavar="FILE", help="the CSV to write"
    )
    args = parser.parse_args(arguments)
    folder = RunFolder(args.folder)
    check_output("--out", args.out, [folder.config()])

    from harness.advice.refine import refine_run

    rates = refine_run(folder, args.out)
    file = short_path(args.out)
    peak = max(rates)
    peak_step = rates.index(peak)
    print(f"wrote {file}: the pilot's peak, {peak:.4g}, at update {peak_step} of {len(rates)}")
    overrides = ["scheduler=explicit", f"scheduler.file={file}", "scheduler.stretch=true"]
    print(f"Train with:\n  {shlex.join(overrides)}")
    return 0
