"""Saved weights must get other images on the scale of those that they were trained on."""

from __future__ import annotations

from harness.store.schema import Config, DataInfo

UNLIKE = (
    "is null, so these images are standardised by their own statistics, and the model's training "
    "inputs were not. Set data.mean and data.std as those were prepared: 0 and 1 give pixels / 255"
)


def keep_normalisation(data: Config, trained_on: DataInfo) -> None:
    """Fill in the `mean` and `std` that would be measured anew."""
    for key in ("mean", "std"):
        if data.get(key, 0) is None and getattr(trained_on, key):
            data[key] = list(getattr(trained_on, key))


def is_unlike(data: Config, trained_on: DataInfo, info: DataInfo) -> bool:
    return bool(info.mean and not trained_on.mean and data.get("mean") is None)
