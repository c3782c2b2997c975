"""The error for refused input, and the checks that raise it."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from numbers import Real
from typing import Any, TypeVar, cast

T = TypeVar("T")


class InputError(ValueError):
    """Refused input: `key` names the setting or file, `cause` says what is wrong with it."""

    def __init__(self, key: object, cause: str) -> None:
        super().__init__(key, cause)
        self.key, self.cause = str(key), cause

    def __str__(self) -> str:
        return f"{self.key}: {self.cause}" if self.key else self.cause


class FullKeyError(InputError):
    """An InputError whose key is already complete, so `within` leaves it alone."""


class RunError(RuntimeError):
    """A failure whose message says all there is to say, such as a full disk."""


@contextmanager
def prefix_keys(prefix: str) -> Iterator[None]:
    """Prefix the keys refused inside: an object knows its own keys, not where it is in a config."""
    try:
        yield
    except InputError as error:
        if not isinstance(error, FullKeyError):
            error.key = f"{prefix}.{error.key}" if error.key else prefix
            error.args = (error.key, error.cause)
        raise


def describe_error(error: BaseException) -> str:
    """One line on any exception."""
    if isinstance(error, InputError | RunError):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def check_float(
    key: str, value: Any, low: float = 0, high: float = math.inf, *, strict: bool = False
) -> float:
    """A finite number from `low` to `high`; `strict` leaves the two ends out."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not -1e300 < cast(float, value) < 1e300
    ):
        text = "the text " if isinstance(value, str) else ""
        raise InputError(key, f"must be a finite number, not {text}{value!r}")
    result = float(value)
    if result < low or (strict and result == low):
        raise InputError(key, f"must be {'above' if strict else 'at least'} {low:g}, not {value}")
    if result > high or (strict and result == high):
        raise InputError(key, f"must be {'below' if strict else 'at most'} {high:g}, not {value}")
    return result


def check_int(key: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    if not check_float(key, value, low, high).is_integer():
        raise InputError(key, f"must be a whole number, not {value}")
    return int(value)


def check_bool(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(key, f"must be true or false, not {value!r}")
    return value


def check_type(key: str, value: object, kind: type[T], example: str = "") -> T:
    if not isinstance(value, kind):
        wanted = f"like {example}" if example else f"a {kind.__name__}"
        given = "a class: call it" if isinstance(value, type) else f"a {type(value).__name__}"
        raise InputError(key, f"must be {wanted}, and is {given}")
    return value


def check_list(key: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple) or not value:
        raise InputError(key, f"must be a list with at least one item, not {value!r}")
    return value


def check_choice(key: str, value: Any, options: Iterable[str]) -> str:
    """One of `options`, in any letter case."""
    options = list(options)
    for option in options:
        if str(value).strip().lower() == option.lower():
            return option
    raise InputError(key, f"{value!r} is unknown. {suggest(str(value), options)}")


def require_extra(key: str, module: str, extra: str) -> None:
    """Refuse an option whose library is not installed, without importing it."""
    if find_spec(module) is None:
        raise FullKeyError(key, f"needs {module}: pip install 'lr-harness[{extra}]'")


def join_names(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence that offers the option nearest to `word`, or else all of them."""
    by_lower = {option.lower(): option for option in options}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.7)
    near = near or [option for option in by_lower if len(word) > 2 and word.lower() in option]
    if near:
        return f"Did you mean {by_lower[near[0]]}?"
    return f"Choose from: {', '.join(by_lower.values())}." if by_lower else "There are none."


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
