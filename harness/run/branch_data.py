"""What becomes of the data position, and of the model's shape, when a branch changes the data."""

from __future__ import annotations

from collections.abc import Collection

import torch

from harness.clock import Clock
from harness.config.plan import Plan
from harness.data.source import batch_ramp
from harness.errors import InputError
from harness.pace import Leg, Pace
from harness.run.parts import loaded
from harness.run.saved import Saved
from harness.store.changes import data_changes
from harness.store.schema import Config, DataInfo

_SAME_EXAMPLES = (
    "seed",
    *(f"data.{key}" for key in ("batch_size", "batch_ramp", "crop_pad", "flip", "mean", "std")),
    *(f"data.{key}" for key in ("channels_last", "memory_gb", "collate", "extra_val", "test")),
    *(f"data.{key}" for key in ("val.", "val_limit", "val_path")),
)
"""Keys that leave the training set as it is."""


def settle_data(parent: Saved, config: Config, typed: Collection[str]) -> Clock:
    """Record in `config` what the branch takes over. Returns the parent's clock."""
    state, data, record = parent.checkpoint, config["data"], config["parent"]
    before = parents_clock(parent, config)
    if before.ramp and {"data", "data.batch_ramp"}.isdisjoint(typed):
        # In updates, since a share of a longer run would ramp again.
        ends = before.ramp_ends(state.config["trainer"]["duration"])
        phases = zip(before.ramp, [0, *ends], ends, strict=False)
        data["batch_ramp"] = [[size, end - start] for (size, _), start, end in phases]
    past, units = Pace(before.legs), Plan(config).units
    changed = [k for k in data_changes(state.config, config) if not k.startswith(_SAME_EXAMPLES)]
    last, sizes = before.legs[-1], (units.examples, units.tokens_per_example)
    is_resized = sizes != (last.examples, last.tokens_per_example)
    if changed or (is_resized and data_changes(state.config, config)):
        # With the parent's seed, since a dataset's checksum sees its random transforms.
        plan = Plan(config | {"seed": state.config["seed"]})
        info = loaded(plan, plan.pretrained(parent.base.path), torch.device("cpu"), None).info
        is_stream = units.examples is None  # whose content has no checksum
        if (
            is_resized
            or is_stream
            or _content(info, state.data) != _content(state.data, state.data)
        ):
            _keep_the_model(config, state.data, info)
            past, record["new_data"] = past.with_data(state.step, *sizes), True
    if shape := (state.config.get("parent") or {}).get("shape"):
        record.setdefault("shape", shape)
    past, straight = past.before(state.step + 1), _straight(units, config).before(state.step + 1)
    if past.with_batch(state.step, straight.legs[-1].batch_size) != straight:
        record["legs"] = [list(leg) for leg in past.legs]
    return before


def parents_clock(parent: Saved, config: Config | None = None) -> Clock:
    """Format 1 lacks the data's size, which is looked up. `config` may say where it has moved."""
    state = parent.checkpoint
    if state.legs:
        last = Leg(*state.legs[-1])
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
    return plan.units.lasting("trainer.duration", plan.trainer.duration)


def _straight(units: Clock, config: Config) -> Pace:
    """The pace of a run with the branch's settings that is no branch."""
    return Pace(units.lasting("trainer.duration", config["trainer"]["duration"]).legs)


def _content(info: DataInfo, stored: DataInfo) -> tuple[str, str | None]:
    return info.fingerprint, stored.examples_checksum and info.examples_checksum


def _keep_the_model(config: Config, old: DataInfo, new: DataInfo) -> None:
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
    for key in ("mean", "std"):  # other images must be normalised as the first ones were
        if config["data"].get(key, 0) is None and getattr(old, key):
            config["data"][key] = list(getattr(old, key))
    shape = {
        "input_shape": old.input_shape and list(old.input_shape),
        "num_classes": old.num_classes,
    }
    if (old.input_shape, old.num_classes) != (new.input_shape, new.num_classes):
        config["parent"]["shape"] = shape
