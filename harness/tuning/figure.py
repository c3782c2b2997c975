"""Draw tune.png: each trial's score against its peak, and beside that the chosen run."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

from harness.store.folder import RunFolder
from harness.store.plot import COLOURS, binned, log_scale, picture
from harness.store.tables import EVALS, STEPS
from harness.tuning.settings import Setting
from harness.tuning.trials import Trials, Tried

_POINTS_IN_A_CURVE = 200
_HEADROOM = 0.08
_OFF_THE_CHART_HEIGHT = 0.97
"""Where trials that blew up are marked, as a fraction of the panel's height."""
_BLOW_UP_FACTOR = 2


def draw(path: Path, trials: Trials, peak: float, chosen: Setting, final: RunFolder | None) -> None:
    """Draw the picture. `peak` is what the trials led to, before it was carried from any proxy."""
    with picture(path, 10 if final else 5.5, 4.1) as figure:
        figure.suptitle(f"Chosen: {chosen}")
        if final:
            panels = figure.subplot_mosaic("TR;TL", height_ratios=[1, 2])
            _draw_run(panels["R"], panels["L"], final)
        else:
            panels = figure.subplot_mosaic("T")
        _draw_trials(panels["T"], trials, peak)


def _draw_trials(axes: Any, trials: Trials, peak: float) -> None:
    rungs = defaultdict(list)
    alternatives = []
    for tried in trials.tried:
        if tried.trial.stage in ("shape", "warmup"):
            alternatives.append(tried)
        else:
            rungs[tried.trial.updates].append(tried)

    for colour, (updates, rung) in zip(COLOURS, rungs.items(), strict=False):
        rung.sort(key=lambda tried: tried.trial.setting.peak)
        shown = [tried for tried in rung if not _blew_up(tried)]
        _plot(axes, trials, shown, "o-", color=colour, label=f"{updates:,} updates")
        blown_up = [tried.trial.setting.peak for tried in rung if _blew_up(tried)]
        heights = [_OFF_THE_CHART_HEIGHT] * len(blown_up)
        axes.plot(blown_up, heights, "x", color=colour, transform=axes.get_xaxis_transform())
    if any(map(_blew_up, trials.tried)):
        axes.plot([], [], "x", color="0.4", label="blew up")
    shown = [tried for tried in alternatives if not _blew_up(tried)]
    if shown:
        _plot(axes, trials, shown, "+", color=COLOURS[2], label="other shapes and warmups")

    axes.axvline(
        peak, color="0.3", linestyle="--", linewidth=1, label=f"for the whole run, {peak:g}"
    )
    axes.margins(y=_HEADROOM)
    log_scale(axes, "x")
    axes.set(xlabel="peak rate", ylabel=trials.monitor.metric, title="The trials")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=3)


def _plot(axes: Any, trials: Trials, points: list[Tried], marker: str, **style: Any) -> None:
    peaks = [tried.trial.setting.peak for tried in points]
    axes.plot(peaks, [trials.value(tried.score) for tried in points], marker, **style)


def _blew_up(tried: Tried) -> bool:
    """Return whether a trial's loss would flatten all the others, if it were drawn."""
    first_loss = tried.score.first_loss
    return tried.score.validation_loss - first_loss > (_BLOW_UP_FACTOR - 1) * abs(first_loss)


def _draw_run(rate_axes: Any, loss_axes: Any, run: RunFolder) -> None:
    width = max(1, run.result().step // _POINTS_IN_A_CURVE)
    steps = binned(STEPS.rows(run.path), width)
    evaluations = binned(EVALS.rows(run.path), 1)
    rate_axes.plot(*steps["lr"], color=COLOURS[0])
    rate_axes.set(ylabel="rate", title="The final run")
    rate_axes.tick_params(labelbottom=False)
    loss_axes.sharex(rate_axes)
    loss_axes.plot(*steps["loss"], color="0.7", linewidth=0.9, label="training")
    loss_axes.plot(*evaluations["val_loss"], ".-", color=COLOURS[1], label="validation")
    loss_axes.set(xlabel="update", ylabel="loss")
    loss_axes.legend()
