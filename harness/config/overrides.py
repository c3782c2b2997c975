"""These functions read, quote and sort `key=value` overrides as people type them."""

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

# The values of these keys are text, even if they look like a number, a list or a function call.
_TEXT_KEY = re.compile(
    r"(\.path|\.file|\.dir|init_from|\.step_rules|data\.val_path|data\.extra_val\.\w+)$"
)
_VALID_KEY = re.compile(r"[+~]{0,2}[\w./@-]+", re.ASCII)
# A value that starts like this was meant as a list, a mapping, a quoted string or a function call.
_STRUCTURED_VALUE = re.compile(r"""[\[{'"]|\w+\(""")
_NEEDS_NO_QUOTES = re.compile(r"[A-Za-z/][\w./-]*", re.ASCII)


def quote(text: str) -> str:
    """Return text in the single quotes of Hydra's override grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def escape_interpolations(text: str) -> str:
    """Return text with each `${` escaped, so that OmegaConf takes it literally."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def raw_overrides(node: object) -> list[str]:
    """Return a list under `hydra.overrides` as it was typed.

    Iterating over the node itself would fill in the overrides' interpolations.
    """
    return cast(list[str], OmegaConf.to_container(node))


def key_of(override: str) -> str:
    """Return an override's key, without any leading `+` or `~`."""
    return override.partition("=")[0].lstrip("+~")


def is_hydra_key(key: str) -> bool:
    """Return whether a key is one of Hydra's own, such as `hydra.run.dir` or `hydra/launcher`."""
    return re.match(r"hydra\b", key) is not None


def split_hydra_overrides(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the overrides of the run, and those of Hydra itself."""
    hydra_overrides = [override for override in overrides if is_hydra_key(key_of(override))]
    run_overrides = [override for override in overrides if override not in hydra_overrides]
    return run_overrides, hydra_overrides


def varying_overrides(points: Sequence[Sequence[str]]) -> list[list[str]]:
    """Return each point of a grid without the overrides that all points have."""
    common = set(points[0]).intersection(*points)
    varying = []
    for point in points:
        varying.append([override for override in point if override not in common])
    return varying


def parse(overrides: Iterable[str]) -> list[Override]:
    """Parse overrides with Hydra's grammar."""
    return OverridesParser.create().parse_overrides(list(overrides))


def normalized(overrides: Iterable[str], sweeping: bool) -> list[str]:
    """Return typed overrides, with quotes added where Hydra's grammar would misread a value.

    A key that is set twice is refused. When `sweeping`, commas separate values.
    """
    by_key: dict[str, str] = {}
    for override in overrides:
        if "=" not in override and not override.startswith("~"):
            cause = "is neither a command nor an override, key=value. See --help"
            raise InputError(override, cause)
        key = key_of(override)
        if key in by_key:
            adds_another_hook = key == "hooks" and override.startswith("+")
            if not adds_another_hook:
                raise InputError(key, f"is set twice: {by_key[key]} and {override}")
            key = override
        by_key[key] = _quote_if_needed(override, sweeping)
    return list(by_key.values())


def refuse_sweeps(overrides: list[str], advice: str = "this command takes one value") -> None:
    """Refuse an override that lists several values, such as `seed=0,1`."""
    for override in parse(overrides):
        if override.is_sweep_override():
            cause = f"lists several values: {advice}. A list is written [a,b]"
            raise InputError(override.input_line, cause)


def refuse_wrong_folder_key(overrides: list[str], sweeping: bool) -> None:
    """Refuse `hydra.run.dir` alone for a sweep, and `hydra.sweep.dir` alone for a single run."""
    kind = "sweep" if sweeping else "run"
    right_key = f"hydra.{kind}.dir"
    wrong_key = "hydra.run.dir" if sweeping else "hydra.sweep.dir"
    keys = set(map(key_of, overrides))
    if wrong_key in keys and right_key not in keys:
        raise InputError(wrong_key, f"has no effect on a {kind}: set {right_key}")


def _quote_if_needed(override: str, sweeping: bool) -> str:
    key, _, value = override.partition("=")
    if _longest_run_of_opening_brackets(value) > MAX_DEPTH:
        raise InputError(key, f"nests deeper than the limit of {MAX_DEPTH}")
    if not _is_unquoted_text(key, value):
        try:
            parse([override])
            return override
        except HydraException as error:
            # Quotes would mend plain text, but would only hide any other mistake.
            if not _VALID_KEY.fullmatch(key) or _STRUCTURED_VALUE.match(value):
                cause = f"can't be read: {str(error).splitlines()[0]}"
                raise InputError(override, cause) from error
    commas_separate_values = sweeping and not key.endswith((".step_rules", ".dir"))
    parts = value.split(",") if commas_separate_values else [value]
    quoted_parts = [part if _NEEDS_NO_QUOTES.fullmatch(part) else quote(part) for part in parts]
    return f"{key}={','.join(quoted_parts)}"


def _longest_run_of_opening_brackets(value: str) -> int:
    brackets = re.sub(r"[^\[\]{}]", "", value)
    return max(len(run) for run in re.split(r"[\]}]", brackets))


def _is_unquoted_text(key: str, value: str) -> bool:
    if not _TEXT_KEY.search(key) or value in ("", "null") or value.startswith(("'", '"')):
        return False
    # An extra validation set is either a path or a mapping of settings.
    return not (".extra_val." in key and value.startswith("{"))
