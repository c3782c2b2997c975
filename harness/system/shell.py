"""Format paths and commands that are printed for the user to paste into a shell."""

from __future__ import annotations

import shlex
import shutil
import sys
from pathlib import Path

from harness.redaction import redact


def short_path(path: Path) -> str:
    """Return a path relative to the working directory if it lies under it, and else as it is."""
    if not path.is_relative_to(Path.cwd()):
        return str(path)
    relative = str(path.relative_to(Path.cwd()))
    if relative.startswith(("-", "~")):  # it would be taken for a flag or a home directory
        return f"./{relative}"
    return relative


def harness_command(*arguments: object) -> str:
    """Return the quoted command `python -m harness ARGUMENTS`.

    It names this very interpreter if the `python` on the PATH is another.
    """
    python = "python"
    if shutil.which("python") != sys.executable:
        python = short_path(Path(sys.executable))
    command = [python, "-m", "harness"]
    command.extend(redact(str(argument)) for argument in arguments)
    return shlex.join(command)
