"""This is successive halving, apart from any training: where its rounds end, and what it prunes.

A setting is a choice of hyperparameters, whatever the seed. A bracket holds settings that compete.
They train in rounds, each of which ends at a rung, where the worst of them are pruned. Unlike in
plain halving, a setting is compared only with those at a like point of their schedules, and a
rival is ahead of it only if the gap is more than noise.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, stdev
from typing import Any, Generic, NamedTuple, TypeVar

from harness.schedules import Curve

SettingT = TypeVar("SettingT")
BracketT = TypeVar("BracketT", bound="Bracket[Any]")

RUNG_SHARES = (1 / 4, 1 / 2, 1)
"""Where the rounds end, as shares of the run. The last one ends one update short of it."""
MIN_FINALISTS = 2
"""So many of a bracket's settings always survive a ranking."""
LOSS_WINDOW = 0.1
"""A training loss is the mean over this share of the run."""

# Two settings are at a like point if their progress differs by at most this factor.
_LEEWAY = 1.3
# A setting counts as warming up until this multiple of its warmup.
_WARMUP_MARGIN = 1.25
# A thaw is not over until this share of the updates after it have passed.
_THAW_MARGIN = 0.1
# A gap is noise up to this share of the score, and up to so many of its standard errors.
_NOISE_SHARE = 0.01
_NOISE_STANDARD_ERRORS = 2
_LOSS_BLOCKS = 10
_RATE_SAMPLES = 200


@dataclass(frozen=True)
class RungResult:
    """A setting's score at a rung, and how far through its schedule it is there."""

    score: tuple[float, ...]
    """Lower is better. The first number decides, and the later ones bear it out."""
    in_warmup: bool = False
    """Whether it is too early to judge: the rate is warming up, or a part has yet to thaw."""
    rate_spent: float = 1.0
    """The sum of its rates so far, as a share of their sum over the whole run."""
    rate_level: float = 0.0
    """Its rate as a share of its peak: a decay that is still to come will lower its loss."""
    samples: tuple[float, ...] = ()
    """The `block_means` behind a training loss. Rivals have theirs from the same batches."""

    @classmethod
    def from_curve(
        cls,
        curve: Curve,
        total: int,
        step: int,
        score: tuple[float, ...],
        start: int = 0,
        thaw: int = 0,
    ) -> RungResult:
        """Return the result of a setting that has `score` after `step` of its `total` updates.

        It is judged on what it has done since `start`, where a branch left its parent, and since
        `thaw`, where the last part of its model began to train.
        """
        if thaw > start and step <= thaw + _THAW_MARGIN * (total - thaw):
            return cls(score, in_warmup=True, rate_spent=0, rate_level=1)
        start = max(start, thaw)
        rates_so_far = _sample_rates(curve, start, step)
        all_rates = _sample_rates(curve, start, total)
        peak = max(*rates_so_far, *all_rates) or 1
        sum_so_far = (step - start) * fmean(rates_so_far)
        total_sum = (total - start) * fmean(all_rates)
        return cls(
            score,
            in_warmup=step < curve.warmup * _WARMUP_MARGIN,
            rate_spent=sum_so_far / (total_sum or 1),
            rate_level=curve(step - 1) / peak,
        )

    def may_be_judged_by(self, rival: RungResult) -> bool:
        """Return whether it is fair to rank this result against a rival's.

        It is not during a warmup, nor if the rival has had much more of its training or its decay.
        """
        return (
            not self.in_warmup
            and rival.rate_spent <= _LEEWAY * self.rate_spent
            and _LEEWAY * rival.rate_level >= self.rate_level
        )

    def is_ahead_of(self, rival: RungResult) -> bool:
        """Return whether this score is the lower one, by however little."""
        return self.score < rival.score

    def is_clearly_ahead_of(self, rival: RungResult) -> bool:
        """Return whether the first number is lower by more than noise, and no other is higher."""
        if any(mine > theirs for mine, theirs in zip(self.score, rival.score, strict=False)):
            return False
        noise = _NOISE_SHARE * abs(self.score[0])
        if len(self.samples) == len(rival.samples) > 1:
            gaps = [theirs - mine for mine, theirs in zip(self.samples, rival.samples, strict=True)]
            standard_error = stdev(gaps) / math.sqrt(len(gaps))
            noise = max(noise, _NOISE_STANDARD_ERRORS * standard_error)
        return rival.score[0] - self.score[0] > noise


