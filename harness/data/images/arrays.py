"""The data sources for a NumPy .npz file: the user's own, and the digits in the package."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from harness.data.cache import decode_once
from harness.data.images import npz
from harness.data.images.labelled import Labelled, splits_fingerprint
from harness.data.images.source import ImageSource
from harness.data.paths import check_path, config_key
from harness.engine.feed import Feed
from harness.errors import InputError

if TYPE_CHECKING:
    import torch

# Decompressing is the only decoding that a .npz file needs, so only a large one is worth sharing
# among the jobs of a sweep.
_SHARED_ABOVE_BYTES = 2**24
_DIGITS_TRAIN_SIZE = 1437


@dataclass(frozen=True, kw_only=True)
class Arrays(ImageSource):
    """The arrays in the NumPy .npz file at `path`.

    The file holds `x_train`, `y_train`, `x_test` and `y_test`, and optionally `x_val` and `y_val`.
    Inputs are images (NHWC, or uint8 NHW for grey), or features that are used as they are. Targets
    are values under a task that regresses. Otherwise integers are classes, and so are whole floats
    under a task that classifies.

    >>> data = Arrays(path="mine.npz", batch_size=32)
    """

    path: str | Path | None = None
    task_targets: tuple[str, ...] | None = field(default=None, init=False, repr=False)
    """The kinds of target that the run's task takes. The run fills this in."""
    model_classes: int | None = field(default=None, init=False, repr=False)
    """How many classes the model of a branch has. The run fills this in."""

    def file(self) -> Path:
        """Return the path of the .npz file."""
        return check_path("path", self.path, npz.EXPECTED)

    def holds_out_by_default(self) -> bool:
        """Return whether the file has no validation set."""
        return not npz.has_validation_set(self.file())

    def stored_size(self) -> int:
        """Return the number of training examples in the file, reading only their targets."""
        return npz.count_training_examples(self.file())

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        """Read the file, and return a feed that keeps its arrays on the device, if they fit."""
        stored = self._read_parts(scratch)
        parts = dict(stored.parts)
        train = parts["train"]
        if train.inputs.dtype != "uint8":
            self._refuse_image_settings()

        if train.has_classes:
            highest_class = max(int(part.targets.max()) for part in parts.values())
            num_classes = max(highest_class + 1, self.model_classes or 0)
        else:
            num_classes = train.targets.shape[-1]

        parts |= self._read_extra_sets(stored, num_classes)
        splits, arrays = self.split_arrays(parts)
        return self.build_memory_feed(
            splits,
            arrays,
            seed,
            device,
            num_classes=num_classes,
            targets="classes" if train.has_classes else "values",
            fingerprints_without={
                "validation_aliases": self._fingerprint_without_aliases,
                "shared_scale": partial(self._fingerprint_without_shared_scale, num_classes),
            },
        )

    def _read_parts(self, scratch: Path | None) -> npz.StoredParts:
        path = self.file()
        stat = path.stat()
        return decode_once(
            npz.read_parts,
            scratch if stat.st_size > _SHARED_ABOVE_BYTES else None,
            path=path,
            modified_ns=stat.st_mtime_ns,
            wanted_targets=self._wanted_targets,
            holds_out=bool(self.val_fraction),
        )

    def _read_extra_sets(self, stored: npz.StoredParts, num_classes: int) -> dict[str, Labelled]:
        parts = {}
        for split, file in self.extra_sets.items():
            key = config_key(split)
            path = check_path(key, file, "a .npz file with x and y")
            parts[split] = npz.read_validation_set(path, key, stored, num_classes)
        return parts

    @property
    def _wanted_targets(self) -> str | None:
        """The kind of target that the task takes, if it takes only one."""
        kinds = self.task_targets or ()
        return kinds[0] if len(kinds) == 1 else None

    def _refuse_image_settings(self) -> None:
        """Refuse the settings that would have no effect, since the inputs are not pixels."""
        settings = {
            "crop_pad": self.crop_pad,
            "flip": self.flip,
            "mean": self.mean,
            "std": self.std,
        }
        for key, value in settings.items():
            if value:
                cause = f"applies to pixels of 0 to 255, and {self.file()} holds other values"
                raise InputError(key, cause)

    def _fingerprint_without_aliases(self) -> str | None:
        """Return the fingerprint with arrays such as `x_valid` ignored. None if there are none."""
        with npz.open_archive(self.file()) as archive:
            if npz.match_names(archive) == npz.match_names(archive, aliases=False):
                return None
        _, arrays = self.split_arrays(npz.read_parts(self.file(), aliases=False).parts)
        return splits_fingerprint(arrays)

    def _fingerprint_without_shared_scale(self, num_classes: int) -> str:
        """Return the fingerprint with each of the file's sets scaled as if it were alone."""
        stored = npz.read_parts(
            self.file(),
            wanted_targets=self._wanted_targets,
            holds_out=bool(self.val_fraction),
            shared_scale=False,
        )
        _, arrays = self.split_arrays(stored.parts | self._read_extra_sets(stored, num_classes))
        return splits_fingerprint(arrays)


@dataclass(frozen=True, kw_only=True)
class Digits(Arrays):
    """The 1,797 handwritten digits of Alpaydin and Kaynak (CC BY 4.0), which ship with the package.

    They are grey images of 8x8 pixels: 1,437 to train on and 360 to test on.
    `harness/data/images/digits.md` says where they come from.

    >>> data = Digits(batch_size=32)
    """

    path: None = field(default=None, init=False)

    def file(self) -> Path:
        """Return the path of the .npz file inside the package."""
        return Path(__file__).with_name("digits.npz")

    def holds_out_by_default(self) -> bool:
        """Return True, since the digits have only a training and a test set."""
        return True

    def stored_size(self) -> int:
        """Return the number of training examples, without opening the file."""
        return _DIGITS_TRAIN_SIZE

    @property
    def _wanted_targets(self) -> str:
        """Digits are classes, whatever the task, so one that regresses on them is refused."""
        return "classes"
