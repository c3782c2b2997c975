"""Format a ranking as the text that a command prints."""

from __future__ import annotations

import sys
from pathlib import Path

from harness.report.notes import notes_on
from harness.report.ranking import Ranking
from harness.system.shell import short_path

_MAX_LINES = 30  # of each list; report.html has them all
_PIPE_WIDTH = 400  # wide enough that no row is folded when the output goes to a file


def format_report(ranking: Ranking, folder: Path) -> str:
    """Return the ranked table and its notes, for a report that was written to `folder`.

    The text is laid out for stdout. If that is a terminal, the table fits its width and has the
    escape codes that make the header and the winner bold. There is no final newline.
    """
    header, rows = ranking.table(ranking.contenders)
    lines = []
    if len(rows) > _MAX_LINES:
        lines.append(f"... and {len(rows) - _MAX_LINES:,} more")
    for entry, cause in ranking.failures()[:_MAX_LINES]:
        lines.append(f"{entry.path.name} {cause}")
    for row in ranking.pruned_rows()[:_MAX_LINES]:
        lines.append(f"{row.label()}: dropped {row.prune_reason}")
    lines += notes_on(ranking)
    lines.append(f"Report: {short_path(folder / 'report.html')} (and .png, .csv)")
    command = ranking.rerun_command()
    if command:
        lines.append(f"Run the best again:\n  {command}")
    return _format_table(header, rows[:_MAX_LINES]) + "\n".join(lines)


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    """Return the table with its first row in bold. It ends in a newline."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(name, overflow="fold")
    for index, row in enumerate(rows):
        table.add_row(*row, style="bold" if index == 0 else "")
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    # The cells are the user's text, so rich must not read markup or emoji codes in them.
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as capture:
        console.print(table)
    return capture.get()