def block_means(losses: Sequence[float]) -> tuple[float, ...]:
    """Cut losses into a few blocks, and return their means, which are nearer to independent."""
    num_blocks = min(_LOSS_BLOCKS, len(losses))
    edges = [block * len(losses) // num_blocks for block in range(num_blocks + 1)]
    return tuple(fmean(losses[start:end]) for start, end in pairwise(edges))


def _sample_rates(curve: Curve, start: int, end: int) -> list[float]:
    """Return the rates at the middles of equal slices of the updates from `start` to `end`."""
    return [
        curve(start + int((i + 0.5) * (end - start) / _RATE_SAMPLES)) for i in range(_RATE_SAMPLES)
    ]


def to_prune(
    results: Mapping[SettingT, RungResult],
    ratio: float,
    is_fair: Callable[[RungResult, RungResult], bool] = RungResult.may_be_judged_by,
    min_survivors: int = 1,
    is_ahead: Callable[[RungResult, RungResult], bool] = RungResult.is_clearly_ahead_of,
) -> dict[SettingT, tuple[int, int]]:
    """Return the settings that are outside the best 1/`ratio` of their fair rivals.

    Each comes with its place, and with the number of settings that it was ranked among.
    """
    pruned = {}
    for setting, result in results.items():
        rivals = [other for other in results.values() if other is result or is_fair(result, other)]
        place = 1 + sum(is_ahead(rival, result) for rival in rivals)
        if place > max(min_survivors, math.ceil(len(rivals) / ratio)):
            pruned[setting] = (place, len(rivals))
    return pruned


class Rung(NamedTuple):
    """The end of a round: the number of updates after which a bracket's settings are compared."""

    step: int
    is_last: bool


class Bracket(ABC, Generic[SettingT]):
    """Settings that compete with each other, from update `start` to update `total`.

    A subclass says where their scores come from: a sweep's folders, or logs that are replayed.
    """

    def __init__(
        self,
        settings: Iterable[SettingT],
        total: int,
        start: int = 0,
        min_survivors: int = MIN_FINALISTS,
    ) -> None:
        self.survivors = list(settings)
        self.total = total
        self.start = start
        self.min_survivors = min_survivors

    def rung_at(self, share: float) -> Rung | None:
        """Return the rung at a share of the run, or None if pruning there could save nothing."""
        step = min(self.start + round(share * (self.total - self.start)), self.total - 1)
        is_last = share == 1
        if len(self.survivors) <= self.min_survivors or step <= self.start:
            return None
        if is_last and not self.has_waiting_seeds():
            return None
        return Rung(step, is_last)

    @abstractmethod
    def has_waiting_seeds(self) -> bool:
        """Return whether some survivor has further seeds, which train only if it is a finalist."""

    @abstractmethod
    def judge(self, rung: Rung) -> Collection[SettingT]:
        """Rank the survivors, which have trained up to `rung`, and return those that are pruned."""


def halving_rounds(brackets: Sequence[BracketT]) -> Iterator[tuple[int, dict[BracketT, Rung]]]:
    """Yield each round's number, and the rung that each bracket in the round is to train up to.

    The brackets are judged when the caller asks for the next round. So a caller whose training was
    cut short just stops iterating, and nothing is pruned on half the evidence.
    """
    for number, share in enumerate(RUNG_SHARES, 1):
        rungs = {}
        for bracket in brackets:
            rung = bracket.rung_at(share)
            if rung:
                rungs[bracket] = rung
        if not rungs:
            continue
        yield number, rungs
        for bracket, rung in rungs.items():
            for setting in bracket.judge(rung):
                bracket.survivors.remove(setting)
