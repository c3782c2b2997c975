"""Crop, flip and normalise uint8 images a batch at a time, on the device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from harness.data.transfer import array_to_device
from harness.store.schema import DataInfo

if TYPE_CHECKING:
    from harness.data.splits import Rows

_AUGMENT_STREAM = 1  # ends the seed of an epoch's crops and flips; the seed of its order ends in 0


@dataclass(kw_only=True)
class Augment:
    """The transform from stored images to a model's inputs. Only training images are augmented.

    Each example's crop and flip depend on the seed, the epoch and its row alone, and so not on how
    batches are divided or where a run was resumed.
    """

    output_shape: tuple[int, int, int]
    """(channels, height, width)."""
    crop_pad: int
    flip: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels_last: bool
    seed: int
    train_size: int
    device: torch.device

    def __post_init__(self) -> None:
        # On the scale of bytes, which saves dividing every image by 255.
        self._byte_mean = (255 * torch.tensor(self.mean)).view(1, -1, 1, 1).to(self.device)
        self._byte_std = (255 * torch.tensor(self.std)).view(1, -1, 1, 1).to(self.device)
        self._drawn_epoch: int | None = None
        self._draws = torch.empty(0)

    def __call__(self, split: str, epoch: int, rows: Rows, images: Tensor) -> Tensor:
        """Turn the NHWC bytes of these rows of `split` into normalised NCHW floats."""
        if split == "train" and (self.crop_pad or self.flip):
            draws = self._draws_of_epoch(epoch)[array_to_device(rows, self.device)]
            images = self._crop_and_flip(images, draws)
        # NHWC is already the channels-last layout, so for that no value has to move.
        images = images.permute(0, 3, 1, 2)
        images = images.expand(-1, len(self.mean), -1, -1)  # repeats a grey channel if need be
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        images = images.to(torch.float32, memory_format=layout)
        return images.sub_(self._byte_mean).div_(self._byte_std)

    def describe_output(self, info: DataInfo) -> DataInfo:
        """Return `info` with the shape, layout and normalisation that this transform gives."""
        return replace(
            info,
            input_shape=self.output_shape,
            channels_last=self.channels_last,
            mean=self.mean,
            std=self.std,
        )

    def _draws_of_epoch(self, epoch: int) -> Tensor:
        """Return a row of (top, left, flipped) for every training example."""
        if epoch != self._drawn_epoch:
            offsets = 2 * self.crop_pad + 1
            orientations = 2 if self.flip else 1
            generator = np.random.default_rng([self.seed, epoch, _AUGMENT_STREAM])
            draws = generator.integers([offsets, offsets, orientations], size=(self.train_size, 3))
            self._draws = array_to_device(draws, self.device)
            self._drawn_epoch = epoch
        return self._draws

    def _crop_and_flip(self, images: Tensor, draws: Tensor) -> Tensor:
        """Pad NHWC images, and then crop and flip them in one gather of pixels."""
        count, height, width, channels = images.shape
        pad = self.crop_pad
        padded = torch.nn.functional.pad(images, (0, 0, pad, pad, pad, pad))
        top, left, flipped = draws[:, :, None].unbind(1)  # each is (count, 1)

        # The columns to take of each image, (count, width). A flip takes them in reverse.
        across = torch.arange(width, device=self.device)
        columns = left + torch.where(flipped.bool(), width - 1 - across, across)
        # The lines to take, (count, height), numbered as if the padded images were stacked.
        first_lines = torch.arange(count, device=self.device)[:, None] * (height + 2 * pad)
        lines = first_lines + top + torch.arange(height, device=self.device)

        pixels = lines[:, :, None] * (width + 2 * pad) + columns[:, None, :]
        return padded.view(-1, channels)[pixels]
