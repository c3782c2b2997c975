"""Turn an image that a hook logs into a PNG file's bytes."""

from __future__ import annotations

import io
import math
from typing import Any

import torch
from PIL import Image
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from harness.errors import RunError

_CHANNEL_COUNTS = (1, 3, 4)


def encode_png(image: Any) -> bytes:
    """Encode a PIL image, or a tensor as `Engine.log_image` takes it."""
    if not isinstance(image, Image.Image):
        image = to_pil_image(_as_bytes(torch.as_tensor(image).detach().cpu()))
    file = io.BytesIO()
    image.save(file, format="PNG")
    return file.getvalue()


def _as_bytes(pixels: torch.Tensor) -> torch.Tensor:
    """Return one image of shape (channels, height, width), with values from 0 to 255."""
    if pixels.ndim == 2:
        pixels = pixels[None]
    if pixels.ndim not in (3, 4) or pixels.shape[-3] not in _CHANNEL_COUNTS:
        raise RunError(
            "an image's shape must be (H, W), (C, H, W) or (N, C, H, W) with 1, 3 or 4 channels, "
            f"not {tuple(pixels.shape)}"
        )
    if pixels.dtype != torch.uint8:
        pixels = (pixels.float().nan_to_num().clamp(0, 1) * 255).round().byte()
    if pixels.ndim == 4:
        pixels = make_grid(pixels, nrow=max(8, math.isqrt(len(pixels))), padding=1)
    return pixels
