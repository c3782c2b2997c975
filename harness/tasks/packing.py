"""Lay a padded batch's rows end to end in fewer lines, so that a model computes little padding.

Each row's positions start again at 0, by which transformers keeps the rows of a line from
attending to each other. `harness.checks.packing` finds out whether a model does that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.system.tensors import to_device
from harness.tasks.targets import IGNORE_INDEX

_WIDTH_THAT_DOUBLES_THE_COST = 2000
"""A token attends to its whole line. About this long a line doubles a small model's work on it."""
_WIDTH_STEP = 8


class Packed(NamedTuple):
    """A batch whose lines each hold one or more rows."""

    input_ids: Tensor
    position_ids: Tensor
    targets: Tensor


def pack(input_ids: Tensor, targets: Tensor, max_width: int) -> Packed | None:
    """Pack the rows, each as far as its last target, or return None if there are no targets.

    `targets` are shifted already. No line is longer than `max_width`, unless a row is.
    """
    row_width = targets.shape[1]
    ends = torch.arange(1, row_width + 1, device=targets.device) * (targets != IGNORE_INDEX)
    lengths: list[int] = ends.amax(1).tolist()
    if not any(lengths):
        return None
    lines = arrange(lengths, max_width)
    width = max(sum(lengths[row] for row in line) for line in lines)

    sources: list[int] = []  # where each token lies in the flattened batch, or -1 for padding
    positions: list[int] = []
    for line in lines:
        for row in line:
            sources += range(row * row_width, row * row_width + lengths[row])
            positions += range(lengths[row])
        padding = -len(sources) % width
        sources += [-1] * padding
        positions += range(padding)
    indices = to_device(torch.tensor(sources).view(-1, width), input_ids.device)
    return Packed(
        input_ids=input_ids.flatten()[indices],
        position_ids=to_device(torch.tensor(positions).view(-1, width), input_ids.device),
        targets=targets.flatten()[indices].masked_fill(indices < 0, IGNORE_INDEX),
    )


def arrange(lengths: Sequence[int], max_width: int) -> list[list[int]]:
    """Return the rows of each line, at the width that costs least. Empty rows are left out."""
    longest = max(lengths)
    widest = max(longest, min(2 * longest, max_width))
    rows = sorted((row for row, n in enumerate(lengths) if n), key=lambda row: -lengths[row])
    best_lines: list[list[int]] = []
    best_cost = math.inf
    for width in range(longest, widest + 1, max(_WIDTH_STEP, longest // 16)):
        lines, used_width = _fill_lines(rows, lengths, width)
        cost = len(lines) * used_width * (1 + used_width / _WIDTH_THAT_DOUBLES_THE_COST)
        if cost < best_cost:
            best_lines = lines
            best_cost = cost
    return best_lines


def _fill_lines(
    rows: Sequence[int], lengths: Sequence[int], width: int
) -> tuple[list[list[int]], int]:
    """Put each row into the first line that has room. Returns them, and the longest's length."""
    lines: list[list[int]] = []
    used: list[int] = []
    for row in rows:
        index = next((i for i, n in enumerate(used) if n + lengths[row] <= width), len(lines))
        if index == len(lines):
            lines.append([])
            used.append(0)
        lines[index].append(row)
        used[index] += lengths[row]
    return lines, max(used)
