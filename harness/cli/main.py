"""The entry point chooses the command, and turns what it raises into a message and a status."""

from __future__ import annotations

import gc
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper
from pathlib import Path
from typing import cast

from harness.distributed.slurm import is_srun_task, join_srun_tasks
from harness.errors import InputError, RunError, describe_error, suggest
from harness.redaction import redact, remember_typed_secrets
from harness.system.process import collect_less_often, is_first_rank, load_torch, show_messages

COMMANDS = (
    "tune",
    "preview",
    "check",
    "resume",
    "branch",
    "evaluate",
    "export",
    "report",
    "forecast",
    "find-lr",
    "refine",
)
"""The commands other than the default one, `train`."""
_DISTRIBUTED_COMMANDS = ("train", "tune", "resume", "branch", "evaluate", "find-lr")

_EXIT_FAILED = 1
_EXIT_REFUSED = 2
_EXIT_INTERRUPTED = 130  # 128 + SIGINT


def main(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status.

    That is 0 if it finished or paused, 2 if its input was refused, 128+n if signal n stopped it
    after a save, and 1 for any other failure.
    """
    _show_messages_of_this_rank()
    remember_typed_secrets(arguments)
    try:
        command, command_arguments = _split_command(arguments)
        _join_other_srun_tasks(command, command_arguments)
        # Only the chosen command is imported, which keeps the quick ones quick.
        module = import_module(f"harness.cli.{command.replace('-', '_')}")
        return cast(int, module.run(command_arguments))
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:  # as in `| head`
        return _EXIT_FAILED
    except Exception as error:
        _print_error(error)
        return _EXIT_REFUSED if isinstance(error, InputError) else _EXIT_FAILED


def console() -> None:
    """Set up a process that the command line has to itself, run `sys.argv`, and exit."""
    collect_less_often()
    cwd = str(Path.cwd())
    if cwd not in sys.path:  # as under `python -m`, so that `_target_` finds local modules
        sys.path.insert(0, cwd)
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8", errors="surrogateescape")
    status = main(sys.argv[1:])
    if "torch" not in sys.modules:  # nothing ran that could have left a file open
        gc.freeze()  # spare Python taking every module apart on its way out
    sys.exit(status)


def _split_command(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Return the command that the arguments ask for, and the arguments to give it."""
    command = "train"
    rest = list(arguments)
    first = rest[0] if rest else ""
    if first in COMMANDS or first == "train":
        command = rest.pop(0)
    elif first[:1].isalpha() and "=" not in first:
        raise InputError(first, f"is neither a command nor key=value. {suggest(first, COMMANDS)}")
    if command == "train" and ("-h" in rest or "--help" in rest):
        command = "help"
    return command, rest


def _join_other_srun_tasks(command: str, arguments: list[str]) -> None:
    """Make the tasks that srun has started the ranks of one run, if the command can use them."""
    if command not in _DISTRIBUTED_COMMANDS or not is_srun_task():
        return
    # Overrides that read SLURM's variables, as for a seed, mean that each task is a run of its own.
    if "SLURM_" in str(arguments):
        return
    load_torch()
    join_srun_tasks([Path.cwd(), command, arguments])
    _show_messages_of_this_rank()  # the rank is known only now


def _show_messages_of_this_rank() -> None:
    show_messages(logging.INFO if is_first_rank() else logging.ERROR)


def _print_error(error: Exception) -> None:
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        print(redact(traceback.format_exc()), end="", file=sys.stderr)
    print(f"error: {describe_error(error)}", file=sys.stderr)
    if not isinstance(error, InputError | RunError | OSError):
        print("Set HYDRA_FULL_ERROR=1 for the traceback.", file=sys.stderr)
