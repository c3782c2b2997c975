"""Write docs/reference.md from the signatures and docstrings of the public names."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs/reference.md"
PACKAGES = (
    "harness",
    "harness.schedules",
    "harness.data",
    "harness.models",
    "harness.optim",
    "harness.tasks",
    "harness.hooks",
)
LINE_LENGTH = 100

# Classes whose constructors users don't call, so that the page shows no signature.
NOT_BUILT_BY_USERS = (
    "Curve",
    "Engine",
    "Forecast",
    "Frame",
    "Hook",
    "Result",
    "Task",
    "CheckResult",
    "SweepTable",
    "TrainResult",
    "TuneResult",
)

# The methods that are listed under a class. Under `Hook`, all are.
MEMBERS = {
    "Engine": ("stop_early", "gradient_norm", "skip_update", "evaluating", "log_image", "log_text"),
    "Forecast": ("is_apart_from",),
    "Forecaster": ("predict", "optimize"),
    "Schedule": ("define", "bind"),
    "ScheduledLR": ("observe", "set_step", "save", "load"),
    "Task": ("loss", "loss_count", "metrics", "metric_count", "summarize"),
}

# A package's base class, whose arguments are shown once and left out of the other signatures.
BASE_CLASSES = {"harness.schedules": "Schedule"}

NOTES = {
    "harness.schedules": "Every schedule also takes the arguments of `Schedule`.",
    "harness.data": "Each takes the [`data` keys](data.md) of its option.",
}
OPENING = """# Python reference

These are the public names, which [keep working](development.md#what-is-promised) in later releases.
Most arguments are config keys of the same name, and the other pages explain them.
`python -m scripts.reference` writes this page from the docstrings.
"""


def page() -> str:
    """Return the text of docs/reference.md."""
    paragraphs = [OPENING.strip()]
    for package_name in PACKAGES:
        paragraphs += _section(package_name)
    return "\n\n".join(paragraphs) + "\n"


def _section(package_name: str) -> list[str]:
    """Return the paragraphs on a package: its heading, and an entry for each public name."""
    package = import_module(package_name)
    paragraphs = [f"## {package_name}"]
    if package_name in NOTES:
        paragraphs.append(NOTES[package_name])
    base = BASE_CLASSES.get(package_name)
    base_arguments = list(inspect.signature(getattr(package, base)).parameters) if base else []
    for name in sorted(package.__all__, key=str.lower):
        omitted = [] if name == base else base_arguments
        paragraphs += _entry(name, getattr(package, name), omitted)
    return paragraphs


def _entry(name: str, public: Any, omitted: Collection[str]) -> list[str]:
    """Return the paragraphs on a class or function: heading, signature, docstring and methods."""
    paragraphs = [f"### {name}"]
    if name not in NOT_BUILT_BY_USERS:
        signature = _signature(name, public, omitted)
        lines = textwrap.wrap(signature, LINE_LENGTH, subsequent_indent="    ")
        paragraphs.append("\n".join(["```text", *lines, "```"]))
    paragraphs.append(inspect.cleandoc(public.__doc__))
    bullets = [_bullet(method, getattr(public, method)) for method in _method_names(name, public)]
    if bullets:
        paragraphs.append("\n".join(bullets))
    return paragraphs


def _method_names(name: str, public: Any) -> list[str]:
    if name == "Hook":
        return [key for key, value in vars(public).items() if inspect.isfunction(value)]
    return list(MEMBERS.get(name, ()))


def _bullet(name: str, method: Any) -> str:
    """Return a list item with a method's signature, and its docstring on the same line."""
    bullet = f"- `{_signature(name, method)}`"
    if method.__doc__:
        bullet += ": " + " ".join(method.__doc__.split())
    return bullet


def _signature(name: str, function: Any, omitted: Collection[str] = ()) -> str:
    """Return `name(arguments)`, with their defaults and without their types."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name != "self" and parameter.name not in omitted:
            parameters.append(parameter.replace(annotation=parameter.empty))
    return f"{name}{inspect.Signature(parameters)}"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
