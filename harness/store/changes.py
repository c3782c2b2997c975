"""Compare configs: which settings identify a run, and which may change when its state is loaded."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from enum import Flag, auto
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from harness.store.schema import DEFAULTS_FORMAT, REPORTS_ONLY, Config
from harness.store.secrets import secret_keys, without_secrets
from harness.store.settings import flatten, is_location

HASH_LENGTH = 10
"""The number of hexadecimal digits in a config's hash."""


class When(Flag):
    """The occasions on which a saved state is loaded under settings other than its own."""

    NEVER = 0
    RESUME = auto()
    """A run goes on. What may change here does not decide the result, or a job's name."""
    BRANCH = auto()
    """A new run starts from another's checkpoint."""
    SHARE = auto()
    """A job of a sweep takes updates that another has computed."""
    EVALUATE = auto()
    """A checkpoint is scored, and not trained."""


_ANY_TRAINING = When.RESUME | When.BRANCH | When.SHARE
_OF_A_FURTHER_OPTIMIZER = re.compile(r"^optimizers\.(\w+)\.(?=(optimizer|scheduler)\b)")

# The occasions on which each setting may change. The first pattern that fits a key, or a section
# that the key is in, decides. A key that no pattern fits may never change.
MAY_CHANGE = {
    "trainer.stop_at": _ANY_TRAINING,
    "trainer.checkpoint_every": _ANY_TRAINING,
    "trainer.checkpoint_minutes": _ANY_TRAINING,
    "trainer.keep_at": _ANY_TRAINING,
    # The device and the threads move only the rounding.
    "trainer.device": _ANY_TRAINING | When.EVALUATE,
    "trainer.threads": When.RESUME | When.BRANCH | When.EVALUATE,
    "trainer.deterministic": When.RESUME | When.BRANCH | When.EVALUATE,
    "trainer.shard": When.RESUME | When.BRANCH | When.EVALUATE,
    "trainer.log_grad_norm": When.RESUME | When.BRANCH,
    "trainer.keep_checkpoints": When.RESUME | When.BRANCH,
    "trainer.duration": When.BRANCH | When.SHARE,
    "trainer.precision": When.BRANCH | When.EVALUATE,
    "trainer.tf32": When.BRANCH | When.EVALUATE,
    "trainer.micro_batch_size": When.BRANCH | When.EVALUATE,
    "trainer": When.BRANCH,
    "scheduler": When.BRANCH | When.SHARE,
    # The next seven decide what state the optimizer holds.
    "optimizer._target_": When.NEVER,
    "optimizer.layer_decay": When.NEVER,
    "optimizer.head": When.NEVER,
    "optimizer.decay_norms_and_biases": When.NEVER,
    "optimizer.amsgrad": When.NEVER,
    "optimizer.centered": When.NEVER,
    "optimizer.groups.*.match": When.NEVER,
    "optimizer": When.BRANCH,
    # A further optimizer's own `optimizer` and `scheduler` follow the rules of the main ones.
    "optimizers.*.start": When.BRANCH | When.SHARE,
    "optimizers.*.every": When.BRANCH | When.SHARE,
    "hooks.progress": _ANY_TRAINING,
    "hooks.tensorboard": _ANY_TRAINING,
    "hooks": When.BRANCH,
    "data.workers": _ANY_TRAINING | When.EVALUATE,
    # The next three affect training alone, so an evaluation would ignore them.
    "data.crop_pad": When.BRANCH,
    "data.flip": When.BRANCH,
    "data.batch_ramp": When.BRANCH,
    "data": When.BRANCH | When.EVALUATE,
    "seed": When.BRANCH,
    "task": When.EVALUATE,
    "sweep": _ANY_TRAINING,
    "parent": When.BRANCH,
    DEFAULTS_FORMAT: _ANY_TRAINING,  # the values that it decides are compared
}

MEMORY_KEYS = ("trainer.micro_batch_size", "model.activation_checkpointing")
"""These tell one job from another, and yet a run that is short of memory may change them."""


