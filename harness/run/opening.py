"""What a run says as it starts."""

from __future__ import annotations

import logging

from torch import nn

from harness.engine.feed import validation_sets
from harness.errors import join_names
from harness.run.components import Components
from harness.run.upgrade import corrections
from harness.store.schema import Flags, State

log = logging.getLogger(__name__)

_FROM_SCRATCH_RATE = 0.003
_FORWARD_SHARE = 1 / 3
_BATCHES_WORTH_A_WARNING = 200


def announce(parts: Components) -> None:
    weights = parts.train_state.parameters().values()
    total, trained = (
        sum(p.numel() for p in weights),
        sum(p.numel() for p in weights if p.requires_grad),
    )
    log.info("%s parameters, %s of them trainable", f"{total:,}", f"{trained:,}")
    _warn_of_the_rate(parts)
    _warn_of_long_evaluations(parts)


def warn_of_the_state(parts: Components, state: State) -> None:
    """Of what will differ from the run that saved it."""
    if state.flags:
        _warn_of_unsaved_flags(parts.model, state.flags)
        return
    parts.groups.news_level = logging.WARNING  # format 1 never trained what was thawed
    for correction in corrections(parts, state):
        log.warning("an earlier version began this run, and %s", correction)


def _warn_of_unsaved_flags(model: nn.Module, flags: Flags) -> None:
    modules, lost = dict(model.named_modules()), []
    for place, value in flags.attributes.items():
        name, _, key = place.rpartition(":")
        if type(value) is bool and getattr(modules.get(name), key, None) != value:
            lost.append(f"{name}.{key}".lstrip("."))
    if lost:
        log.warning(
            "model: %s had changed, and starts again as it was built. If it must last through a "
            "resume, make it a buffer",
            join_names(lost),
        )


def _warn_of_the_rate(parts: Components) -> None:
    plan, option = parts.plan, parts.pretrained
    if (
        not option
        or not option.has_weights
        or option.stores_frozen_once
        or parts.scheduler.curve.absolute
    ):
        return
    if plan.frame.peak == _FROM_SCRATCH_RATE and "optimizer.lr" not in plan.set_by_user:
        log.warning(
            "optimizer.lr is %g, the default for untrained models, which can wipe out pretrained "
            "weights. Set it, or use optimizer=adamw_finetune",
            _FROM_SCRATCH_RATE,
        )


def _warn_of_long_evaluations(parts: Components) -> None:
    intervals = parts.plan.intervals
    examples = sum(parts.feed.sizes[split] for split in validation_sets(parts.feed))
    batches = examples / (intervals.clock.batch_size or examples)
    between = min(intervals.eval_every or intervals.clock.total, intervals.clock.total)
    if batches > _BATCHES_WORTH_A_WARNING and (times := batches * _FORWARD_SHARE / between) > 1:
        log.warning(
            "each evaluation scores %s examples, which takes about %.1f times as long as the %s "
            "updates before it. To score fewer, set data.val_limit",
            *(f"{examples:,}", times, f"{between:,}"),
        )
