"""Derive a schedule from the gradient norms of a run made with trainer.log_grad_norm=true."""

from __future__ import annotations

import shlex

from harness.cli.arguments import Parser, path
from harness.store.folder import RunFolder, check_output
from harness.system.shell import short_path


def run(arguments: list[str]) -> int:
    parser = Parser("refine", __doc__)
    parser.add_argument("folder", type=path, metavar="DIR", help="the pilot run")
    parser.add_argument("--out", type=path, required=True, metavar="FILE", help="the CSV to write")
    args = parser.parse_args(arguments)
    folder = RunFolder(args.folder)
    check_output("--out", args.out, [folder.config()])
    from harness.advice.refine import refine_run

    rates = refine_run(folder, args.out)
    print(
        f"wrote {short_path(args.out)}: the pilot's peak, {max(rates):.4g}, at "
        f"update {rates.index(max(rates))} of {len(rates)}"
    )
    print(
        "Train with:\n ",
        shlex.join(
            [
                "scheduler=explicit",
                f"scheduler.file={short_path(args.out)}",
                "scheduler.stretch=true",
            ]
        ),
    )
    return 0
