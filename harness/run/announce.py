"""What a run says as it starts or resumes."""

from __future__ import annotations

import logging

from harness.checks.probes import describe_findings
from harness.engine.feed import validation_sets
from harness.run.components import Components
from harness.run.training import Training
from harness.run.traits import corrections_since, corrections_since_format_2
from harness.store import migrate
from harness.store.schema import State

log = logging.getLogger(__name__)

_DEFAULT_RATE = 0.003
"""That of the default optimizer, which is meant for untrained models."""
_FORWARD_SHARE_OF_UPDATE = 1 / 3
_BATCHES_WORTH_A_WARNING = 200


def announce_start(training: Training) -> None:
    """Give a new run's size and findings, and warn of settings that its user may regret."""
    parameters = training.engine.train_state.parameters().values()
    total = sum(parameter.numel() for parameter in parameters)
    trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    log.info("%s parameters, %s of them trainable", f"{total:,}", f"{trainable:,}")
    log.info("%s", describe_findings(training.engine.task))
    _warn_of_unlike_siblings(training)
    _warn_of_default_rate(training)
    _warn_of_long_evaluations(training.components)


def warn_of_differences(training: Training, state: State) -> None:
    """Warn of whatever will differ from the run that saved `state`, which has been loaded."""
    for correction in corrections_since(state, training):
        log.warning("an earlier version began this run, and %s", correction)
    training.engine.groups.thaw_log_level = migrate.thaw_log_level(state)


def _warn_of_unlike_siblings(training: Training) -> None:
    """A job that an older sweep has yet to begin is ranked among those that it has trained."""
    if not migrate.began_before_format_3(training.components.plan.config):
        return
    for correction in corrections_since_format_2(training):
        log.warning("an earlier version made this folder, and in its runs %s", correction)


def _warn_of_default_rate(training: Training) -> None:
    plan = training.components.plan
    pretrained = training.components.pretrained
    # Under LoRA the pretrained weights are frozen, and so are safe.
    trains_pretrained = pretrained and pretrained.has_weights and not pretrained.stores_frozen_once
    if not trains_pretrained or training.scheduler.curve.absolute:
        return
    if plan.frame.peak == _DEFAULT_RATE and "optimizer.lr" not in plan.set_by_user:
        log.warning(
            "optimizer.lr is %g, the default for untrained models, which can wipe out pretrained "
            "weights. Set it, or use optimizer=adamw_finetune",
            _DEFAULT_RATE,
        )


def _warn_of_long_evaluations(components: Components) -> None:
    intervals = components.plan.intervals
    clock = intervals.clock
    examples = sum(components.feed.sizes[split] for split in validation_sets(components.feed))
    batches = examples / (clock.typical_batch_size or examples or 1)
    updates_between = min(intervals.eval_every or clock.total, clock.total)
    time_ratio = batches * _FORWARD_SHARE_OF_UPDATE / updates_between
    if batches > _BATCHES_WORTH_A_WARNING and time_ratio > 1:
        log.warning(
            "each evaluation scores %s examples, which takes about %.1f times as long as the %s "
            "updates before it. To score fewer, set data.val_limit",
            f"{examples:,}",
            time_ratio,
            f"{updates_between:,}",
        )
