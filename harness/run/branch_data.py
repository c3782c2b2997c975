"""What becomes of the data position, and of the model's shape, when a branch changes the data."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from itertools import pairwise

from harness.clock import Clock
from harness.clock.batches import BatchSchedule, Segment
from harness.config.plan import Plan
from harness.data.datasets import SAMPLED
from harness.data.source import batch_ramp
from harness.errors import InputError
from harness.run.data import history_to_resume, load_on_cpu
from harness.run.normalisation import SCALE_MISMATCH, has_scale_mismatch, keep_normalisation
from harness.run.saved import SavedCheckpoint
from harness.store.changes import data_changes
from harness.store.schema import Checkpoint, Config, DataInfo

BATCH_SIZE_KEYS = {"data.batch_size", "data.batch_ramp"}

_KEEP_THE_TRAINING_SET = (
    "seed",
    "data.crop_pad",
    "data.flip",
    "data.mean",
    "data.std",
    "data.channels_last",
    "data.memory_gb",
    "data.collate",
    "data.val_collate",
    "data.extra_val",
    "data.test",
    "data.val.",
    "data.val_limit",
    "data.val_path",
)
"""A key that begins with one of these leaves the training examples as they are."""
_JUDGED_BY_EFFECT = {
    *BATCH_SIZE_KEYS,
    "seed",
    "data._target_",
    "data.path",
    "data.mean",
    "data.std",
}
"""These keys can change and still give the same batches, so it is the batches that are compared."""
_BYTE_VALUES = 256


def inherit_data(parent: SavedCheckpoint, config: Config, typed_keys: Collection[str]) -> Clock:
    """Write into a branch's `config` what it takes over of its parent's data.

    That is any batch ramp, the model's shape, and how far the data has been read. Returns the
    parent's clock.
    """
    state = parent.checkpoint
    record = config["parent"]
    clock = parents_clock(parent, config)
    if clock.ramp and "data" not in typed_keys and "data.batch_ramp" not in typed_keys:
        config["data"]["batch_ramp"] = _ramp_in_updates(clock, state.config)
    units = Plan(config).units

    grandparent = state.config.get("parent") or {}
    if grandparent.get("shape"):
        record["shape"] = grandparent["shape"]

    history = BatchSchedule(clock.segments)
    changed_keys = data_changes(state.config, config) - BATCH_SIZE_KEYS
    if clock.counts_batches != units.counts_batches:
        cause = "can't be added or removed by a branch, since the clock would count other things"
        raise InputError("data.batch_sampler", f"{cause}. Start a new run with init_from")
    # Under drop_last, another batch size gives other epochs.
    is_recut = bool(config["data"].get("drop_last")) and clock.batch_size != units.batch_size
    if changed_keys or is_recut:
        info = _fit_data_to_the_model(parent, config)
        last = clock.segments[-1]
        sizes = (units.examples, units.tokens_per_example)
        is_resized = sizes != (last.examples, last.tokens_per_example)
        is_stream = units.examples is None
        if units.sampled:  # its epochs may differ in length, and so only the keys can tell
            is_resized = is_recut or not _keep_the_training_set(changed_keys)
        if is_resized or _is_other_training_set(state.data, info, changed_keys, is_stream):
            history = history.with_data(state.step, units.examples, units.tokens_per_example)
            record["new_data"] = True

    history = history.before(state.step + 1)
    if not _follows_from_the_settings(history, units, config, state.step):
        record["legs"] = [list(segment) for segment in history.segments]
    return clock


def parents_clock(parent: SavedCheckpoint, config: Config | None = None) -> Clock:
    """Return the clock of the run that saved `parent`. `config` may say where its data now is."""
    state = parent.checkpoint
    # The record holds too little of a sampler's epochs, which are counted again.
    is_recorded = state.legs and SAMPLED not in state.data.fingerprint
    units = _recorded_units(state) if is_recorded else _measured_units(state.config, config)
    plan = Plan(state.config, units)
    return plan.units.with_duration("trainer.duration", plan.trainer.length)


def changes_the_losses(state: Checkpoint, plan: Plan, info: DataInfo) -> bool:
    """Return whether the losses and gradients before a branch are no guide to those after it."""
    changed_keys = data_changes(state.config, plan.config)
    if plan.parent.get("new_data") or changed_keys - _JUDGED_BY_EFFECT:
        return True

    old_batch_size = state.config["data"].get("batch_size")
    if state.legs:
        old_batch_size = _batch_size_at(state.step, [Segment(*fields) for fields in state.legs])
    if old_batch_size != _batch_size_at(state.step, plan.intervals.clock.segments):
        return True
    if (state.data.mean, state.data.std) != (info.mean, info.std):
        return True
    # A dataset's fingerprint sees its random transforms, so another seed alone changes it.
    return "seed" not in changed_keys and state.data.fingerprint != info.fingerprint


def _recorded_units(state: Checkpoint) -> Clock:
    last = Segment(*state.legs[-1])
    return Clock(
        steps_per_epoch=last.examples and math.ceil(last.examples / last.batch_size),
        batch_size=last.batch_size,
        examples=last.examples,
        tokens_per_example=last.tokens_per_example,
        ramp=batch_ramp(state.config["data"].get("batch_ramp")),
    )


def _measured_units(stored: Config, config: Config | None) -> Clock:
    """Look up the data's size at its stored path or, failing that, at the path in `config`."""
    try:
        return Plan(stored).units
    except InputError:
        if config is None:
            raise
    moved = stored["data"] | {"path": config["data"].get("path")}
    return Plan(stored | {"data": moved}).units


