"""Write docs/reference.md from the signatures and docstrings of the public names."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs/reference.md"
PACKAGES = ("", ".schedules", ".data", ".models", ".optim", ".tasks", ".hooks")
NOT_BUILT_BY_USERS = ("Curve", "Engine", "Forecast", "Frame", "Result")
MEMBERS = {
    "Engine": ("stop_early", "gradient_norm", "skip_update"),
    "Forecast": ("is_apart_from",),
    "Forecaster": ("predict", "optimize"),
    "Schedule": ("define", "bind"),
    "ScheduledLR": ("observe", "set_step", "save", "load"),
    "Task": ("loss", "loss_count", "metrics", "metric_count", "summarize"),
}
SHARED = {
    ".schedules": ("Schedule", "Every schedule also takes the arguments of `Schedule`."),
    ".data": ("", "Each takes the [`data` keys](data.md) of its option."),
}
OPENING = """# Python reference

These are the public names, which [keep working](development.md#what-is-promised) in later releases.
Most arguments are config keys of the same name, and the other pages explain them.
`python -m scripts.reference` writes this page from the docstrings.
"""


def call(name: str, function: Any, without: frozenset[str] = frozenset()) -> str:
    own = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and p.name not in without
    ]
    return f"{name}{inspect.Signature(own)}"


def entry(name: str, thing: Any, without: frozenset[str]) -> Iterator[str]:
    yield f"### {name}"
    if name not in (*NOT_BUILT_BY_USERS, "Hook", "Task"):
        lines = textwrap.wrap(call(name, thing, without), 100, subsequent_indent="    ")
        yield "\n".join(["```text", *lines, "```"])
    yield inspect.cleandoc(thing.__doc__)
    events = [own for own, value in vars(thing).items() if inspect.isfunction(value)]
    members = {
        own: getattr(thing, own) for own in events * (name == "Hook") or MEMBERS.get(name, ())
    }
    if rows := [f"- `{call(own, method)}`{_said(method)}" for own, method in members.items()]:
        yield "\n".join(rows)


def _said(method: Any) -> str:
    return f": {' '.join(method.__doc__.split())}" if method.__doc__ else ""


def page() -> str:
    parts = [OPENING.strip()]
    for suffix in PACKAGES:
        package = import_module(f"harness{suffix}")
        base, note = SHARED.get(suffix, ("", ""))
        shared = frozenset(inspect.signature(getattr(package, base)).parameters if base else ())
        parts += [f"## harness{suffix}", *filter(None, [note])]
        for name in sorted(package.__all__, key=str.lower):
            parts += entry(name, getattr(package, name), frozenset() if name == base else shared)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
