"""Crop, flip and normalise uint8 images a batch at a time, on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.data.feeds import Rows, on_device


@dataclass(kw_only=True)
class Augment:
    """Each example's crop and flip are a function of (seed, epoch, example)."""

    crop_pad: int
    flip: bool
    mean: Sequence[float]
    std: Sequence[float]
    channels_last: bool
    seed: int
    examples: int
    device: torch.device

    def __post_init__(self) -> None:
        self._mean = (255 * torch.tensor(self.mean)).view(1, -1, 1, 1).to(self.device)
        self._std = (255 * torch.tensor(self.std)).view(1, -1, 1, 1).to(self.device)
        self._epoch, self._draws = -1, torch.empty(0)

    def __call__(self, split: str, epoch: int, rows: Rows, images: Tensor) -> Tensor:
        """From NHWC bytes to NCHW floats. NHWC is already the channels-last layout."""
        if split == "train" and (self.crop_pad or self.flip):
            images = self._crop_and_flip(images, self._drawn(epoch)[on_device(rows, self.device)])
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        images = images.permute(0, 3, 1, 2).expand(-1, len(self.mean), -1, -1)
        return images.to(torch.float32, memory_format=layout).sub_(self._mean).div_(self._std)

    def _drawn(self, epoch: int) -> Tensor:
        """(top, left, flipped) for every example."""
        if epoch != self._epoch:
            shifts = 2 * self.crop_pad + 1
            generator = np.random.default_rng([self.seed, epoch, 1])
            draws = generator.integers([shifts, shifts, 1 + self.flip], size=(self.examples, 3))
            self._epoch, self._draws = epoch, on_device(draws, self.device)
        return self._draws

    def _crop_and_flip(self, images: Tensor, draws: Tensor) -> Tensor:
        """One gather does both: a flip is the columns in reverse."""
        count, height, width, channels = images.shape
        pad, device = self.crop_pad, self.device
        padded = torch.nn.functional.pad(images, (0, 0, pad, pad, pad, pad))
        top, left, flipped = draws[:, :, None].unbind(1)
        across = torch.arange(width, device=device)
        columns = left + torch.where(flipped.bool(), width - 1 - across, across)
        first_line = torch.arange(count, device=device)[:, None] * (height + 2 * pad)
        lines = first_line + top + torch.arange(height, device=device)
        pixels = lines[:, :, None] * (width + 2 * pad) + columns[:, None, :]
        return padded.view(-1, channels)[pixels]
