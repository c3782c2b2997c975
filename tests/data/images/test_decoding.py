"""Image files of every mode are decoded as a viewer shows them."""

import numpy as np
import pytest
from PIL import Image

from harness.data.images.decoding import decode_image

GREY = np.arange(0, 240, 8, dtype=np.uint8).reshape(6, 5)
GREY_AS_RGB = np.stack([GREY] * 3, -1)
BLACK_ON_WHITE = 255 - GREY_AS_RGB


def drawing(level):
    """Return an image of one grey `level`, whose opacity is `GREY`."""
    return Image.merge("LA", [Image.new("L", (5, 6), level), Image.fromarray(GREY)])


def palette_drawing():
    """Return the same picture as `drawing(0)`, with its opacity in a palette."""
    image = Image.fromarray(GREY, "P")
    image.putpalette([0] * 768)
    image.info["transparency"] = bytes(range(256))
    return image


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.png", drawing(0), BLACK_ON_WHITE),
        ("a.png", drawing(0).convert("RGBA"), BLACK_ON_WHITE),
        ("a.tif", drawing(0).convert("RGBA"), BLACK_ON_WHITE),
        ("a.png", palette_drawing(), BLACK_ON_WHITE),
        ("a.png", drawing(255), GREY_AS_RGB),  # on black, since white would hide it
        ("a.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY_AS_RGB),
        ("a.tif", Image.fromarray(GREY.astype(np.uint16) * 257), GREY_AS_RGB),
        ("a.pgm", Image.fromarray(GREY.astype(np.int32) * 257), GREY_AS_RGB),
        ("a.tif", Image.fromarray(GREY.astype(np.float32) / 255), GREY_AS_RGB),
        ("a.tif", Image.fromarray(BLACK_ON_WHITE).convert("CMYK"), BLACK_ON_WHITE),
        ("a.png", Image.fromarray(GREY > 99), (GREY_AS_RGB > 99) * 255),
    ],
    ids=range(11),
)
def test_every_mode_is_read_as_a_viewer_shows_it(name, image, expected):
    image.save(name)
    assert decode_image(name, None).tolist() == expected.tolist()


def test_a_colour_that_is_marked_transparent_becomes_white():
    Image.fromarray(GREY).save("a.png", transparency=8)
    assert decode_image("a.png", None)[0, :3, 0].tolist() == [0, 255, 16]
