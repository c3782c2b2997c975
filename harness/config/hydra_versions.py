"""These functions do the same on Hydra 1.3 and on 1.4, which brings OmegaConf 2.4."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import hydra
import hydra.utils
import hydra.version
from omegaconf import OmegaConf

_IS_HYDRA_1_3 = hydra.__version__.startswith("1.3.")


def use_current_defaults() -> None:
    """Keep Hydra 1.3 from behaving like 1.1, which it does unless it is told otherwise."""
    if _IS_HYDRA_1_3:
        hydra.version.setbase("1.3")


def register_resolver(name: str, resolver: Callable[..., Any]) -> None:
    """Make `${name:...}` call `resolver`, in place of any earlier one of that name."""
    if _IS_HYDRA_1_3:
        OmegaConf.register_new_resolver(name, resolver, replace=True)
    else:
        OmegaConf.register_resolver(name, resolver, replace=True)  # type: ignore[call-arg]


def allow_targets(names: Iterable[str]) -> AbstractContextManager[object]:
    """Return a context in which Hydra may instantiate these `_target_`s.

    Hydra 1.4 asks for such a list. Whose code may run has been settled by then, in store/trust.py.
    """
    if _IS_HYDRA_1_3:
        return nullcontext()
    return hydra.utils.execution_whitelist(list(names))  # type: ignore[attr-defined,no-any-return]
