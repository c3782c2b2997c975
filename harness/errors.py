"""The errors that users see, and the checks of input that raise them.

Each `check_*` function takes the name of a setting and its value. It returns the value, or raises
an `InputError` that names the setting.
"""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from numbers import Real
from typing import Any, TypeVar, cast

from harness.redaction import redact

T = TypeVar("T")

# A bound stands in for `math.isfinite`, which raises on an int that is too large for a float.
_LARGEST_NUMBER = 1e300
_MIN_SIMILARITY = 0.7  # of a suggestion to the word that was typed, from 0 to 1
_MIN_FRAGMENT_LENGTH = 3  # a shorter word is a part of too many options to single one out


class InputError(ValueError):
    """The error for a setting, an argument or a file that is refused.

    `key` names what was refused, and `cause` says what is wrong with it.

    >>> try:
    ...     harness.train("data.batch_size=0")
    ... except harness.InputError as error:
    ...     print(error.key)
    data.batch_size
    """

    def __init__(self, key: object, cause: str) -> None:
        super().__init__(key, cause)
        self.key = str(key)
        self.cause = cause

    def __str__(self) -> str:
        return redact(f"{self.key}: {self.cause}" if self.key else self.cause)


class FullKeyError(InputError):
    """An `InputError` whose key is already complete, so `prefix_keys` leaves it alone."""


class RunError(RuntimeError):
    """A run failed for a reason that the message explains in full, such as a full disk."""


@contextmanager
def prefix_keys(prefix: str) -> Iterator[None]:
    """Put `prefix` before the key of any `InputError` that is raised inside the block.

    An object knows its own keys, but not where it is in a config. A schedule refuses `gamma`, and
    `prefix_keys("scheduler")` around it makes that `scheduler.gamma`.
    """
    try:
        yield
    except InputError as error:
        if not isinstance(error, FullKeyError):
            error.key = f"{prefix}.{error.key}" if error.key else prefix
            error.args = (error.key, error.cause)  # a pickled exception is rebuilt from `args`
        raise


@contextmanager
def as_input_error(key: str) -> Iterator[None]:
    """Report whatever a user's code raises while it is being set up as bad input under `key`."""
    with prefix_keys(key):
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            raise InputError("", describe_error(error)) from error


def describe_error(error: BaseException) -> str:
    """Return the message of one of our errors, or any other's type and message on one line."""
    if isinstance(error, InputError | RunError):
        return redact(str(error))
    message = " ".join(redact(str(error)).split())
    return f"{type(error).__name__}: {message}"


def check_float(
    key: str, value: Any, low: float = 0, high: float = math.inf, *, strict: bool = False
) -> float:
    """Require a finite number from `low` to `high`. With `strict`, the two ends are refused."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and -_LARGEST_NUMBER < cast(float, value) < _LARGEST_NUMBER):
        shown = f"the text {value!r}" if isinstance(value, str) else repr(value)
        raise InputError(key, f"must be a finite number, not {shown}")
    number = float(value)
    if number < low or (strict and number == low):
        relation = "above" if strict else "at least"
        raise InputError(key, f"must be {relation} {low:g}, not {value}")
    if number > high or (strict and number == high):
        relation = "below" if strict else "at most"
        raise InputError(key, f"must be {relation} {high:g}, not {value}")
    return number


def check_int(key: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """Require a whole number from `low` to `high`. It may be written as a float, such as 1e4."""
    if not check_float(key, value, low, high).is_integer():
        raise InputError(key, f"must be a whole number, not {value}")
    return int(value)


def check_bool(key: str, value: Any) -> bool:
    """Require True or False. Numbers and text are refused."""
    if not isinstance(value, bool):
        raise InputError(key, f"must be true or false, not {value!r}")
    return value


def check_type(key: str, value: object, kind: type[T], example: str = "") -> T:
    """Require an instance of `kind`. A refusal shows `example`, if given, in place of its name."""
    if not isinstance(value, kind):
        expected = f"like {example}" if example else f"a {kind.__name__}"
        actual = "a class: call it" if isinstance(value, type) else f"a {type(value).__name__}"
        raise InputError(key, f"must be {expected}, and is {actual}")
    return value


def check_list(key: str, value: Any) -> Sequence[Any]:
    """Require a list or a tuple that is not empty."""
    if not isinstance(value, list | tuple) or not value:
        raise InputError(key, f"must be a list with at least one item, not {value!r}")
    return value


def check_choice(key: str, value: Any, options: Iterable[str]) -> str:
    """Require one of `options`, in any letter case, and return it as `options` spells it."""
    options = list(options)
    typed = str(value).strip().lower()
    for option in options:
        if typed == option.lower():
            return option
    raise InputError(key, f"{value!r} is unknown. {suggest(str(value), options)}")


def check_name(key: str, value: Any, names: Iterable[str]) -> str:
    """Require one of `names`, such as config keys or metrics, in which letter case matters."""
    names = list(names)
    if value not in names:
        raise InputError(key, f"{value!r} is unknown. {suggest(str(value), names)}")
    return str(value)


def require_extra(key: str, module: str, extra: str) -> None:
    """Refuse the setting `key` if `module` is not installed, and name the pip extra that has it.

    The module is not imported, which could take seconds.
    """
    if find_spec(module) is None:
        raise FullKeyError(key, f"needs {module}: pip install 'lr-harness[{extra}]'")


def join_names(names: Iterable[str], most: int = 4) -> str:
    """List at most `most` names for a message, and count the rest: `a, b, c, d and 3 more`."""
    names = list(names)
    listed = ", ".join(names[:most])
    if len(names) > most:
        return f"{listed} and {len(names) - most:,} more"
    return listed


def suggest(word: str, options: Iterable[str]) -> str:
    """Return a sentence that offers the option nearest to `word`, or else lists all of them."""
    by_lowercase = {option.lower(): option for option in options}
    if not by_lowercase:
        return "There are none."
    matches = difflib.get_close_matches(word.lower(), by_lowercase, n=1, cutoff=_MIN_SIMILARITY)
    if not matches and len(word) >= _MIN_FRAGMENT_LENGTH:
        matches = [option for option in by_lowercase if word.lower() in option]
    if matches:
        return f"Did you mean {by_lowercase[matches[0]]}?"
    return f"Choose from: {', '.join(by_lowercase.values())}."
