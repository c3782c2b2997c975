"""Check the shape of a config, and the sections that no class of ours checks for itself."""

from __future__ import annotations

from collections.abc import Mapping

from harness.config.other_frameworks import refuse_foreign
from harness.config.suggestions import unknown_key
from harness.errors import InputError, check_bool, check_choice, check_float
from harness.schedules.fields import numeric_fields
from harness.store.schema import Config

SWEEP_DEFAULTS = {
    "share_prefixes": True,
    "rank_by": "last",
    "tune": None,
    "halving": None,
    "pilots": None,
}

_OBJECT_SECTIONS = ("scheduler", "optimizer", "model", "data", "task")
"""Each of these describes one object, by its `_target_`."""


def check_sections(config: Config) -> None:
    """Refuse a config that lacks a section, or is written for another project."""
    for key in _OBJECT_SECTIONS:
        if isinstance(config.get(key), Mapping):
            refuse_foreign(key, config[key])
    if isinstance(config.get("model"), Mapping) and "_target_" not in config["model"]:
        raise InputError(
            "model",
            "names no class in _target_. If harness.fit began this run, call it again to "
            "continue, or harness.load_model(folder, into=model) for the weights",
        )
    for key in ("trainer", *_OBJECT_SECTIONS, "hooks", "sweep"):
        if not isinstance(config.get(key), Mapping):
            raise InputError(key, f"must be a mapping of settings, not {config.get(key)!r}")
    _check_sweep(config["sweep"])


def optimizer_numbers(section: Config) -> dict[str, float]:
    """Return the optimizer's numeric settings, checked here so that a refusal names the key."""
    for key in ("lr", "momentum", "weight_decay", "eps"):
        if section.get(key) is not None:
            check_float(f"optimizer.{key}", section[key])
    if section.get("layer_decay") is not None:
        check_float("optimizer.layer_decay", section["layer_decay"], 1e-6, 1)
    betas = section.get("betas")
    if betas is not None:
        if not isinstance(betas, list) or len(betas) < 2:
            raise InputError("optimizer.betas", f"must be a list such as [0.9,0.999], not {betas}")
        for beta in betas:
            check_float("optimizer.betas", beta, 0, 1)
    if section.get("decay_norms_and_biases") is not None:
        check_bool("optimizer.decay_norms_and_biases", section["decay_norms_and_biases"])
    if not isinstance(section.get("head"), str | list | None):
        raise InputError("optimizer.head", "must be a name or a pattern, or a list of those")
    return numeric_fields({**section, "layer_decay": None, "head": None})  # no schedule sets these


def _check_sweep(section: Config) -> None:
    for key in section:
        if key not in SWEEP_DEFAULTS:
            raise unknown_key(f"sweep.{key}", [f"sweep.{known}" for known in SWEEP_DEFAULTS])
    check_bool("sweep.share_prefixes", section.get("share_prefixes"))
    if section.get("halving") is not None:
        check_float("sweep.halving", section["halving"], 1, strict=True)
    check_choice("sweep.rank_by", section.get("rank_by"), ("last", "best"))
