"""Which settings may differ from a saved state's, and how two configs differ."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from enum import Flag, auto
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from harness.store.schema import REPORTS_ONLY, Config
from harness.store.settings import flatten, is_location


class When(Flag):
    """The occasions on which a state is taken up under other settings."""

    NEVER = 0
    RESUME = auto()
    """Such a setting does not decide the result, and has no part in a job's name."""
    BRANCH = auto()
    SHARE = auto()
    """A job of a sweep takes updates that another has computed."""
    EVALUATE = auto()


_ANY_TRAINING = When.RESUME | When.BRANCH | When.SHARE

MAY_CHANGE = {
    # The first pattern that fits a key, or a section that the key is in, decides.
    "trainer.stop_at": _ANY_TRAINING,
    "trainer.checkpoint_every": _ANY_TRAINING,
    "trainer.checkpoint_minutes": _ANY_TRAINING,
    "trainer.keep_at": _ANY_TRAINING,
    "trainer.device": _ANY_TRAINING | When.EVALUATE,  # it moves only the rounding
    "trainer.threads": When.RESUME | When.BRANCH | When.EVALUATE,  # likewise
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
    "optimizer._target_": When.NEVER,  # these decide what state the optimizer holds
    "optimizer.layer_decay": When.NEVER,
    "optimizer.amsgrad": When.NEVER,
    "optimizer.centered": When.NEVER,
    "optimizer.groups.*.match": When.NEVER,
    "optimizer": When.BRANCH,
    "hooks.progress": _ANY_TRAINING,
    "hooks.tensorboard": _ANY_TRAINING,
    "hooks": When.BRANCH,
    "data.workers": _ANY_TRAINING | When.EVALUATE,
    "data.crop_pad": When.BRANCH,  # only training is augmented
    "data.flip": When.BRANCH,
    "data.batch_ramp": When.BRANCH,
    "data": When.BRANCH | When.EVALUATE,
    "seed": When.BRANCH,
    "task": When.EVALUATE,
    "sweep": _ANY_TRAINING,
    "parent": When.BRANCH,
}


@cache
def may_change(key: str, when: When) -> bool:
    fitting = (p for p in MAY_CHANGE if fnmatchcase(key, p) or fnmatchcase(key, f"{p}.*"))
    return bool(when & MAY_CHANGE.get(next(fitting, ""), When.NEVER))


def can_branch(key: str, stored: Config) -> bool:
    """Whether the state saved under `stored` still fits after this setting changes."""
    optimizer = stored["optimizer"]
    # SGD starts a momentum buffer when it first needs one. RMSprop does not.
    unbuffered = "RMSprop" in optimizer.get("_target_", "") and not optimizer.get("momentum")
    return may_change(key, When.BRANCH) and not (key == "optimizer.momentum" and unbuffered)


def identity_keys(config: Mapping[str, Any], but: When = When.NEVER) -> dict[str, Any]:
    """The settings that affect the result. Null is the same as absent."""
    free, reporters = When.RESUME | but, _reporters(config)
    return {
        key: value
        for key, value in flatten(config)
        if value is not None and not may_change(key, free) and not key.startswith(reporters)
    }


def _reporters(config: Mapping[str, Any]) -> tuple[str, ...]:
    hooks = flatten(config.get("hooks"), "hooks")
    return tuple(key.removesuffix(REPORTS_ONLY) for key, _ in hooks if key.endswith(REPORTS_ONLY))


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    before, after = identity_keys(old), identity_keys(new)
    keys = (k for k in {**before, **after} if not k.startswith(_reporters(old) + _reporters(new)))
    pairs = {key: (before.get(key), after.get(key)) for key in keys}
    return {key: pair for key, pair in pairs.items() if _differ(*pair) and not _moved(key, pair)}


def data_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> set[str]:
    """The keys that differ among those that decide the batches, paths included."""
    before, after = identity_keys(old), identity_keys(new)
    keys = (key for key in {*before, *after} if key == "seed" or key.startswith("data."))
    return {key for key in keys if _differ(before.get(key), after.get(key))}


def _differ(old: Any, new: Any) -> bool:
    return bool(old != new) and repr(old) != repr(new)  # NaN is not equal to itself


def _moved(key: str, pair: tuple[Any, Any]) -> bool:
    """Data and rates files may move, since their content is compared instead."""
    return key == "data.path" or (is_location(key) and key != "init_from" and None not in pair)


def config_hash(config: Mapping[str, Any], but: When = When.NEVER) -> str:
    """A short name for the decisive settings, in which 1e3 and 1000 are alike."""
    text = json.dumps(identity_keys(config, but), sort_keys=True, default=str)
    canonical = json.dumps(json.loads(text, parse_float=_whole_as_int))
    return hashlib.sha256(canonical.encode()).hexdigest()[:10]


def prefix_hash(config: Config) -> str:
    """Equal for jobs that differ only in schedule and length."""
    return config_hash(config, but=When.SHARE)


def _whole_as_int(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value
