"""Tell a secret from other settings, and keep its value out of any text that leaves the process.

A secret that the user gives as a literal is moved into an environment variable, and the config
refers to that. So neither Hydra nor a launcher ever has it, and child processes inherit it.
"""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

WITHHELD = "???"
"""This stands for a secret in files and messages. To Hydra it is a value that must be given."""

URL_PASSWORD = re.compile(r"(\w://[^/\s:@]*:)([^/\s@]+)(?=@)")
"""The first group is what leads up to the password in a URL, and the second is the password."""

_VARIABLE_PREFIX = "HARNESS_SECRET_"
_REFERENCE = rf"\$\{{oc\.env:{_VARIABLE_PREFIX}\w+\}}"
_HELD_LITERAL = re.compile(f"'{_REFERENCE}'|{_REFERENCE}")

# A key's name is that of a secret if it ends in one of these words.
_SECRET_WORD = re.compile(
    r"(password|passwd|passphrase|pwd|secret|credential|authorization|apikey|accesskey|secretkey"
    r"|authtoken|accesstoken|apitoken|hftoken)s?"
)
# Most names that end in `key` are those of a dict's items, so only these kinds count.
_KINDS_OF_SECRET_KEY = re.compile(
    r"api|secret|access|private|auth|license|licence|account|subscription|client|app|service"
    r"|master|encryption|signing|ssh|aws|hf|hub|wandb|comet|neptune|openai|anthropic"
)
# A name that ends in `token` is a secret's, unless it is one of a vocabulary's tokens.
_KINDS_OF_VOCABULARY_TOKEN = re.compile(
    r"pad|padding|bos|eos|sos|eot|eod|eom|eop|unk|unknown|oov|sep|separator|cls|class|mask|blank"
    r"|start|begin|end|stop|first|last|next|new|prefix|suffix|middle|special|added|extra|sentinel"
    r"|placeholder|initializer|instance|modifier|trigger|concept|delimiter|newline|space|null|empty"
    r"|image|img|video|audio|vision|boi|eoi|patch|reg|register|lang|language|task|label|target"
    r"|prompt|response|answer|assistant|system|think|yes|no|true|false|positive|negative|per"
)
_SECTIONS_OF_SECRETS = ("secrets", "credentials", "api_keys")
_VOCABULARY_TOKEN = re.compile(r"<.*>|\[.*\]")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# This finds each `name=value` and `name:value`, also where one lies inside another.
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?=([\w.-]+)\s*[:=]\s*('[^']*'|"[^"]*"|[^,}\]]*))""")
_MIN_REDACTED_LENGTH = 6  # shorter text would be found in words and numbers by chance

_known_values: set[str] = set()
_variables: dict[str, str] = {}
"""The environment variables that this process knows to hold secrets, with their values."""


@cache  # a sweep asks about every key of every job
def is_secret_key(key: str) -> bool:
    """Return whether a dotted key is named like `hf_token`, `api_key` or `password`."""
    names = [name for name in key.split(".") if not name.isdigit()]
    if not names or (names[-1].startswith("_") and names[-1].endswith("_")):  # as `_target_` does
        return False
    if any(name.lower() in _SECTIONS_OF_SECRETS for name in names):
        return True
    *_, kind, last_word = ["", "", *map(str.lower, _WORD.findall(names[-1]))]
    if last_word == "token":
        return not _KINDS_OF_VOCABULARY_TOKEN.fullmatch(kind)
    if last_word == "key":
        return bool(_KINDS_OF_SECRET_KEY.fullmatch(kind))
    return bool(_SECRET_WORD.fullmatch(last_word))


def is_secret(key: str, value: object) -> bool:
    """Return whether a setting is a secret: a string under such a key, but not one like `<s>`."""
    if not isinstance(value, str) or not is_secret_key(key):
        return False
    return not (key.lower().endswith("token") and _VOCABULARY_TOKEN.fullmatch(value))


def remember(value: str) -> None:
    """Have `redact` remove this value from now on."""
    if len(value) >= _MIN_REDACTED_LENGTH:
        _known_values.update([value, repr(value)[1:-1]])


def remember_variable(name: str) -> None:
    """Note that an environment variable, if it is set, holds a secret."""
    if name in os.environ:
        _variables[name] = os.environ[name]
        remember(os.environ[name])


def remember_typed_secrets(arguments: Iterable[str]) -> None:
    """Note the secrets on a command line, before a refusal can quote it. It need not be valid."""
    for argument in arguments:
        for value in _typed_secrets(argument):
            remember(value)


def hold(value: str) -> str:
    """Move a secret into this process's environment, and return a reference to it for a config.

    The variable's name is random, so that a later process can't take another secret for this one.
    """
    name = f"{_VARIABLE_PREFIX}{secrets.token_hex(4).upper()}"
    for earlier_name, earlier_value in _variables.items():
        if earlier_value == value and earlier_name.startswith(_VARIABLE_PREFIX):
            name = earlier_name
    os.environ[name] = value
    remember_variable(name)
    return f"${{oc.env:{name}}}"


def redact(text: str) -> str:
    """Return text with `WITHHELD` for each known secret, and each reference that `hold` gave."""
    for value in sorted(_known_values, key=len, reverse=True):
        text = text.replace(value, WITHHELD)
    return without_held_references(text)


def without_held_references(text: str) -> str:
    """Return text with `WITHHELD` for each reference that `hold` gave. It dies with the process."""
    return _HELD_LITERAL.sub(WITHHELD, text)


def redact_argument(argument: str) -> str:
    """Return a command-line argument without its secrets, however short they are."""
    for value in _typed_secrets(argument):
        argument = argument.replace(value, WITHHELD)
    return redact(argument)


class SecretCarrier:
    """Unpickling this sets the secret environment variables of the process that pickled it.

    It is for a worker that inherits no environment. It must never be pickled into a file.
    """

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _receive, (dict(_variables),)


def _receive(variables: Mapping[str, str]) -> SecretCarrier:
    os.environ.update(variables)
    for name in variables:
        remember_variable(name)
    return SecretCarrier()


def _typed_secrets(argument: str) -> Iterator[str]:
    values = [password for _, password in URL_PASSWORD.findall(argument)]
    for name, typed_value in _ASSIGNMENT.findall(argument):
        value = typed_value.strip("'\"")
        # `secrets=production` chooses an option, and what `{` opens has names of its own.
        if is_secret(name, value) and name not in _SECTIONS_OF_SECRETS:
            values.append(value)
    for value in values:
        if value not in ("", "null", "true", "false") and "{" not in value:
            yield value
