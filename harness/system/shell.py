"""Commands printed for the user to paste."""

from __future__ import annotations

import shlex
import shutil
import sys
from pathlib import Path


def short_path(path: Path) -> str:
    """Relative where it lies under the working directory, and never taken for a flag."""
    if not path.is_relative_to(Path.cwd()):
        return str(path)
    relative = str(path.relative_to(Path.cwd()))
    return f"./{relative}" if relative.startswith(("-", "~")) else relative


def harness_command(*arguments: object) -> str:
    """`python -m harness ...`, naming this very interpreter if `python` is another."""
    python = (
        "python" if shutil.which("python") == sys.executable else short_path(Path(sys.executable))
    )
    return shlex.join([python, "-m", "harness", *map(str, arguments)])
