"""Tell whose code a class or a function is: the harness's, a known library's or the user's.

It imports no torch, since a plan is checked before that loads.
"""

from __future__ import annotations

TRUSTED_PACKAGES = ("torch", "transformers", "torchmetrics", "peft", "harness")
"""Their modules keep nothing of a run's state in plain attributes, and do keep bookkeeping."""


def is_defined_in(definition: object, *packages: str) -> bool:
    """Return whether a class or a function comes from a module inside one of these packages."""
    module_name = getattr(definition, "__module__", None)
    if not module_name:  # a method of a built-in type has none
        return False
    return any(module_name.startswith(f"{package}.") for package in packages)


def is_ours(definition: object) -> bool:
    """Return whether a class or a function is the harness's own."""
    return is_defined_in(definition, "harness")


def is_users(value: object) -> bool:
    """Return whether an object's class comes from elsewhere than torch and the like."""
    return not is_defined_in(type(value), *TRUSTED_PACKAGES)