@cache  # a sweep asks about every key of every job
def may_change(key: str, when: When) -> bool:
    """Return whether the dotted `key` may change on at least one of the occasions in `when`."""
    key = _OF_A_FURTHER_OPTIMIZER.sub("", key)
    for pattern, occasions in MAY_CHANGE.items():
        if fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*"):
            return bool(when & occasions)
    return False


def can_branch(key: str, stored: Config) -> bool:
    """Return whether a checkpoint saved under the config `stored` still fits if `key` changes."""
    optimizer = stored["optimizer"]
    further = _OF_A_FURTHER_OPTIMIZER.match(key)
    if further:
        entry = (stored.get("optimizers") or {}).get(further[1])
        if not entry:
            return False
        optimizer = entry["optimizer"]
        key = key[further.end() :]
    # SGD starts a momentum buffer when it first needs one. RMSprop does not.
    is_rmsprop = "RMSprop" in optimizer.get("_target_", "")
    if key == "optimizer.momentum" and is_rmsprop and not optimizer.get("momentum"):
        return False
    return may_change(key, When.BRANCH)


def identity_keys(config: Mapping[str, Any], but: When = When.NEVER) -> dict[str, Any]:
    """Return the settings that affect a run's result, by dotted key. Null counts as absent.

    Secrets are never among them.

    Settings that may change on the occasions in `but` are left out too.
    """
    ignored_occasions = When.RESUME | but
    reporting_hooks = _reporting_hook_prefixes(config)
    settings = {}
    for key, value in flatten(without_secrets(config)):
        if value is None or may_change(key, ignored_occasions) or key.startswith(reporting_hooks):
            continue
        settings[key] = value
    return settings


def hook_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of the hooks that affect a run's result, by dotted key."""
    return identity_keys({"hooks": config.get("hooks")})


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each setting that differs and affects the result."""
    old_settings = identity_keys(old)
    new_settings = identity_keys(new)
    reporting_hooks = _reporting_hook_prefixes(old) + _reporting_hook_prefixes(new)
    secrets = secret_keys(old) | secret_keys(new)
    changes = {}
    for key in old_settings | new_settings:
        if key.startswith(reporting_hooks) or key in secrets:
            continue
        old_value = old_settings.get(key)
        new_value = new_settings.get(key)
        if _values_differ(old_value, new_value) and not _is_moved_input(key, old_value, new_value):
            changes[key] = (old_value, new_value)
    return changes


def data_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> set[str]:
    """Return the keys that differ among those that decide the batches, paths included."""
    old_settings = identity_keys(old)
    new_settings = identity_keys(new)
    changed_keys = set()
    for key in old_settings | new_settings:
        decides_batches = key == "seed" or key.startswith("data.")
        if decides_batches and _values_differ(old_settings.get(key), new_settings.get(key)):
            changed_keys.add(key)
    return changed_keys


def config_hash(config: Mapping[str, Any], but: When = When.NEVER) -> str:
    """Return a short hash of the settings that `identity_keys` gives. Job folders end with it."""
    text = json.dumps(identity_keys(config, but), sort_keys=True, default=str)
    # Read the text back and write it again, so that 1e3 and 1000 hash alike at any depth.
    canonical = json.dumps(json.loads(text, parse_float=_parse_as_int_if_exact))
    return hashlib.sha256(canonical.encode()).hexdigest()[:HASH_LENGTH]


def prefix_hash(config: Config) -> str:
    """Return a hash that is equal for jobs that differ only in schedule and length."""
    return config_hash(config, but=When.SHARE)


def _reporting_hook_prefixes(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Return a prefix such as `hooks.wandb.` for each hook that has no effect on training."""
    prefixes = []
    for key, _ in flatten(config.get("hooks"), "hooks"):
        if key.endswith(REPORTS_ONLY):
            prefixes.append(key.removesuffix(REPORTS_ONLY))
    return tuple(prefixes)


def _values_differ(old: Any, new: Any) -> bool:
    # NaN is not equal to itself, but it prints the same.
    return bool(old != new) and repr(old) != repr(new)


def _is_moved_input(key: str, old: Any, new: Any) -> bool:
    """Return whether the change only moves data or a rates file, whose content is compared."""
    if key == "data.path":
        return True
    return is_location(key) and key != "init_from" and old is not None and new is not None


def _parse_as_int_if_exact(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value
