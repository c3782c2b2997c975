"""Write an image or a text that a hook logs, and tell the other hooks of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from harness.engine.randomness import preserve_generators
from harness.store.samples import write_sample

if TYPE_CHECKING:
    from harness.engine.loop import Engine


def log_image(engine: Engine, name: str, image: Any) -> None:
    """Log an image as a PNG file."""
    from harness.engine.images import encode_png  # torchvision is slow to import

    _log_sample(engine, name, ".png", encode_png(image))


def log_text(engine: Engine, name: str, text: str) -> None:
    """Log a text as a file in UTF-8."""
    _log_sample(engine, name, ".txt", str(text).encode(errors="replace"))


def _log_sample(engine: Engine, name: str, suffix: str, content: bytes) -> None:
    if engine.world.rank != 0:
        return
    with preserve_generators():  # a tracker's client may draw random numbers
        sample = write_sample(engine.folder, name, engine.step, suffix, content)
        engine.emit("on_sample", sample)
