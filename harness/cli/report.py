"""Compare runs: a ranked table, report.csv, report.png and report.html."""

from __future__ import annotations

from pathlib import Path

from harness.cli.arguments import Parser, absolute_path
from harness.report.entries import read_entries
from harness.report.ranking import Ranking
from harness.report.text import format_report
from harness.report.write import write_report
from harness.store.sweep import SweepFolder


def run(arguments: list[str]) -> int:
    """Write and print the report of the runs in some folders, and return the exit status."""
    args = _parser().parse_intermixed_args(arguments)
    ranking = Ranking(
        read_entries(args.folders),
        metric=args.metric,
        best=args.best,
        tune=args.tune,
        across=args.across,
        at=args.at,
    )
    out = args.out or _default_report_folder(args.folders)
    write_report(ranking, out)
    print(format_report(ranking, out))
    return 0


def _parser() -> Parser:
    parser = Parser("report", __doc__)
    parser.add_argument(
        "folders", nargs="+", type=absolute_path, metavar="DIR", help="runs, or folders of them"
    )
    parser.add_argument(
        "--out",
        type=absolute_path,
        metavar="DIR",
        help="default: a sweep's own folder, or ./report",
    )
    parser.add_argument("--metric", help="such as val_loss:min; default: trainer.monitor")
    parser.add_argument(
        "--best", action="store_true", help="rank by the best evaluation, not the last"
    )
    parser.add_argument("--tune", metavar="KEY", help="rank everything else at its own best KEY")
    parser.add_argument("--across", metavar="KEY2", help="fit how the best KEY moves with KEY2")
    parser.add_argument("--at", metavar="VALUE", help="carry the best KEY to this value of KEY2")
    return parser


def _default_report_folder(folders: list[Path]) -> Path:
    if len(folders) == 1 and SweepFolder(folders[0]).exists():
        return folders[0]
    return absolute_path("report")
