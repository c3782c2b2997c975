"""Take literal secrets out of Hydra's overrides and configs, and fill secrets in for use."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

from hydra.core.override_parser.types import ChoiceSweep, Quote, QuotedString, Transformer
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from harness.config.hydra_references import as_own_hydra_keys
from harness.config.limits import check_interpolations
from harness.config.overrides import escape_interpolations, key_of, parse
from harness.errors import FullKeyError, check_choice
from harness.redaction import (
    URL_PASSWORD,
    WITHHELD,
    hold,
    is_secret,
    is_secret_key,
    redact_argument,
    remember,
    remember_variable,
    without_held_references,
)
from harness.store.schema import Config
from harness.store.secrets import secret_keys, unresolved_keys
from harness.store.settings import leaves, map_leaves

_INTERPOLATION = re.compile(r"(?<!\\)\$\{")
_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)")
_LITERAL_DEFAULT = re.compile(r"""(\$\{oc\.env:\w+,\s*)['"]?([^${}'"]+)['"]?(?=\})""")
_MENTION = re.compile(r"\$\{secret:([^}]+)\}")
_NAME = re.compile(r"[\w.-]+(?=\s*[:=])")
_STAND_IN = "a-secret-stood-here"


def mention(key: str) -> str:
    """Return what stands for the secret under `key`, in another setting that is made from it."""
    return f"${{secret:{key}}}"


def hide_literals(text: str, is_secret_as_a_whole: bool) -> str:
    """Return a setting with a reference in place of each literal secret in it."""
    _remember_variables(text, is_secret_as_a_whole)
    if not is_secret_as_a_whole:
        return URL_PASSWORD.sub(_hide_second_group, text)
    if _INTERPOLATION.search(text):
        return _LITERAL_DEFAULT.sub(_hide_second_group, text)
    if text in ("", WITHHELD):
        return text
    return hold(text.replace("\\${", "${"))


def hide_in_config(config: Config) -> Config:
    """Return a plain config with a reference in place of each literal secret."""
    secrets = secret_keys(config)

    def hide(key: str, value: Any) -> Any:
        return hide_literals(value, key in secrets) if isinstance(value, str) else value

    return cast(Config, map_leaves(config, hide))


def hide_in_composed(composed: DictConfig) -> set[str]:
    """Do the same to Hydra's config, in place. Returns the keys of its secrets."""
    plain = cast(Config, OmegaConf.to_container(composed))
    for record in ("overrides", "runtime"):  # these hold no settings
        plain.get("hydra", {}).pop(record, None)
    _copy_changes(plain, hide_in_config(plain), composed)
    return secret_keys(plain)


def hide_in_override(override: str, known_keys: Collection[str] = ()) -> str:
    """Return an override with a reference in place of each literal secret.

    `known_keys` are secrets whatever their names.
    """
    return _rewrite_secrets(override, known_keys, hide_literals)


def withhold_in_override(override: str, known_keys: Collection[str] = ()) -> str:
    """Return an override as it may be stored or printed."""
    return without_held_references(hide_in_override(override, known_keys))


def sets_a_secret(override: str, known_keys: Collection[str] = ()) -> bool:
    """Return whether an override gives a secret, as a literal or by a reference."""

    def mark(text: str, is_secret_as_a_whole: bool) -> str:
        return f"{text}." if is_secret_as_a_whole or URL_PASSWORD.search(text) else text

    return _rewrite_secrets(override, known_keys, mark) != override


def refers_to_a_secret(override: str, composed: DictConfig) -> bool:
    """Return whether an override's interpolations may lead to a secret of Hydra's config."""
    if not _INTERPOLATION.search(override):
        return False
    plain = cast(Config, OmegaConf.to_container(composed))
    stand_ins = dict.fromkeys(unresolved_keys(plain), _STAND_IN)
    if not stand_ins:
        return False

    def stand_in(key: str, value: Any) -> Any:
        return stand_ins.get(key, as_own_hydra_keys(value) if isinstance(value, str) else value)

    plain = map_leaves(plain | {"_override": override}, stand_in)
    check_interpolations(plain)
    try:
        node = OmegaConf.create(plain)
        return _STAND_IN in node["_override"]
    except OmegaConfBaseException:  # it may be filled in later, with anything
        return True


