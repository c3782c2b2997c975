"""Measure a training set: the mean and spread of its pixels, and the sizes of its classes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_MEASURED_VALUES = 2**24
_DECIMALS = 4


def statistics_rows(shape: Sequence[int]) -> list[int]:
    """Return the evenly spaced rows to measure, of training images with this NHWC shape."""
    stride = math.ceil(math.prod(shape) / _MAX_MEASURED_VALUES)
    return list(range(0, shape[0], stride))


def measure_mean_and_std(images: NDArray[Any]) -> tuple[list[float], list[float]]:
    """Return each channel's mean and standard deviation, from 0 to 1, in uint8 NHWC `images`."""
    # Working from histograms needs no copy of the images in floats.
    channels = range(images.shape[-1])
    counts = np.stack([np.bincount(images[..., c].ravel(), minlength=256) for c in channels])
    shares = counts / counts.sum(1, keepdims=True)
    levels = np.arange(256) / 255
    mean = (shares * levels).sum(1)
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    # A constant channel gets a deviation of 1, since the images are divided by it.
    nonzero_std = [value or 1.0 for value in std.round(_DECIMALS).tolist()]
    return mean.round(_DECIMALS).tolist(), nonzero_std


def count_classes(labels: NDArray[Any], num_classes: int) -> tuple[int, ...]:
    """Return the number of examples in each class."""
    return tuple(np.bincount(labels, minlength=num_classes).tolist())
