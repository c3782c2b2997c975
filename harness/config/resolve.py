"""These functions convert between Hydra's composed config and the plain dict that a run stores."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from harness.config.instantiate import mark_reporting_hooks
from harness.config.limits import check_interpolations
from harness.config.overrides import escape_interpolations
from harness.config.secrets import hide_in_config, mention
from harness.config.suggestions import unknown_key
from harness.data.rows.locations import is_hub_name
from harness.errors import InputError
from harness.logs.locate import joined_paths
from harness.store.schema import Config
from harness.store.secrets import unresolved_keys
from harness.store.settings import flatten, is_location, is_rates_file, leaves, map_leaves

_TOP_LEVEL_KEYS = (
    "seed",
    "init_from",
    "trainer",
    "scheduler",
    "optimizer",
    "optimizers",
    "model",
    "data",
    "task",
    "hooks",
    "sweep",
)
_SOURCES_OF_ROWS = ("harness.data.Jsonl", "harness.data.Table", "harness.data.TextTable")
"""These also take the name of a data set on the hub as a path."""


def resolve_config(
    composed: DictConfig, extra_keys: Iterable[str] = (), to_run: bool = True
) -> Config:
    """Return a config as a plain dict, with interpolations filled in and paths made absolute.

    Secrets alone stay unresolved, and a literal one becomes a reference.

    The `hydra` node is left out. A top-level key of the user's own must be used by an
    interpolation, or be among `extra_keys`. Only a config that is `to_run` has its hooks imported.
    """
    unresolved = cast(Config, OmegaConf.to_container(composed))
    unresolved.pop("hydra", None)
    check_interpolations(unresolved)
    unresolved = hide_in_config(unresolved)
    keys_of_secrets = unresolved_keys(unresolved)
    secrets = {key: value for key, value in leaves(unresolved) if key in keys_of_secrets}

    def mention_secret(key: str, value: Any) -> Any:
        return escape_interpolations(mention(key)) if key in secrets else value

    node = OmegaConf.create(map_leaves(unresolved, mention_secret))
    _refuse_unused_keys(unresolved, {*_TOP_LEVEL_KEYS, *extra_keys})
    try:
        config = cast(Config, OmegaConf.to_container(node, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise InputError(error.full_key, "is required") from error
    except OmegaConfBaseException as error:
        cause = str(error).partition("\n")[0]
        if error.full_key == "hydra.job.override_dirname" and "RecursionError" in cause:
            cause = (
                "is read by one of the overrides that it is made of. "
                "List that key in hydra.job.config.override_dirname.exclude_keys"
            )
        raise InputError(error.full_key, cause) from error
    config = map_leaves(config, secrets.get)
    config = hide_in_config(config)  # an interpolation may have brought in a URL with a password
    if to_run:
        mark_reporting_hooks(config)
    reads_rows = dict(flatten(config)).get("data._target_") in _SOURCES_OF_ROWS
    return cast(Config, map_leaves(config, partial(_make_path_absolute, reads_rows)))


def to_omegaconf(config: Config) -> DictConfig:
    """Return a stored config as a node that overrides can be applied to."""
    keys_of_secrets = unresolved_keys(config)

    def escape_text(key: str, value: Any) -> Any:
        """Any other value is resolved already, so a `${` in it is plain text."""
        is_text = isinstance(value, str) and key not in keys_of_secrets
        return escape_interpolations(value) if is_text else value

    node = OmegaConf.create(map_leaves(config, escape_text))
    OmegaConf.set_struct(node, True)
    return cast(DictConfig, node)


def _refuse_unused_keys(unresolved: Config, allowed: set[str]) -> None:
    """Refuse a top-level key that nothing would read, since it is probably a misspelling."""
    for key in unresolved:
        if key in allowed:
            continue
        interpolation_of_key = rf"\$\{{[^}}]*\b{re.escape(str(key))}\b"
        if not re.search(interpolation_of_key, str(unresolved)):
            all_keys = [name for name, _ in flatten(unresolved)]
            valid_keys = [name for name in all_keys if name.split(".")[0] in _TOP_LEVEL_KEYS]
            raise unknown_key(str(key), valid_keys)


def _make_path_absolute(reads_rows: bool, key: str, value: Any) -> Any:
    """With absolute paths, a run that is resumed from another directory finds the same files."""
    if reads_rows and key.startswith("data.") and is_hub_name(str(value)):
        return value
    if not is_location(key) or value is None:
        return value
    if is_rates_file(key):
        pieces = joined_paths(str(value))
        if len(pieces) > 1:  # the logs of a resumed run, which are stored as a list
            return [str(piece.absolute()) for piece in pieces]
    return str(Path(str(value)).expanduser().absolute())
