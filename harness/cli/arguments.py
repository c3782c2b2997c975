"""This is the parsing and checking of arguments that several commands have in common."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from harness.config.overrides import normalized
from harness.errors import InputError


class Parser(argparse.ArgumentParser):
    """A command's argument parser. It raises `InputError` where argparse would exit."""

    def __init__(self, command: str, description: str | None) -> None:
        program = f"python -m harness {command}".strip()
        super().__init__(program, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        """Refuse the arguments."""
        raise InputError("", f"{message}. See {self.prog} --help")

    def add_trust_flag(self) -> None:
        """Take `--trust`, as every command does that builds what a stored folder describes."""
        self.add_argument(
            "--trust", action="store_true", help="run the code that someone else's folder names"
        )

    def parse_with_overrides(
        self, arguments: list[str], is_source: Callable[[str], bool] = lambda argument: False
    ) -> argparse.Namespace:
        """Parse the arguments, taking Hydra's config flags and `key=value` overrides anywhere.

        The overrides are returned as `overrides`. Any positional argument for which `is_source` is
        true is returned in `sources` instead.
        """
        self.add_argument("overrides", nargs="*", default=[], metavar="key=value")
        self.add_argument("--config-dir", "-cd", help="a folder with options of your own")
        self.add_argument("--config-path", "-cp", help=argparse.SUPPRESS)
        self.add_argument("--config-name", "-cn", help=argparse.SUPPRESS)
        args = self.parse_intermixed_args(arguments)
        args.sources = [argument for argument in args.overrides if is_source(argument)]
        overrides = [argument for argument in args.overrides if argument not in args.sources]
        args.overrides = normalized(overrides, sweeping=getattr(args, "multirun", False))
        return args


def absolute_path(text: str) -> Path:
    """Return a typed path as an absolute one, with `~` expanded."""
    return Path(text).expanduser().absolute()