def reveal_secrets(config: Config, section: str) -> Any:
    """Return one section of a plain config with its secrets filled in, or refuse a missing one."""
    unresolved = unresolved_keys(config)
    values = dict(leaves(config))
    keys = []
    for key, value in leaves(config[section], section):
        if key in unresolved or _MENTION.search(str(value)):
            keys.append(key)
    if not keys:
        return config[section]

    def as_interpolation(key: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if key in unresolved:
            return _MENTION.sub(r"${\1}", value)
        parts = _MENTION.split(value)  # the odd ones are keys
        parts[::2] = map(escape_interpolations, parts[::2])
        parts[1::2] = [f"${{{mentioned}}}" for mentioned in parts[1::2]]
        return "".join(parts)

    for key in secret_keys(config):
        _remember_variables(values[key], is_secret_as_a_whole=True)
    node = OmegaConf.create(map_leaves(config, as_interpolation))
    try:
        revealed = OmegaConf.to_container(node[section], resolve=True)
    except OmegaConfBaseException as error:
        if "Missing" in f"{type(error).__name__} {error}":
            withheld = [key for key in values if key in unresolved and WITHHELD in values[key]]
            raise _withheld_error(next(iter(withheld), str(error.full_key))) from error
        failed_value = str(values.get(str(error.full_key)))
        if without_held_references(failed_value) != failed_value:  # as in a `.hydra` folder
            raise _withheld_error(str(error.full_key)) from error
        raise FullKeyError(error.full_key, str(error).partition("\n")[0]) from error

    for key, value in leaves(revealed, section):
        if key not in unresolved or not isinstance(value, str):
            continue
        passwords = [password for _, password in URL_PASSWORD.findall(value)]
        if WITHHELD in (value, *passwords):
            raise _withheld_error(key)
        for secret in passwords or [value]:
            remember(secret)
    return revealed


def with_secrets(config: Config, secrets: Mapping[str, str]) -> Config:
    """Return a stored config with these values for its secrets, which are given by dotted key."""
    keys = unresolved_keys(config)
    for key in secrets:
        check_choice("secrets", key, keys)
    references = {key: hold(value) for key, value in secrets.items()}
    return cast(Config, map_leaves(config, references.get))


def check_secrets(config: Config) -> None:
    """Refuse a config unless each of its secrets can be filled in."""
    for section in sorted({key.partition(".")[0] for key in unresolved_keys(config)}):
        if isinstance(config.get(section), dict):
            reveal_secrets(config, section)


def check_hydras_secrets(composed: DictConfig) -> None:
    """Refuse a stored sweep whose launcher or callbacks lack a secret that they were given."""
    plain = cast(Config, OmegaConf.to_container(composed))
    for key, value in leaves(plain["hydra"], "hydra"):
        if value == WITHHELD and is_secret_key(key):
            raise _withheld_error(key)


def _withheld_error(key: str) -> FullKeyError:
    return FullKeyError(key, f"is a secret, and those are not stored. Give it again, as {key}=...")


def _remember_variables(text: str, is_secret_as_a_whole: bool) -> None:
    """Note the environment variables that a secret, or the password in a URL, is read from."""
    parts = [text]
    if not is_secret_as_a_whole:
        parts = [password for _, password in URL_PASSWORD.findall(text)]
    for part in parts:
        for name in _VARIABLE.findall(part):
            remember_variable(name)


def _hide_second_group(match: re.Match[str]) -> str:
    lead, value = match.groups()
    if "${" in value or value in ("null", WITHHELD):
        return match[0]
    return lead + hold(value)


def _copy_changes(old: Any, new: Any, node: Any) -> None:
    """Set in a node of Hydra's each value in which the plain `new` differs from `old`."""
    names = range(len(old)) if isinstance(old, list) else old
    for name in names:
        if isinstance(old[name], str) and old[name] != new[name]:
            with read_write(node):
                node[name] = new[name]
        elif isinstance(old[name], dict | list) and old[name] != new[name]:
            _copy_changes(old[name], new[name], node[name])


def _rewrite_secrets(
    override: str, known_keys: Collection[str], rewrite: Callable[[str, bool], str]
) -> str:
    """Return an override with `rewrite(text, whether it is a secret)` for each string in it."""
    names = _NAME.findall(override)
    may_have_one = "://" in override or any(map(is_secret_key, names))
    if not (may_have_one or key_of(override) in known_keys):
        return override  # most are spared the parser, which is slow
    try:
        (parsed,) = parse([override])
    except HydraException:
        return redact_argument(override)

    def rewrite_leaf(key: str, value: Any) -> Any:
        text = value.text if isinstance(value, QuotedString) else value
        if not isinstance(text, str):
            return value
        rewritten = rewrite(text, key in known_keys or is_secret(key, text))
        return value if rewritten == text else QuotedString(rewritten, Quote.single)

    typed = parsed._value
    choices = typed.list if isinstance(typed, ChoiceSweep) else [typed]
    rewritten_choices = [map_leaves(choice, rewrite_leaf, key_of(override)) for choice in choices]
    if rewritten_choices == choices:
        return override
    values = ",".join(map(Transformer.str, rewritten_choices))
    return f"{parsed.get_key_element()}={values}"
