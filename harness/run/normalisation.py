"""Give saved weights new images on the scale of those that they were trained on."""

from __future__ import annotations

from harness.store.schema import Config, DataInfo

SCALE_MISMATCH = (
    "is null, so these images are standardised by their own statistics, and the model's training "
    "inputs were not. Set data.mean and data.std as those were prepared: 0 and 1 give pixels / 255"
)
"""What to say of `data.mean` when `has_scale_mismatch`."""


def keep_normalisation(data: Config, trained_on: DataInfo) -> None:
    """Fill in the `mean` and `std` of a `data` section that would otherwise measure its own."""
    for key, statistics in {"mean": trained_on.mean, "std": trained_on.std}.items():
        if key in data and data[key] is None and statistics:
            data[key] = list(statistics)


def has_scale_mismatch(data: Config, trained_on: DataInfo, info: DataInfo) -> bool:
    """Return whether new data standardises itself, where the training data was used as it came."""
    return bool(info.mean and not trained_on.mean and data.get("mean") is None)
