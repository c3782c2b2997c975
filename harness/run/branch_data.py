"""What becomes of the data position, and of the model's shape, when a branch changes the data."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from harness.clock import Clock
from harness.clock.batches import BatchSchedule, Segment
from harness.config.plan import Plan
from harness.data.source import batch_ramp
from harness.errors import InputError
from harness.run.components import load_data
from harness.run.normalisation import UNLIKE, is_unlike, keep_normalisation
from harness.run.saved import SavedCheckpoint
from harness.store.changes import data_changes
from harness.store.schema import Checkpoint, Config, DataInfo

_BATCHING = {"data.batch_size", "data.batch_ramp"}
_SAME_EXAMPLES = (
    "seed",
    *(f"data.{key}" for key in ("crop_pad", "flip", "mean", "std", "channels_last", "memory_gb")),
    *(f"data.{key}" for key in ("collate", "extra_val", "test", "val.", "val_limit", "val_path")),
)
"""Keys that leave the training set as it is."""
_COMPARED_BY_EFFECT = {*_BATCHING, "seed", "data._target_", "data.path", "data.mean", "data.std"}


def settle_data(parent: SavedCheckpoint, config: Config, typed: Collection[str]) -> Clock:
    """Record in `config` what the branch takes over. Returns the parent's clock."""
    state, data, record = parent.checkpoint, config["data"], config["parent"]
    before = parents_clock(parent, config)
    if before.ramp and {"data", "data.batch_ramp"}.isdisjoint(typed):
        # In updates, since a share of a longer run would ramp again.
        ends = before.ramp_ends(state.config["trainer"]["duration"])
        phases = zip(before.ramp, [0, *ends], ends, strict=False)
        data["batch_ramp"] = [[size, end - start] for (size, _), start, end in phases]
    past, units = BatchSchedule(before.segments), Plan(config).units
    last, sizes = before.segments[-1], (units.examples, units.tokens_per_example)
    if shape := (state.config.get("parent") or {}).get("shape"):
        record["shape"] = shape
    if changed := data_changes(state.config, config) - _BATCHING:
        info = _loaded_for_the_model(parent, config)
        is_resized = sizes != (last.examples, last.tokens_per_example)
        if is_resized or _is_other(state.data, info, changed, is_stream=units.examples is None):
            past, record["new_data"] = past.with_data(state.step, *sizes), True
    past, straight = past.before(state.step + 1), _straight(units, config).before(state.step + 1)
    if past.with_batch(state.step, straight.segments[-1].batch_size) != straight:
        record["legs"] = [list(leg) for leg in past.segments]
    return before


def measures_change(state: Checkpoint, plan: Plan, info: DataInfo) -> bool:
    """Whether the losses and gradients before a branch are no guide to those after it."""
    changed, old = data_changes(state.config, plan.config), state.data
    legs = [Segment(*leg) for leg in state.legs or ()]
    was = _batch_at(state.step, legs) if legs else state.config["data"].get("batch_size")
    now = _batch_at(state.step, plan.intervals.clock.segments)
    return bool(
        plan.parent.get("new_data")
        or changed - _COMPARED_BY_EFFECT
        or (was, old.mean, old.std) != (now, info.mean, info.std)
        or ("seed" not in changed and old.fingerprint != info.fingerprint)
    )


def parents_clock(parent: SavedCheckpoint, config: Config | None = None) -> Clock:
    """Format 1 lacks the data's size, which is looked up. `config` may say where it has moved."""
    state = parent.checkpoint
    if state.legs:
        last = Segment(*state.legs[-1])
        epoch = last.examples and -(-last.examples // last.batch_size)
        ramp = batch_ramp(state.config["data"].get("batch_ramp"))
        units = Clock(0, epoch, last.batch_size, last.examples, last.tokens_per_example, ramp=ramp)
    else:
        try:
            units = Plan(state.config).units
        except InputError:
            if config is None:
                raise
            units = Plan(
                state.config | {"data": state.config["data"] | {"path": config["data"].get("path")}}
            ).units
    plan = Plan(state.config, units)
    return plan.units.with_duration("trainer.duration", plan.trainer.duration)


def _batch_at(step: int, legs: Sequence[Segment]) -> int:
    return BatchSchedule(tuple(legs)).before(step + 1).segments[-1].batch_size


def _straight(units: Clock, config: Config) -> BatchSchedule:
    """The pace of a run with the branch's settings that is no branch."""
    return BatchSchedule(
        units.with_duration("trainer.duration", config["trainer"]["duration"]).segments
    )


def _is_other(old: DataInfo, new: DataInfo, changed: Collection[str], is_stream: bool) -> bool:
    """A stream has no checksum, a streamed folder has another kind, and format 1 had one for all
    the sets. For those it is the keys that tell."""
    if old.training_checksum and new.training_checksum and "data.memory_gb" not in changed:
        return old.training_checksum != new.training_checksum
    is_alike = old.fingerprint == new.fingerprint and old.examples_checksum in (
        None,
        new.examples_checksum,
    )
    is_named = not all(key.startswith(_SAME_EXAMPLES) for key in changed)
    return is_named and (is_stream or not is_alike)


def _loaded_for_the_model(parent: SavedCheckpoint, config: Config) -> DataInfo:
    """Fit the branch's data to the parent's model, or refuse it."""
    state, old = parent.checkpoint, parent.checkpoint.data
    keep_normalisation(config["data"], old)
    config["parent"]["shape"] = {
        "input_shape": old.input_shape and list(old.input_shape),
        "num_classes": old.num_classes,
    }
    # With the parent's seed, since a dataset's checksum sees its random transforms.
    plan = Plan(config | {"seed": state.config["seed"]})
    new = load_data(plan, plan.pretrained(parent.base.path), torch.device("cpu"), None).info
    if old.has_other_classes(new):
        raise InputError("data", "its classes are not the ones that the model was trained on")
    if new.class_count > old.class_count > 0:
        raise InputError(
            "data", f"needs {new.class_count:,} outputs, and the model has {old.class_count:,}"
        )
    if (
        old.tokens_are_bytes != new.tokens_are_bytes
        and "tokens" == old.targets == new.targets
        and max(old.class_count, new.class_count) > 256
    ):
        raise InputError("data", "one of the two has bytes as tokens, and the other does not")
    if is_unlike(config["data"], old, new):
        raise InputError("data.mean", UNLIKE)
    return new
