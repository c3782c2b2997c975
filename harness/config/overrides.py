"""Overrides as people type them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf

from harness.config.limits import MAX_DEPTH
from harness.errors import InputError

_TEXT_KEY = re.compile(
    r"(\.path|\.file|\.dir|init_from|\.step_rules|data\.val_path|data\.extra_val\.\w+)$"
)


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def literal(text: str) -> str:
    """`text`, with nothing in it taken for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def as_typed(overrides: object) -> list[str]:
    """From a list in Hydra's config, which would fill in their interpolations if iterated."""
    return cast(list[str], OmegaConf.to_container(overrides))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_hydras(key: str) -> bool:
    return re.match(r"hydra\b", key) is not None


def split_hydra_overrides(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """The overrides of the run, and those of Hydra itself."""
    hydras = [override for override in overrides if is_hydras(key_of(override))]
    return [override for override in overrides if override not in hydras], hydras


def parse(overrides: Iterable[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(list(overrides))


def normalized(overrides: Iterable[str], sweeping: bool) -> list[str]:
    """Quote what Hydra's grammar would reject, and refuse a key that is set twice."""
    seen: dict[str, str] = {}
    for override in overrides:
        key = key_of(override)
        if "=" not in override and not override.startswith("~"):
            raise InputError(
                override, "is neither a command nor an override, key=value. See --help"
            )
        if key in seen and not (key == "hooks" and override.startswith("+")):
            raise InputError(key, f"is set twice: {seen[key]} and {override}")
        seen[override if key in seen else key] = _readable(override, sweeping)
    return list(seen.values())


def _readable(override: str, sweeping: bool) -> str:
    key, _, value = override.partition("=")
    if max(len(run) for run in re.split(r"[\]}]", re.sub(r"[^\[\]{}]", "", value))) > MAX_DEPTH:
        raise InputError(key, f"nests deeper than the limit of {MAX_DEPTH}")
    # A path is text even if it looks like a number, a list or a function call.
    is_text = (
        _TEXT_KEY.search(key) and value not in ("", "null") and not value.startswith(("'", '"'))
    )
    if not is_text or (".extra_val." in key and value.startswith("{")):
        try:
            parse([override])
            return override
        except HydraException as error:
            if not re.fullmatch(r"[+~]{0,2}[\w./@-]+", key, re.ASCII) or re.match(
                r"""[\[{'"]|\w+\(""", value
            ):
                raise InputError(
                    override, f"can't be read: {str(error).splitlines()[0]}"
                ) from error
    several = sweeping and not key.endswith((".step_rules", ".dir"))
    parts = value.split(",") if several else [value]
    return f"{key}=" + ",".join(
        p if re.fullmatch(r"[A-Za-z/][\w./-]*", p, re.ASCII) else quoted(p) for p in parts
    )
