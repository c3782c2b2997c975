"""What a forecast can't be made from, and what makes one less sure."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from harness.advice.forecast.pools import Floats
from harness.advice.forecast.sources import Tried, warmup_of
from harness.errors import InputError
from harness.store.changes import When, differences, may_change
from harness.store.schema import Config
from harness.store.settings import format_value

_OF_THE_SCHEDULE = (
    "optimizer.lr",
    "trainer.eval_every",
    "trainer.monitor",
    "trainer.micro_batch_size",
    "parent.",
    "hooks.early_stop.",
    "seed",
)
_EPOCHS_LIKE_FRESH_DATA = 4
_FEW_UPDATES = 500


class Doubt(NamedTuple):
    reason: str
    widening: float = 0.0
    """What it adds to each side of the band, as a share of the loss."""
    is_grave: bool = False
    """Whether the forecast can't be trusted."""


def other_settings(old: Config, new: Config) -> dict[str, str]:
    """How two runs differ, besides their schedule, length and seed."""
    return {
        key: f"{format_value(a)} and {format_value(b)}"
        for key, (a, b) in differences(old, new).items()
        if not (may_change(key, When.SHARE) or key.startswith(_OF_THE_SCHEDULE))
    }


def refuse_unfit(runs: Sequence[Tried]) -> None:
    entries = [run.entry for run in runs if run.entry]
    for entry in entries[1:]:
        apart = other_settings(entries[0].config, entry.config)
        if len({own.result.inputs.get("data") for own in (entries[0], entry)} - {None}) > 1:
            apart.setdefault("data", "different in its content")
        for key, values in apart.items():
            names = f"{entries[0].path.name} and {entry.path.name}"
            raise InputError(
                key,
                f"is {values} in {names}. Runs for a forecast may differ only in schedule "
                "and length",
            )
    for run in runs:
        if run.losses.min() <= 0:
            raise InputError(
                run.name,
                f"its {run.metric} is not above 0, so it is not a loss that the law holds for",
            )
        if not run.entry and run.losses[-1] > run.losses[0] and not run.losses.argmin():
            raise InputError(
                run.name,
                f"its {run.metric} rises from the start: it is not a loss, or the run blew up",
            )
        if rise := _rise(run):
            epochs = int(len(run.rates) / (run.steps_per_epoch or math.inf))
            seen = f", after {epochs} epochs over the same data" if epochs > 1 else ""
            raise InputError(
                run.name,
                f"its {run.metric} rises by {rise:.0%} from its lowest{seen}. The run overfits or "
                "is unstable, and the law knows neither: a forecast from it can't be trusted",
            )
    if all(map(_never_falls, runs)):
        raise InputError(
            "", "no curve's rate ever falls, so nothing shows what a decay gains. Add a cosine run"
        )


def of_the_runs(runs: Sequence[Tried]) -> Iterator[Doubt]:
    kinds: list[Tried] = []
    for run in sorted(runs, key=lambda run: -len(run.rates)):
        kinds += [run] * all(_apart(run, other).max() > 0.2 for other in kinds)
    if len(kinds) < 3:
        what = (
            "there is only one curve"
            if len(runs) == 1
            else f"the curves have only {len(kinds)} different shape{'s' * (len(kinds) > 1)}"
        )
        yield Doubt(
            f"{what}. Give three: a constant rate, a cosine and a sudden drop",
            0.07 if len(kinds) == 1 else 0.03,
            len(kinds) == 1,
        )
    for a, b in combinations(runs, 2):
        if (gap := _gap_while_alike(a, b)) > 0.02:
            reason = (
                f"{a.name} and {b.name} are {gap:.0%} apart while their rates are still the "
                "same, so they differ in more than the schedule"
            )
            yield Doubt(reason, gap, True)
            break
    if any(len(run.rates) < _FEW_UPDATES and _beats_every_decay(run, runs) for run in runs):
        yield Doubt(
            "the constant rate ends below every decay, so the runs end while the loss still falls "
            "fast, where the law has missed by 7%. Make them longer",
            0.05,
        )
    entries = [run.entry for run in runs if run.entry]
    if len({entry.config.get("seed") for entry in entries}) > 1:
        yield Doubt(
            "the runs have different seeds, whose luck the fit takes for the schedules' effect",
            0.005,
        )
    if any(_is_averaged(entry.config) for entry in entries):
        yield Doubt(
            "the losses are those of averaged weights, which the law was not made for", 0.02
        )
    if any(_changes_pace(entry.config) for entry in entries):
        yield Doubt(
            "the batch size or the data changes within a run, which the law can't see", 0.02
        )
    if any("train" in run.metric.lower() for run in runs):
        yield Doubt("this is a training loss, which is noisy, and hides overfitting", 0.005)


