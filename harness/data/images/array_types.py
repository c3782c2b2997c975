"""Bring arrays from the types and shapes that people save them in to those that a feed takes.

An array that can't be used raises `ValueError`. Its `name` is only for that message.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.data.chunks import row_chunks

_MAX_CLASSES = 10**6
_MAX_CHANNELS = 4
_USUAL_CHANNELS = (1, 3)
_TO_CHANNELS_LAST = (0, 2, 3, 1)
_TO_CHANNELS_FIRST = (0, 3, 1, 2)
# How far rounding to a float may have moved a pixel's level from a whole number.
_LEVEL_TOLERANCE = 1e-3
_FLOAT16_LEVEL_TOLERANCE = 0.1


class NotPixels(ValueError):
    """Images can't be turned into bytes on the scale that the training set's were."""


def pixel_scale(inputs: NDArray[Any]) -> int | None:
    """Return the factor that would turn images into bytes: 255 if none is above 1, or else 1.

    It is None for inputs that are bytes already, or are no images.
    """
    is_convertible = inputs.ndim == 4 and inputs.dtype.kind in "biuf" and inputs.dtype != "uint8"
    if not is_convertible or not inputs.size:
        return None
    return 255 if inputs.max() <= 1 else 1


def convert_inputs(name: str, inputs: NDArray[Any], scale: int | None) -> NDArray[Any]:
    """Return pixels as uint8 NHWC, and any other inputs as the float32 that the model will get.

    Images of another type than uint8 are pixels if they have a `scale`. If that does not turn them
    into bytes, `NotPixels` is raised.
    """
    inputs = _check_numbers(name, inputs)
    if inputs.ndim > 4:
        raise ValueError(f"{name} is {inputs.shape}, and images must be (N,H,W,C)")
    if inputs.ndim == 4:
        return _convert_images(name, inputs, scale)
    if inputs.ndim == 3 and inputs.dtype == "uint8":  # grey images
        return inputs[..., None]
    if inputs.ndim == 1:  # a single feature
        inputs = inputs[:, None]
    return inputs.astype("float32", copy=False)


def convert_targets(name: str, targets: NDArray[Any], wanted: str | None) -> NDArray[Any]:
    """Return classes as int64 of shape (N,), and values to regress on as float32 of shape (N, D).

    `wanted` is "classes", "values" or None. Integers are classes unless it is "values". Floats are
    values, unless it is "classes" and they are all whole numbers.
    """
    targets = _check_numbers(name, targets).reshape(len(targets), -1)
    if targets.dtype.kind == "f":
        are_classes = wanted == "classes" and (targets % 1 == 0).all()
    else:
        are_classes = wanted != "values"
    if not are_classes:
        return targets.astype("float32", copy=False)
    if targets.shape[1] > 1:
        raise ValueError(f"{name} must have one class a row. If it is one-hot, save y.argmax(1)")
    lowest = targets.min()
    highest = targets.max()
    if lowest < 0 or int(highest) >= _MAX_CLASSES:
        raise ValueError(f"{name} runs from {lowest} to {highest}, and classes count from 0")
    return targets[:, 0].astype("int64")


def _check_numbers(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` in C order, if it holds finite real numbers."""
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not {array.dtype}")
    if array.dtype.kind == "f" and not all(np.isfinite(rows).all() for rows in row_chunks(array)):
        raise ValueError(f"{name} holds NaN or infinity")
    return np.ascontiguousarray(array)


def _convert_images(name: str, images: NDArray[Any], scale: int | None) -> NDArray[Any]:
    """Return four-dimensional inputs as uint8 NHWC if they are pixels, or else as float32 NCHW."""
    shape = images.shape
    channels_first = shape[1] in _USUAL_CHANNELS and shape[3] not in _USUAL_CHANNELS
    if images.dtype == "uint8":
        if channels_first:
            raise ValueError(f"{name} {shape} has its channels first: save x.transpose(0, 2, 3, 1)")
        return images

    if channels_first:
        images = images.transpose(_TO_CHANNELS_LAST)
    elif shape[3] > _MAX_CHANNELS:
        raise ValueError(f"{name} is {images.dtype} {shape}, and images have 1 to 4 channels")
    if scale:
        pixels = _recover_pixels(images, scale)
        if pixels is None:
            raise NotPixels(f"{name} differs from x_train, whose values are bytes over {scale}")
        return pixels
    return images.transpose(_TO_CHANNELS_FIRST).astype("float32", copy=False)


def _recover_pixels(images: NDArray[Any], scale: int) -> NDArray[Any] | None:
    """Return the bytes that give `images` when they are divided by `scale`, if there are any."""
    if images.min() < 0 or images.max() > 255 / scale:
        return None
    tolerance = _FLOAT16_LEVEL_TOLERANCE if images.dtype == "float16" else _LEVEL_TOLERANCE
    pixels = np.empty(images.shape, np.uint8)
    for image_chunk, pixel_chunk in zip(row_chunks(images), row_chunks(pixels), strict=True):
        levels = image_chunk.astype("float32") * scale
        pixel_chunk[...] = levels.round()
        if np.abs(levels - pixel_chunk).max() > tolerance:
            return None
    return pixels
