"""What the commands' arguments have in common."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from harness.config.overrides import key_of, normalized, parse
from harness.errors import InputError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(
            f"python -m harness {command}".strip(), description=description, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        raise InputError("", f"{message}. See {self.prog} --help")

    def with_overrides(
        self, arguments: list[str], is_source: Callable[[str], bool] = lambda argument: False
    ) -> argparse.Namespace:
        """Parse, taking key=value overrides anywhere among the flags."""
        self.add_argument("overrides", nargs="*", default=[], metavar="key=value")
        self.add_argument("--config-dir", "-cd", help="a folder with options of your own")
        self.add_argument("--config-path", "-cp", help=argparse.SUPPRESS)
        self.add_argument("--config-name", "-cn", help=argparse.SUPPRESS)
        args = self.parse_intermixed_args(arguments)
        args.sources = [argument for argument in args.overrides if is_source(argument)]
        typed = [argument for argument in args.overrides if argument not in args.sources]
        args.overrides = normalized(typed, getattr(args, "multirun", False))
        return args


def path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def refuse_sweeps(overrides: list[str], advice: str = "this command takes one value") -> None:
    for override in parse(overrides):
        if override.is_sweep_override():
            raise InputError(
                override.input_line, f"lists several values: {advice}. A list is written [a,b]"
            )


def refuse_other_folder(overrides: list[str], sweeping: bool) -> None:
    own, other = ("sweep", "run") if sweeping else ("run", "sweep")
    typed = set(map(key_of, overrides))
    if f"hydra.{other}.dir" in typed and f"hydra.{own}.dir" not in typed:
        raise InputError(f"hydra.{other}.dir", f"has no effect on a {own}: set hydra.{own}.dir")
