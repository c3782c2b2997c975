"""Write a ranking's runs as sessions for TensorBoard's HParams view."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from pathlib import Path

from harness.report.quantities import parse_numbers
from harness.report.ranking import Ranking
from harness.store.events import EventFile, remove_events


def write_hparams(ranking: Ranking, folder: Path) -> None:
    """Write one session for each run into `folder`, replacing those of an earlier report.

    The sessions live with the report, so that a job's folder is the same as if it had run alone.
    """
    from tensorboard.plugins.hparams import summary_v2 as hparams

    _remove_sessions(folder)
    keys = [*ranking.columns, "seed"]
    metric = ranking.monitor.metric

    events = EventFile(folder / "experiment")
    parameters = [hparams.HParam(key) for key in keys]
    events.summary(hparams.hparams_config_pb(parameters, [hparams.Metric(metric)]))
    events.close()

    columns = {key: _column_values(ranking, key) for key in keys}
    for index, entry in enumerate(ranking.entries):
        name = f"{index}-{entry.path.name}"
        settings = {key: columns[key][index] for key in keys}
        events = EventFile(folder / name)
        events.summary(hparams.hparams_pb(settings, trial_id=name))
        score = ranking.score_of(entry)
        if math.isfinite(score):
            events.scalars({metric: score}, entry.result.step, time.time())
        events.close()


def _remove_sessions(folder: Path) -> None:
    for session in folder.glob("*/"):
        remove_events(session)
        with suppress(OSError):  # a folder that holds other files stays
            session.rmdir()


def _column_values(ranking: Ranking, key: str) -> list[float] | list[str]:
    """Return each run's value of `key`: as numbers if all are, so that TensorBoard sorts them."""
    texts = [entry.setting(key) for entry in ranking.entries]
    numbers = parse_numbers(texts)
    if numbers:
        return [numbers[text] for text in texts]
    return texts
