"""Choose the command, and turn what it raises into a message and an exit status."""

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
from harness.system.process import collect_less_often, is_first_rank, load_torch, show_messages

COMMANDS = (
    "preview",
    "resume",
    "branch",
    "evaluate",
    "export",
    "report",
    "forecast",
    "find-lr",
    "refine",
)
_ON_RANKS = ("train", "resume", "branch", "evaluate", "find-lr")


def main(arguments: Sequence[str]) -> int:
    """0: done or paused. 2: refused input. 128+n: signal n, state saved. 1: any other failure."""
    show_messages(logging.INFO if is_first_rank() else logging.ERROR)
    name, rest = "train", list(arguments)
    try:
        if rest and rest[0] in (*COMMANDS, "train"):
            name = rest.pop(0)
        elif rest and rest[0][:1].isalpha() and "=" not in rest[0]:
            raise InputError(
                rest[0], f"is neither a command nor key=value. {suggest(rest[0], COMMANDS)}"
            )
        if name == "train" and {"-h", "--help"} & set(rest):
            name = "help"
        if name in _ON_RANKS and is_srun_task() and "SLURM_" not in str(rest):
            load_torch()
            join_srun_tasks([Path.cwd(), name, rest])
            show_messages(logging.INFO if is_first_rank() else logging.ERROR)
        status: int = import_module(f"harness.cli.{name.replace('-', '_')}").run(rest)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `| head`
        return 1
    except Exception as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            traceback.print_exc()
        print(f"error: {describe_error(error)}", file=sys.stderr)
        if not isinstance(error, InputError | RunError | OSError):
            print("Set HYDRA_FULL_ERROR=1 for the traceback.", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return status


def console() -> None:
    collect_less_often()
    here = str(Path.cwd())
    if here not in sys.path:  # as under `python -m`, so that `_target_` finds local modules
        sys.path.insert(0, here)
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8", errors="surrogateescape")
    status = main(sys.argv[1:])
    if "torch" not in sys.modules:  # nothing ran that could have left a file open
        gc.freeze()  # spare Python taking every module apart on its way out
    sys.exit(status)
