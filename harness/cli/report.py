"""Compare runs: a ranked table, report.csv, report.png and report.html."""

from __future__ import annotations

from harness.cli.arguments import Parser, path
from harness.report.entries import read_entries
from harness.report.ranking import Ranking
from harness.report.text import format_report
from harness.report.write import write_report
from harness.store.sweep import SweepFolder


def run(arguments: list[str]) -> int:
    parser = Parser("report", __doc__)
    parser.add_argument(
        "folders", nargs="+", type=path, metavar="DIR", help="runs, or folders of them"
    )
    parser.add_argument(
        "--out", type=path, metavar="DIR", help="default: a sweep's own folder, or ./report"
    )
    parser.add_argument("--metric", help="such as val_loss:min; default: trainer.monitor")
    parser.add_argument(
        "--best", action="store_true", help="rank by the best evaluation, not the last"
    )
    parser.add_argument("--tune", metavar="KEY", help="rank everything else at its own best KEY")
    parser.add_argument("--across", metavar="KEY2", help="fit how the best KEY moves with KEY2")
    parser.add_argument("--at", metavar="VALUE", help="carry the best KEY to this value of KEY2")
    args = parser.parse_intermixed_args(arguments)
    ranking = Ranking(
        read_entries(args.folders),
        args.metric,
        args.best,
        args.tune,
        across=args.across,
        at=args.at,
    )
    is_sweep = len(args.folders) == 1 and SweepFolder(args.folders[0]).exists()
    folder = args.out or (args.folders[0] if is_sweep else path("report"))
    write_report(ranking, folder)
    print(format_report(ranking, folder))
    return 0
