"""These functions deal with `${hydra:...}`, by which a config reads Hydra's own settings."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NoReturn

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from harness.config.hydra_versions import register_resolver
from harness.config.overrides import key_of
from harness.errors import InputError

_REFERENCE = re.compile(r"\$\{\s*hydra\s*:\s*")
_SET_AT_LAUNCH = ("job.num", "job.id", "runtime.output_dir")


def refers_to_hydra(config: DictConfig) -> bool:
    """Return whether any value of a config has a `${hydra:...}` in it."""
    return _REFERENCE.search(str(config)) is not None


def refuse_hydra_references(overrides: Iterable[str]) -> None:
    """Refuse a `${hydra:...}` in the overrides of a stored config, which has no `hydra` node."""
    for override in overrides:
        if _REFERENCE.search(override):
            cause = "can't read ${hydra:...} in a run that is already stored. Give the value itself"
            raise InputError(key_of(override), cause)


def as_own_hydra_keys(text: str) -> str:
    """Return text with `${hydra.KEY}` for each `${hydra:KEY}`.

    It then reads the config that it is in, and not whichever one Hydra was last given.
    """
    return _REFERENCE.sub("${hydra.", text)


def refuse_launch_values(config: DictConfig) -> None:
    """Make it an error for a job's config to read what Hydra sets only as it launches the job.

    Such a value would otherwise be taken for null.
    """
    register_resolver("set_at_launch", _refuse)
    for key in _SET_AT_LAUNCH:
        OmegaConf.update(config.hydra, key, "${set_at_launch:}")


def _refuse() -> NoReturn:
    raise InterpolationResolutionError(
        "has no value in a sweep, whose jobs are named by a hash of their config. "
        "To tell jobs apart, use a swept key or hydra.job.override_dirname"
    )