def _ramp_in_updates(clock: Clock, stored: Config) -> list[list[int]]:
    """Return the parent's ramp in updates, since a share of a longer run would ramp again."""
    edges = [0, *clock.ramp_ends(Plan(stored).trainer.length)]
    phases = []
    for (batch_size, _), (start, end) in zip(clock.ramp, pairwise(edges), strict=True):
        phases.append([batch_size, end - start])
    return phases


def _follows_from_the_settings(
    history: BatchSchedule, units: Clock, config: Config, step: int
) -> bool:
    """Return whether a straight run with the branch's settings would have this history.

    The branch then need not record it.
    """
    clock = units.with_duration("trainer.duration", Plan(config).trainer.length)
    straight = BatchSchedule(clock.segments).before(step + 1)
    return history.with_batch(step, straight.segments[-1].batch_size) == straight


def _batch_size_at(step: int, segments: Sequence[Segment]) -> int:
    return BatchSchedule(tuple(segments)).before(step + 1).segments[-1].batch_size


def _keep_the_training_set(changed_keys: Collection[str]) -> bool:
    return all(key.startswith(_KEEP_THE_TRAINING_SET) for key in changed_keys)


def _is_other_training_set(
    old: DataInfo, new: DataInfo, changed_keys: Collection[str], is_stream: bool
) -> bool:
    """Compare the training sets by their checksums or, where that can't be done, by the keys."""
    # A folder of images has one kind of checksum in memory, and another when it is streamed.
    if old.training_checksum and new.training_checksum and "data.memory_gb" not in changed_keys:
        return old.training_checksum != new.training_checksum
    if _keep_the_training_set(changed_keys):
        return False
    if is_stream:  # its examples are in no checksum
        return True
    if old.examples_checksum not in (None, new.examples_checksum):
        return True
    return old.fingerprint != new.fingerprint


def _fit_data_to_the_model(parent: SavedCheckpoint, config: Config) -> DataInfo:
    """Give the branch's config its parent's normalisation and shapes, and load its data.

    Data that the parent's model can't be trained on is refused.
    """
    state = parent.checkpoint
    old = state.data
    keep_normalisation(config["data"], old)
    config["parent"]["shape"] = {
        "input_shape": old.input_shape and list(old.input_shape),
        "num_classes": old.num_classes,
    }
    # With the parent's seed, since a dataset's checksum sees its random transforms.
    plan = Plan(config | {"seed": state.config["seed"]})
    new = load_on_cpu(plan, parent.base_folder, history_to_resume(state)).info

    if old.has_other_classes(new):
        raise InputError("data", "its classes are not the ones that the model was trained on")
    if new.class_count > old.class_count > 0:
        cause = f"needs {new.class_count:,} outputs, and the model has {old.class_count:,}"
        raise InputError("data", cause)
    if _mixes_bytes_and_tokens(old, new):
        raise InputError("data", "one of the two has bytes as tokens, and the other does not")
    if has_scale_mismatch(config["data"], old, new):
        raise InputError("data.mean", SCALE_MISMATCH)
    return new


def _mixes_bytes_and_tokens(old: DataInfo, new: DataInfo) -> bool:
    """Token shards with a vocabulary of at most 256 may be bytes too, so they pass."""
    if not (old.targets == new.targets == "tokens") or old.tokens_are_bytes == new.tokens_are_bytes:
        return False
    return max(old.class_count, new.class_count) > _BYTE_VALUES
