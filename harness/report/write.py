"""Write a ranking's files: report.csv, report.png, report.html and TensorBoard's HParams."""

from __future__ import annotations

import base64
import csv
from importlib import import_module
from pathlib import Path

from harness.report.figure import draw
from harness.report.hparams import write_hparams
from harness.report.notes import notes_on
from harness.report.quantities import parse_numbers
from harness.report.ranking import Ranking
from harness.report.rows import Row
from harness.system.files import atomic_write
from harness.system.sheets import as_text

_MAX_KEYS_IN_TITLE = 4


def write_report(ranking: Ranking, folder: Path) -> None:
    """Write the report's files into `folder`, replacing any earlier ones. It prints nothing."""
    folder.mkdir(parents=True, exist_ok=True)
    _write_csv(ranking, folder / "report.csv")
    draw(ranking, folder / "report.png")
    _write_page(ranking, folder / "report.html", picture=folder / "report.png")
    write_hparams(ranking, folder / "hparams")


def preload_report_libraries() -> None:
    """Import the libraries that a report needs, which takes longer than writing it.

    A process that is only waiting for a sweep's jobs can do this in the meantime.
    """
    for name in ("matplotlib.figure", "scipy.special", "tensorboard.plugins.hparams.summary_v2"):
        import_module(name)


def _write_csv(ranking: Ranking, path: Path) -> None:
    header = ["rank", *ranking.columns, ranking.monitor.metric, "ci95", "runs", "status"]
    header += ["computed_steps", "error", "folders", "pruned"]
    with atomic_write(path) as file:
        writer = csv.writer(file)
        writer.writerow(map(_escape_formula, header))
        for rank, row in enumerate(ranking.rows, 1):
            writer.writerow(map(_escape_formula, _csv_cells(rank, row)))


def _csv_cells(rank: int, row: Row) -> list[object]:
    """Return one line of report.csv. None becomes an empty cell."""
    results = [entry.result for entry in row.entries]
    return [
        rank if row.scores else None,
        *row.settings.values(),
        row.mean if row.scores else None,
        row.margin,
        row.run_count,
        row.status,
        sum(result.computed_steps for result in results),
        "; ".join(result.error for result in results if result.error),
        " ".join(entry.path.name for entry in row.entries),
        row.prune_reason,
    ]


def _escape_formula(cell: object) -> object:
    """Put a quote before text that a spreadsheet would run as a formula. Numbers stay numbers."""
    if not isinstance(cell, str) or parse_numbers([cell]):
        return cell
    return as_text(cell)


def _write_page(ranking: Ranking, path: Path, picture: Path) -> None:
    """Write the web page. It embeds the picture, so that it can be sent on as one file."""
    from jinja2 import Template

    source = Path(__file__).with_name("page.html").read_text("utf-8")
    template = Template(source, autoescape=True)
    with atomic_write(path) as file:
        page = template.render(
            ranking=ranking,
            notes=notes_on(ranking),
            title=_page_title(ranking),
            shared_overrides=_shared_overrides(ranking),
            picture=base64.b64encode(picture.read_bytes()).decode(),
        )
        file.write(page)


def _page_title(ranking: Ranking) -> str:
    keys = ", ".join(ranking.columns[:_MAX_KEYS_IN_TITLE])
    if len(ranking.columns) > _MAX_KEYS_IN_TITLE:
        keys += ", ..."
    return f"{ranking.heading} by {keys}" if keys else ranking.heading


def _shared_overrides(ranking: Ranking) -> list[str]:
    """Return the command-line overrides that every run was given."""
    shared = []
    for override in ranking.entries[0].launch.overrides:
        if all(override in entry.launch.overrides for entry in ranking.entries):
            shared.append(override)
    return shared