def of_the_schedule(
    rates: Floats, runs: Sequence[Tried], diverged: Sequence[Tried], epochs: float
) -> Iterator[Doubt]:
    peak, peaks = float(rates.max()), [float(run.rates.max()) for run in runs]
    nearest = min(max(peak, min(peaks)), max(peaks))
    if (octaves := abs(math.log2(peak / nearest))) > 0.1:
        fitted = f"{min(peaks):.3g}" + (
            f" to {max(peaks):.3g}" if max(peaks) > 1.01 * min(peaks) else ""
        )
        risk = ", and no law foresees divergence" if peak > nearest else ""
        reason = (
            f"its peak, {peak:.3g}, lies outside the fitted ones ({fitted}){risk}. Set "
            f"optimizer.lr={nearest:.3g}, or add a run at this peak"
        )
        yield Doubt(reason, 0.015 * octaves**1.3, octaves > 1.05)
    for run in diverged:
        if peak >= 0.95 * run.rates.max():
            yield Doubt(
                f"{run.name} diverged at a rate of {run.rates.max():.3g}, and this reaches "
                f"{peak:.3g}",
                0.05,
                True,
            )
    if (times := len(rates) / max(len(run.rates) for run in runs)) > 4:
        yield Doubt(
            f"it is {times:.3g} times as long as the longest fitted run, and the law was "
            "tried up to 3",
            0.005 * math.log2(times / 4),
            times > 10,
        )
    elif times < 0.15:
        yield Doubt(
            "it ends in the first part of the fitted runs, which the law does not describe",
            0.05,
            True,
        )
    shortest = min(run.warmup for run in runs)
    if warmup_of(rates) < shortest / 4:
        yield Doubt(
            f"its warmup is far shorter than the fitted runs' {shortest:,} updates, and the "
            "law knows nothing of what a warmup prevents",
            0.01,
        )
    if epochs > 1.5:
        reason = (
            f"it goes over the same data {epochs:.3g} times, and the law is for data that is "
            "seen about once: it knows nothing of overfitting"
        )
        yield Doubt(reason, 0.01 * math.log2(epochs), epochs > _EPOCHS_LIKE_FRESH_DATA)


def _never_falls(run: Tried) -> bool:
    return bool(run.rates[run.warmup :].min(initial=math.inf) > 0.8 * run.rates.max())


def _beats_every_decay(run: Tried, runs: Sequence[Tried]) -> bool:
    """Whether it is a constant rate that ends below the decays of its own length and peak."""
    decays = [
        other.losses[-1]
        for other in runs
        if not _never_falls(other)
        and math.isclose(other.steps[-1], run.steps[-1], rel_tol=0.05)
        and math.isclose(other.rates.max(), run.rates.max(), rel_tol=0.05)
    ]
    return _never_falls(run) and len(decays) > 1 and bool(run.losses[-1] < min(decays))


def _rise(run: Tried) -> float:
    """How far the last losses lie above the lowest, if noise and a rising rate don't explain it."""
    width = max(1, len(run.losses) // 10)
    smooth = np.convolve(np.log(run.losses), np.ones(width) / width, "valid")
    lowest = int(smooth.argmin())
    noise = float(np.median(abs(np.diff(np.log(run.losses), 2)))) / math.sqrt(width)
    rise = float(smooth[-1] - smooth[lowest])
    has_restarted = run.rates[run.steps[-1]] > 1.2 * run.rates[run.steps[lowest] :].min()
    return math.expm1(rise) if rise > max(0.01, 2 * noise) and not has_restarted else 0.0


def _apart(a: Tried, b: Tried) -> Floats:
    """The gap between their rates at each update that both have, as a share of the peak."""
    common = min(len(a.rates), len(b.rates))
    return np.asarray(abs(a.rates[:common] - b.rates[:common]) / max(a.rates.max(), b.rates.max()))


def _gap_while_alike(a: Tried, b: Tried) -> float:
    """The typical relative gap between their losses, up to where their rates part."""
    parted = np.append(_apart(a, b) > 0.03, True).argmax()
    steps = a.steps[(a.steps >= b.steps[0]) & (a.steps < min(parted, b.steps[-1]))]
    if len(steps) < 3:
        return 0.0
    own, theirs = (np.interp(steps, run.steps, np.log(run.losses)) for run in (a, b))
    return abs(float(np.median((own - theirs)[len(steps) // 2 :])))


def _changes_pace(config: Config) -> bool:
    parent = config.get("parent") or {}
    return bool(config["data"].get("batch_ramp") or parent.get("legs") or parent.get("new_data"))


def _is_averaged(config: Config) -> bool:
    kinds = (
        str(node.get("_target_", node.get("class"))) for node in config["hooks"].values() if node
    )
    return any(kind.endswith(("WeightAverage", "ScheduleFreeWeights")) for kind in kinds)
