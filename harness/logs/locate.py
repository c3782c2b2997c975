"""Find the logs in a folder: those of one run, or of each run below it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness.logs import names
from harness.logs.event_files import is_event_file

NO_LOGS = (
    "no trainer_state.json, metrics.csv, summary.csv or event files. Name any other log by its file"
)
"""A refusal says this of a folder in which `find_logs` found nothing. It follows "holds"."""

_TRAINER_STATE = "trainer_state.json"
_TRAINER_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_TABLES = ("steps.csv", "metrics.csv", "summary.csv")  # ours, Lightning's and timm's
_MAX_DEPTH = 3


class LogFiles(NamedTuple):
    """The files that make up one log."""

    path: Path
    """The file that was named, or the run's folder."""
    files: list[Path]
    """One file, or any number of event files, oldest first."""


def find_logs(path: Path) -> list[LogFiles]:
    """Return the log that a file is, or the log of each run at or below a folder."""
    if not path.is_dir():
        return [LogFiles(path, [path])]
    return list(_search(path, _MAX_DEPTH))


def joined_paths(text: str) -> list[Path]:
    """Return the paths that `text` names, joined by pluses, if all of them exist."""
    # A file's own name may hold a plus, so try the whole text first, and then each plus in turn.
    whole = Path(text).expanduser()
    if text and whole.exists():
        return [whole]
    for index, character in enumerate(text):
        if character != "+" or index == 0:
            continue
        first = Path(text[:index]).expanduser()
        others = joined_paths(text[index + 1 :]) if first.exists() else []
        if others:
            return [first, *others]
    return []


def _search(folder: Path, depth: int) -> Iterator[LogFiles]:
    children = sorted(folder.iterdir())
    subfolders = [child for child in children if child.is_dir() and not child.name.startswith(".")]
    # Event files come last, since they hold their numbers in single precision.
    files = _trainer_state(folder, subfolders) or _table(folder) or _events(folder, subfolders)
    if files:
        yield LogFiles(folder, files)
    elif depth > 0:
        for subfolder in subfolders:
            yield from _search(subfolder, depth - 1)


def _trainer_state(folder: Path, subfolders: list[Path]) -> list[Path]:
    """Return the Trainer's latest state, which holds the whole history."""
    states_by_step = {}
    for subfolder in subfolders:
        checkpoint = _TRAINER_CHECKPOINT.fullmatch(subfolder.name)
        if checkpoint and (subfolder / _TRAINER_STATE).is_file():
            states_by_step[int(checkpoint[1])] = subfolder / _TRAINER_STATE
    states = []
    if (folder / _TRAINER_STATE).is_file():
        states.append(folder / _TRAINER_STATE)
    if states_by_step:
        states.append(states_by_step[max(states_by_step)])
    # A run that went on after `save_state` has a longer history in its last checkpoint.
    return sorted(states, key=lambda state: state.stat().st_size)[-1:]


def _table(folder: Path) -> list[Path]:
    return [folder / name for name in _TABLES if (folder / name).is_file()][:1]


def _events(folder: Path, subfolders: list[Path]) -> list[Path]:
    """Return one run's event files. Keras and torch's `add_scalars` put some in subfolders."""
    files = _event_files(folder)
    files_below = []
    for subfolder in subfolders:
        files_below += _event_files(subfolder)
    if files or all(_is_named_for_a_set(file.parent) for file in files_below):
        return files + files_below
    return []


def _event_files(folder: Path) -> list[Path]:
    files = [file for file in folder.iterdir() if is_event_file(file) and file.is_file()]
    return sorted(files, key=_order_of_making)


def _order_of_making(event_file: Path) -> str:
    """Return a key to sort by. A name has the time in seconds, and then a count, as in 9, 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), event_file.name)


def _is_named_for_a_set(folder: Path) -> bool:
    is_one_word = folder.name.isalpha()
    return is_one_word and (names.is_training(folder.name) or names.is_held_out(folder.name))
