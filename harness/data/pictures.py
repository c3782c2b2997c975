"""Decode an image file to RGB, as a viewer shows it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from harness.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image


def decoded(file: str, size: int | None, composite: bool = True) -> NDArray[Any]:
    """Without `composite`, transparency is dropped, as runs of format 1 did."""
    import numpy as np
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as opened:
            ImageOps.exif_transpose(opened, in_place=True)
            image = _in_eight_bits(opened) if opened.mode.startswith(("I", "F")) else opened
            if image.has_transparency_data:
                image = image.convert("RGBA")
                image = _on_a_background(image) if composite else image
            rgb = image.convert("RGB")
            return np.asarray(rgb if size is None else ImageOps.fit(rgb, (size, size)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError("path", f"{file} can't be read as an image: {error}") from error


def is_an_image(file: str) -> bool:
    """By its content."""
    from PIL import Image

    try:
        Image.open(file).close()
    except (OSError, ValueError):
        return False
    except Image.DecompressionBombError:
        pass
    return True


def _in_eight_bits(image: Image) -> Image:
    import numpy as np
    from PIL.Image import fromarray

    values = np.asarray(image)
    is_deep = image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
    white = 1 if image.mode == "F" else 65535 if is_deep else 255
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its 32-bit values run from {values.min()} to {values.max()}, and nothing says which "
            "is white. Save it with 8 or 16 bits"
        )
    return fromarray((values * (255 / white)).round().astype(np.uint8))


def _on_a_background(image: Image) -> Image:
    """White, unless the drawing is white too and would vanish."""
    from PIL.Image import alpha_composite, new

    shown = alpha_composite(new("RGBA", image.size, "white"), image)
    if shown.getextrema() == ((255, 255),) * 4 and image.getchannel("A").getbbox():
        return alpha_composite(new("RGBA", image.size, "black"), image)
    return shown
