"""Find the secrets in a plain config, and leave them out of what is stored, sent or compared.

In a plain config, a secret is still in OmegaConf's syntax, such as `${oc.env:HF_TOKEN}`. Every
other value is resolved. `harness.config.secrets` fills the secrets in as an object is built.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, cast

from harness.redaction import URL_PASSWORD, WITHHELD, is_secret, remember, without_held_references
from harness.store.schema import Config
from harness.store.settings import leaves, map_leaves

# As in `${my_key}` or `Bearer ${..my_key}`. The groups are the leading dots and the key.
_REFERENCE_TO_A_KEY = re.compile(r"(?:\w+ )?\$\{(\.*)([\w.-]*[^\W_])\}")


def secret_keys(config: Mapping[str, Any]) -> set[str]:
    """Return the dotted keys of a config's secrets, and of the settings that those stand for."""
    texts = {key: value for key, value in leaves(config) if isinstance(value, str)}
    pending = [key for key, value in texts.items() if is_secret(key, value)]
    keys = set(pending)
    while pending:
        key = pending.pop()
        target = _referred_key(key, texts[key])
        if target in texts and target not in keys:
            keys.add(target)
            pending.append(target)
    return keys


def unresolved_keys(config: Mapping[str, Any]) -> set[str]:
    """Return the keys whose values are left unresolved: secrets, and URLs that have a password."""
    keys = secret_keys(config)
    for key, value in leaves(config):
        if isinstance(value, str) and URL_PASSWORD.search(value):
            keys.add(key)
    return keys


def withhold_secrets(config: Config) -> Config:
    """Return a config as it may be stored or sent: with references, and no literal secret."""
    secrets = secret_keys(config)

    def withhold(key: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if key in secrets and value and "${" not in value:
            remember(value)
            return WITHHELD
        return without_held_references(URL_PASSWORD.sub(_withhold_password, value))

    return cast(Config, map_leaves(config, withhold))


def without_secrets(config: Mapping[str, Any]) -> Config:
    """Return a config as it is compared: each secret is null, and URLs lose their passwords."""
    secrets = secret_keys(config)

    def blank(key: str, value: Any) -> Any:
        if key in secrets:
            return None
        if isinstance(value, str):
            return URL_PASSWORD.sub(rf"\1{WITHHELD}", value)
        return value

    return cast(Config, map_leaves(config, blank))


def _withhold_password(match: re.Match[str]) -> str:
    lead, password = match.groups()
    if "${" in password:
        return match[0]
    remember(password)
    return lead + WITHHELD


def _referred_key(key: str, value: str) -> str:
    """Return the key that the value under `key` refers to, or nothing if it is no reference."""
    match = _REFERENCE_TO_A_KEY.fullmatch(value)
    if not match:
        return ""
    dots, target = match.groups()
    start = key.split(".")[: -len(dots)] if dots else []  # each dot goes up a level
    return ".".join([*start, target])
