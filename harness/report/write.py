"""Write a ranking's files."""

from __future__ import annotations

import base64
import csv
import math
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from harness.report.figure import draw
from harness.report.notes import notes_on
from harness.report.ranking import Ranking
from harness.report.rows import amounts
from harness.store.events import EventFile, remove_events
from harness.system.files import atomic_write


def write_report(ranking: Ranking, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _write_csv(ranking, folder / "report.csv")
    draw(ranking, folder / "report.png")
    _write_page(ranking, folder)
    _write_hparams(ranking, folder / "hparams")


def import_ahead() -> None:
    """The libraries that a report needs take longer to import than it takes to write."""
    for name in ("matplotlib.figure", "scipy.special", "tensorboard.plugins.hparams.summary_v2"):
        import_module(name)


def _write_csv(ranking: Ranking, path: Path) -> None:
    with atomic_write(path) as file:
        writer = csv.writer(file)
        names = ["rank", *ranking.columns, ranking.monitor.metric, "ci95", "runs", "status"]
        writer.writerow(map(_as_text, [*names, "computed_steps", "error", "folders", "pruned"]))
        for i, row in enumerate(ranking.rows, 1):
            results = [entry.result for entry in row.entries]
            cells = [
                i if row.values else None,
                *row.settings.values(),
                row.mean if row.values else None,
            ]
            cells += [row.margin, row.runs, row.status, sum(r.computed_steps for r in results)]
            cells += [
                "; ".join(r.error for r in results if r.error),
                " ".join(e.path.name for e in row.entries),
                row.pruned,
            ]
            writer.writerow(map(_as_text, cells))


def _as_text(cell: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    if (
        isinstance(cell, str)
        and cell.lstrip().startswith(("=", "+", "-", "@"))
        and not amounts([cell])
    ):
        return f"'{cell}"
    return cell


def _write_page(ranking: Ranking, folder: Path) -> None:
    from jinja2 import Template

    template = Template(Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True)
    typed = [entry.launch.overrides for entry in ranking.entries]
    by = ", ".join(ranking.columns[:4]) + (", ..." if len(ranking.columns) > 4 else "")
    with atomic_write(folder / "report.html") as file:
        file.write(
            template.render(
                ranking=ranking,
                notes=notes_on(ranking),
                title=f"{ranking.heading} by {by}" if by else ranking.heading,
                fixed=[override for override in typed[0] if all(override in own for own in typed)],
                picture=base64.b64encode((folder / "report.png").read_bytes()).decode(),
            )
        )


def _write_hparams(ranking: Ranking, folder: Path) -> None:
    """One TensorBoard session a run. They live here, so that a job's folder is as if run alone."""
    from tensorboard.plugins.hparams import summary_v2 as hparams

    for session in folder.glob("*/"):
        remove_events(session)
        with suppress(OSError):
            session.rmdir()
    keys, metric = [*ranking.columns, "seed"], ranking.monitor.metric
    numbers = {key: amounts(entry.setting(key) for entry in ranking.entries) for key in keys}
    events = EventFile(folder / "experiment")
    events.summary(
        hparams.hparams_config_pb([hparams.HParam(k) for k in keys], [hparams.Metric(metric)])
    )
    events.close()
    for i, entry in enumerate(ranking.entries):
        name = f"{i}-{entry.path.name}"
        values = {
            key: (numbers[key] or {}).get(entry.setting(key), entry.setting(key)) for key in keys
        }
        events = EventFile(folder / name)
        events.summary(hparams.hparams_pb(values, trial_id=name))
        if math.isfinite(value := ranking.value(entry)):
            events.scalars({metric: value}, entry.result.step, time.time())
        events.close()
