"""From Hydra's composed config to the plain dict that a run stores."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from harness.config.instantiate import mark_reporters
from harness.config.limits import check_interpolations
from harness.config.overrides import literal
from harness.config.spellings import unknown_key
from harness.errors import InputError
from harness.store.schema import Config
from harness.store.settings import flatten, is_location

_SECTIONS = (
    "seed",
    "init_from",
    "trainer",
    "scheduler",
    "optimizer",
    "model",
    "data",
    "task",
    "hooks",
    "sweep",
)


def resolved(composed: DictConfig, known: Iterable[str] = (), to_run: bool = True) -> Config:
    """With interpolations filled in and paths made absolute.

    A top-level key that is not ours, nor `known`, must be used by an interpolation. Only a
    config that is `to_run` has its hooks imported.
    """
    written = cast(Config, OmegaConf.to_container(composed))
    written.pop("hydra", None)
    check_interpolations(written)
    task = OmegaConf.create(written)
    for key in written.keys() - {*_SECTIONS, *known}:
        if not re.search(rf"\$\{{[^}}]*\b{re.escape(str(key))}\b", str(written)):
            raise unknown_key(
                str(key), [name for name, _ in flatten(written) if name.split(".")[0] in _SECTIONS]
            )
    try:
        config = cast(Config, OmegaConf.to_container(task, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise InputError(error.full_key, "is required") from error
    except OmegaConfBaseException as error:
        raise InputError(error.full_key, str(error).partition("\n")[0]) from error
    if to_run:
        mark_reporters(config)
    return cast(Config, _mapped(config, "", _absolute))


def editable(config: Config) -> DictConfig:
    """A stored config, ready for overrides."""
    node = OmegaConf.create(
        _mapped(config, "", lambda key, v: literal(v) if isinstance(v, str) else v)
    )
    OmegaConf.set_struct(node, True)
    return cast(DictConfig, node)


def _absolute(key: str, value: Any) -> Any:
    """So that a run resumed from another directory finds the same files."""
    return (
        str(Path(str(value)).expanduser().absolute())
        if is_location(key) and value is not None
        else value
    )


def _mapped(node: Any, key: str, change: Any) -> Any:
    if isinstance(node, dict):
        return {k: _mapped(v, f"{key}.{k}" if key else str(k), change) for k, v in node.items()}
    if isinstance(node, list):
        return [_mapped(item, f"{key}.{i}", change) for i, item in enumerate(node)]
    return change(key, node)
