"""Measure `tune` against grids and against its rivals, and print the tables of docs/tune.md.

FOLDER must hold shakespeare.txt, code-alpaca-2k.json, ag-news.csv (with the columns topic and
title), CIFAR-10 as a cifar10.npz for data=arrays, and Fashion-MNIST's four .gz files. Two
pretrained models are downloaded. Each result is kept in FOLDER/results.jsonl, and is not measured
again: remove that file after a change to the package.
"""

from __future__ import annotations

import argparse
import math
from contextlib import chdir
from pathlib import Path

from scripts.tune_study import contenders, public_grid
from scripts.tune_study.runs import run
from scripts.tune_study.works import USUAL_SHAPE, WIDE_GPT, WORKS, Work, write_subsets

FAR = 30
HEADER = """\
| Work | Grid's best | Its seeds | From the default | From 30 times below | From 30 times above \
| `--budget 0.5` | The defaults | `find-lr` | Optuna |
|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|"""


def compare(name: str, work: Work) -> None:
    """Print a work's row: how far above its grid's best loss each contender ends."""
    best = contenders.grid(work)
    low, high = contenders.seed_interval(work, best)

    def cell(loss: float) -> str:
        if not math.isfinite(loss):
            return "no rate" if math.isnan(loss) else "diverged"
        gap = loss / best.loss - 1
        if gap > 10:
            return "blew up"
        is_near = gap <= 0.01 or loss <= high
        return f"{gap:+.1%}" if is_near else f"*{gap:+.1%}*"

    def tuned(start: float, budget: float = 1) -> str:
        return cell(contenders.tuned(work, start, budget)["loss"])

    cells = [name, f"{best.loss:.4g}", f"{low:.3g} to {high:.3g}", tuned(work.default_rate)]
    cells.append("" if work.is_costly else tuned(best.peak / FAR))
    cells.append(tuned(best.peak * FAR))
    cells.append(tuned(work.default_rate, budget=0.5))
    for rival in (contenders.with_the_defaults, contenders.with_find_lr, contenders.with_optuna):
        cells.append(cell(rival(work)))
    print(f"| {' | '.join(cells)} |", flush=True)


def proxy() -> None:
    """Print how near its grid's best a GPT of width 256 ends, when it is tuned at width 32."""
    best = contenders.grid(WIDE_GPT)
    outcome = contenders.tuned(WIDE_GPT, WIDE_GPT.default_rate, 0.1, ["model.width=32"])
    print(
        f"With a proxy, for {outcome['cost']:.1%} of the run: {outcome['loss']:.4f} at "
        f"{outcome['peak']:g}. The grid's best is {best.loss:.4f} at {best.peak:g}."
    )


def chance() -> None:
    """Print how much the default model's loss differs between peaks that are all but the same."""
    peaks = (0.00582, 0.0059, 0.00595, 0.006, 0.00605, 0.0061)
    losses = [run(WORKS["default"], USUAL_SHAPE, peak)["loss"] for peak in peaks]
    print(f"The default model, near a peak of 0.006: {min(losses):.3f} to {max(losses):.3f}")


def main() -> None:
    """Run the parts that the command line asks for."""
    names = [*WORKS, "proxy", "chance"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--only", nargs="*", choices=names, default=names)
    parser.add_argument("--public-grid", type=Path, metavar="CSV", help="also replay this file")
    args = parser.parse_args()
    if args.public_grid:
        public_grid.report(args.public_grid)
    with chdir(args.folder):
        write_subsets()
        print(HEADER)
        for name in args.only:
            if name in WORKS:
                compare(name, WORKS[name])
        if "proxy" in args.only:
            proxy()
        if "chance" in args.only:
            chance()


if __name__ == "__main__":
    main()
