"""Refuse to run the code that someone else's folder names, until the user trusts that folder.

Whatever builds objects from a stored config, or composes stored overrides, calls one of the
`require_` functions first. With `trust` they sign the code for this user, and refuse nothing.
"""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from harness.errors import InputError, RunError, join_names
from harness.store.documents import record_or
from harness.store.folder import RunFolder
from harness.store.named_code import (
    Code,
    code_in_base,
    code_in_config,
    code_in_overrides,
    places_of,
)
from harness.store.schema import Config, Launch
from harness.store.signatures import key_file, sign, trust_in_this_process, unsigned
from harness.store.sweep import SweepFolder
from harness.system.files import atomic_write

log = logging.getLogger(__name__)

_LONGEST_LABEL = 120


class Untrusted(InputError):
    """A folder names code that this user has not signed."""


def require_trusted_run(
    folder: RunFolder, config: Config, trust: bool = False, signatures: Sequence[str] = ()
) -> None:
    """Refuse a run's stored `config` if it names another's code.

    `signatures` are those of the checkpoint that the config was read from, if it was.
    """
    launch = record_or(folder.launch_file, Launch())
    code = [*code_in_config(config), *code_in_base(config, folder.path / "base")]
    code += code_in_overrides(launch)
    if _needs_its_working_directory(config, launch):
        code += places_of(launch)
    if trust:
        _trust([*code, *places_of(launch)], folder.launch_file)
    _refuse_unsigned_in_run(code, folder, signatures)


def require_trusted_base(folder: RunFolder, config: Config) -> None:
    """Refuse a run's `base/` if the user's own `config` would have another's code in it run."""
    _refuse_unsigned_in_run(code_in_base(config, folder.path / "base"), folder, ())


def require_trusted_sweep(folder: SweepFolder, trust: bool = False) -> None:
    """Refuse to compose a sweep's stored overrides, or to go on with its jobs, if any is unsafe."""
    launch = record_or(folder.launch_file, Launch())
    code = code_in_overrides(launch)
    config_folders = [launch.flags.get("config_dir"), launch.flags.get("config_path")]
    if any(path and Path(path).is_dir() for path in config_folders):
        code += places_of(launch)
    if trust:
        _trust([*code, *places_of(launch)], folder.launch_file)
    _refuse(unsigned(code, launch.signatures, folder.path), folder.path)
    for run in folder.runs():
        require_trusted_run(run, run.config(), trust)


def sign_overrides(overrides: Sequence[str]) -> list[str]:
    """Return this user's signatures for overrides that are stored apart from a launch's."""
    return sign(code_in_overrides(Launch(overrides=list(overrides))))


def require_trusted_overrides(
    overrides: Sequence[str], signatures: Sequence[str], folder: Path, trust: bool = False
) -> None:
    """Refuse overrides that a folder holds with the signatures of `sign_overrides`, if unsafe."""
    code = code_in_overrides(Launch(overrides=list(overrides)))
    if not trust:
        _refuse(unsigned(code, signatures, folder), folder)


def _needs_its_working_directory(config: Config, launch: Launch) -> bool:
    """A tokenizer's folder is the one input whose path is stored as it was typed."""
    tokenizer = str(config["data"].get("tokenizer"))
    return Path(launch.cwd, tokenizer).is_dir() and not Path(tokenizer).is_dir()


def _refuse_unsigned_in_run(code: list[Code], folder: RunFolder, signatures: Sequence[str]) -> None:
    launch = record_or(folder.launch_file, Launch())
    code = unsigned(code, [*launch.signatures, *signatures], folder.path)
    if code and folder.has_checkpoints():  # launch.json may be lost, and is older than base/
        from harness.store.checkpoint import Checkpoints

        newest = Checkpoints(folder.checkpoints).peek()
        code = unsigned(code, newest.signatures if newest else (), folder.path)
    _refuse(code, folder.path)


def _refuse(code: Sequence[Code], folder: Path) -> None:
    if not code:
        return
    labels = dict.fromkeys(ascii(piece.label[:_LONGEST_LABEL])[1:-1] for piece in code)
    raise Untrusted(
        folder,
        f"names code to run, and is not signed with your key, {key_file()}: {join_names(labels)}. "
        "Nothing was run. If you trust the folder, add --trust, or trust=True in Python",
    )


def _trust(code: Sequence[Code], launch_file: Path) -> None:
    """Add this user's signatures to a launch's file, and leave the rest of it, its format too."""
    trust_in_this_process(code, launch_file.parent)
    is_first_rank = os.environ.get("RANK", "0") == "0"  # the others would write the same file
    if not (code and is_first_rank and launch_file.is_file()):
        return
    try:
        content = json.loads(launch_file.read_bytes())
        earlier = content.get("signatures", [])
        content["signatures"] = sorted({*earlier, *sign(code)})
        if content["signatures"] != earlier:
            with atomic_write(launch_file) as file:
                file.write(json.dumps(content, indent=2) + "\n")
    except (OSError, RunError, ValueError, TypeError, AttributeError):
        log.warning("%s can't be signed, so it is trusted only for now", launch_file)
