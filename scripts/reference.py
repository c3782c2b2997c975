"""Write docs/reference.md from the signatures and docstrings of the public names.

A paragraph of a docstring that begins with `>>>` is an example, and a test runs it.
"""

from __future__ import annotations

import dataclasses
import inspect
import textwrap
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference.md"
LINE_LENGTH = 100


@dataclass(frozen=True)
class Section:
    """The part of the page on one package."""

    package: str
    opening: str
    shared_arguments: tuple[str, ...] = ()
    """Arguments that many of its names take. The opening explains them, so their entries don't."""

    @property
    def anchor(self) -> str:
        """The link to its heading."""
        return "#" + self.package.replace(".", "")

    @property
    def names(self) -> list[str]:
        """The package's public names, in the order of the page."""
        return sorted(import_module(self.package).__all__, key=str.lower)


OPENING = """# Python reference

These are the public names, which [keep working](development.md#what-is-promised) in later releases.
To train a model of your own, start with [`fit`](#fit). To use a schedule in another trainer, start
with [`ScheduledLR`](#scheduledlr)."""

CLOSING = "`python -m scripts.reference` writes this page from the docstrings."

SECTIONS = (
    Section(
        "harness",
        "These are the functions that train, the classes that they take and return, and the base\n"
        "classes of your own tasks and hooks. In an example's output, `...` stands for text that\n"
        "is left out.",
    ),
    Section(
        "harness.schedules",
        """Pass a schedule to `harness.fit` or to `harness.ScheduledLR`. In the formulas, k is the
number of the update, counted from 0, and the *peak* is the optimizer's rate. A length is a number
of updates, or text such as `"2ep"` or `"5%"` of the run. The examples use `bind(n)`, which gives
the function from k to the rate, for a run of n updates with a peak of 1.

Every schedule takes `warmup_steps`, `interval`, `offset`, `fields` and `groups`, which
[`Schedule`](#schedule) explains.""",
        ("warmup_steps", "interval", "offset", "fields", "groups"),
    ),
    Section(
        "harness.data",
        """Pass one of these to `harness.fit` as its `data`. [Data](data.md) says more on each.

| Shared argument | Meaning |
|---|---|
| `batch_size` | The examples in one update |
| `batch_ramp` | Smaller batches to begin with, as pairs of a size and a duration |
| `limit` | The most examples to use of each set |
| `val_fraction` | The share of the training set to hold out for validation |
| `val_limit` | The most examples to score of each validation set |
| `extra_val` | Further validation sets, by name |
| `crop_pad` | The zeros to pad a training image with, before it is cropped at random |
| `flip` | Whether to mirror half of the training images |
| `mean`, `std` | The images' normalisation, on a scale of 0 to 1. None measures it |
| `channels_last` | Whether images use the channels-last memory format |""",
        (
            "batch_size",
            "batch_ramp",
            "limit",
            "val_fraction",
            "val_limit",
            "extra_val",
            "crop_pad",
            "flip",
            "mean",
            "std",
            "channels_last",
        ),
    ),
    Section(
        "harness.models",
        "`input_shape` is the shape of one example, such as `(3, 32, 32)`, and `num_classes` is\n"
        "the number of outputs. In a config, the data supplies both.",
        ("input_shape", "num_classes"),
    ),
    Section(
        "harness.optim",
        "Any torch optimizer works with the harness. This is the only one that it adds.",
    ),
    Section(
        "harness.tasks",
        "Pass one of these to `harness.fit` as its `task`. `count` says what the loss is a mean\n"
        'over: `"examples"` or `"targets"`. By default it is [worked out](check.md#the-record).',
        ("count",),
    ),
    Section(
        "harness.hooks",
        "Pass these to `harness.fit` in the dict `hooks`, under names of your choice.",
    ),
)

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

# Classes whose arguments a page of the manual explains, in place of their docstrings.
EXPLAINED_ELSEWHERE = {"Trainer": "[Training](training.md#keys)"}


def page() -> str:
    """Return the text of docs/reference.md."""
    paragraphs = [OPENING, _index()]
    for section in SECTIONS:
        paragraphs += [f"## {section.package}", section.opening]
        for name in section.names:
            paragraphs.append(entry(section, name))
    paragraphs.append(CLOSING)
    return "\n\n".join(paragraphs) + "\n"


