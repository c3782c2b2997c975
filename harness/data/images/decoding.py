"""Decode image files to RGB, as a viewer shows them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from harness.errors import InputError

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray
    from PIL.Image import Image

    from harness.data.splits import Rows

_ALL_WHITE = ((255, 255),) * 4
"""The lowest and the highest value in each channel of an RGBA image that is plain white."""


@dataclass(frozen=True)
class SplitDecoder:
    """Decodes the image files of a run's splits, all of which must come out in one shape."""

    files: Mapping[str, Sequence[str]]
    """By the name of the split."""
    image_size: int | None
    shape: tuple[int, ...]
    """Of the first training image, once decoded: (height, width, channels)."""
    composite: bool = True
    """See `decode_image`."""

    def decode(self, split: str, rows: Sequence[int] | Rows) -> NDArray[Any]:
        """Return the images at these rows of `split`, as uint8 NHWC."""
        import numpy as np

        images = np.empty((len(rows), *self.shape), np.uint8)
        for index, row in enumerate(rows):
            file = self.files[split][row]
            image = decode_image(file, self.image_size, self.composite)
            if image.shape != self.shape:
                raise InputError(
                    "image_size",
                    f"set it, since sizes differ: {file} is {image.shape[1]}x{image.shape[0]}, "
                    f"and {self.files['train'][0]} is {self.shape[1]}x{self.shape[0]}",
                )
            images[index] = image
        return images

    def read_batch(self, split: str, epoch: int, rows: Rows) -> torch.Tensor:
        """Return the same images as `decode`, as the tensor that a `WorkerFeed` reads."""
        import torch

        return torch.from_numpy(self.decode(split, rows))


def decode_image(file: str, size: int | None, composite: bool = True) -> NDArray[Any]:
    """Return an image as uint8 of shape (height, width, 3), turned as its EXIF data says.

    With a `size`, it is scaled and cropped to a square with that side. With `composite`, a
    transparent image is laid on a background. Without it, the transparency is dropped.
    """
    import numpy as np
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as opened:
            ImageOps.exif_transpose(opened, in_place=True)
            image: Image.Image = opened
            if image.mode.startswith(("I", "F")):  # integers of 16 or 32 bits, or floats
                image = _to_eight_bits(image)
            if image.has_transparency_data:
                image = image.convert("RGBA")
                if composite:
                    image = _lay_on_background(image)
            image = image.convert("RGB")
            if size is not None:
                image = ImageOps.fit(image, (size, size))
            return np.asarray(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError("path", f"{file} can't be read as an image: {error}") from error


def has_image_content(file: str) -> bool:
    """Return whether the file begins as an image does, whatever its name is."""
    from PIL import Image

    try:
        Image.open(file).close()
    except (OSError, ValueError):
        return False
    except Image.DecompressionBombError:  # it is an image, which `decode_image` will refuse
        return True
    return True


def _to_eight_bits(image: Image) -> Image:
    """Scale a grey image of deep integers or of floats to bytes. Pillow's `convert` would clip."""
    import numpy as np
    from PIL.Image import fromarray

    values = np.asarray(image)
    if image.mode == "F":
        white = 1
    elif image.mode.startswith("I;16") or image.format in ("PNG", "PPM"):
        white = 65535  # these formats have 16 bits at most, though Pillow may open them with 32
    else:
        white = 255
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its 32-bit values run from {values.min()} to {values.max()}, and nothing says which "
            "is white. Save it with 8 or 16 bits"
        )
    return fromarray((values * (255 / white)).round().astype(np.uint8))


def _lay_on_background(image: Image) -> Image:
    """Lay an RGBA image on white, or on black if the drawing is white too and would vanish."""
    from PIL.Image import alpha_composite, new

    on_white = alpha_composite(new("RGBA", image.size, "white"), image)
    if on_white.getextrema() == _ALL_WHITE and image.getchannel("A").getbbox():
        return alpha_composite(new("RGBA", image.size, "black"), image)
    return on_white