def entry(section: Section, name: str) -> str:
    """Return all that the page says of one class or function."""
    public = getattr(import_module(section.package), name)
    paragraphs = [f"### {name}"]
    if name not in NOT_BUILT_BY_USERS:
        signature = _signature(f"{section.package}.{name}", public, section.shared_arguments)
        lines = textwrap.wrap(signature, LINE_LENGTH, subsequent_indent="    ")
        paragraphs.append("\n".join(["```text", *lines, "```"]))

    for paragraph in inspect.cleandoc(public.__doc__).split("\n\n"):
        if paragraph.startswith(">>>"):
            paragraphs.append(f"```pycon\n>>> {_import_line(section, name)}\n{paragraph}\n```")
        else:
            paragraphs.append(paragraph)

    bullets = [_bullet(method, getattr(public, method)) for method in _method_names(name, public)]
    if bullets:
        paragraphs += ["Its methods are:", "\n".join(bullets)]
    pointers = _pointers(section, name, public)
    if pointers:
        paragraphs.append(" ".join(pointers))
    return "\n\n".join(paragraphs)


def _index() -> str:
    """Return a table with a link to each entry."""
    rows = ["| Package | Names |", "|---|---|"]
    for section in SECTIONS:
        links = ", ".join(f"[{name}](#{name.lower()})" for name in section.names)
        rows.append(f"| [{section.package}]({section.anchor}) | {links} |")
    return "\n".join(rows)


def _import_line(section: Section, name: str) -> str:
    """Return the import that a docstring's example takes for granted."""
    if section.package == "harness":
        return "import harness"
    return f"from {section.package} import {name}"


def _pointers(section: Section, name: str, public: Any) -> list[str]:
    """Return sentences on the config options that build a name, and on where to read on."""
    sentences = []
    options = _options_by_target().get(f"{section.package}.{name}")
    if options:
        sentences.append(f"In a config: {', '.join(options)}.")
    if name in EXPLAINED_ELSEWHERE:
        sentences.append(f"{EXPLAINED_ELSEWHERE[name]} explains each argument.")
    elif name != "Schedule" and _takes_shared_arguments(section, name, public):
        sentences.append(f"See also the [shared arguments]({section.anchor}).")
    return sentences


def _takes_shared_arguments(section: Section, name: str, public: Any) -> bool:
    if name in NOT_BUILT_BY_USERS:
        return False
    return any(argument in section.shared_arguments for argument in _arguments(public))


@cache
def _options_by_target() -> dict[str, list[str]]:
    """Return the shipped options, such as `scheduler=cosine`, under the class that each builds."""
    options: dict[str, list[str]] = {}
    for group in ("scheduler", "data", "model", "optimizer", "task", "hooks"):
        for file in sorted((ROOT / "conf" / group).glob("*.yaml")):
            content = yaml.safe_load(file.read_text("utf-8"))
            # A hook lies under its own name, and an option that sets other groups under its group.
            settings = content.get(file.stem) or content.get(group) or content
            if settings.get("_target_"):
                options.setdefault(settings["_target_"], []).append(f"`{group}={file.stem}`")
    return options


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


def _signature(name: str, function: Any, shared_arguments: tuple[str, ...] = ()) -> str:
    """Return `name(arguments)`, with any shared keyword arguments last."""
    particular = []
    shared = []
    for parameter in _arguments(function).values():
        if parameter.name in shared_arguments and parameter.kind is parameter.KEYWORD_ONLY:
            shared.append(parameter)
        else:
            particular.append(parameter)
    return f"{name}{inspect.Signature([*particular, *shared])}"


def _arguments(function: Any) -> dict[str, inspect.Parameter]:
    """Return the arguments that a caller gives, with their defaults and without their types."""
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name != "self":
            arguments[name] = parameter.replace(annotation=parameter.empty)
    if dataclasses.is_dataclass(function):
        for field in dataclasses.fields(function):
            # A signature would show such a default as `<factory>`.
            if field.name in arguments and field.default_factory is not dataclasses.MISSING:
                default = field.default_factory()
                arguments[field.name] = arguments[field.name].replace(default=default)
    return arguments


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
