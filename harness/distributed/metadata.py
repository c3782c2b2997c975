"""Read the metadata of torch's distributed checkpoint without running code from it.

torch keeps it as a pickle, and its own reader calls whatever that names.
"""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata

# `BytesStorageMetadata` is left out on purpose: torch unpickles the entries that it describes.
_ALLOWED_NAMES = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
    "pathlib": ("PosixPath", "WindowsPath"),
    "pathlib._local": ("PosixPath", "WindowsPath"),  # where Python 3.13 has them
}


class PlainMetadataReader(FileSystemReader):
    """A reader of a folder of shards, whose metadata may describe tensors and nothing else."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        """Return the folder's metadata, or raise `pickle.UnpicklingError` if it names code."""
        with Path(self.path, ".metadata").open("rb") as file:
            metadata: Metadata = _PlainUnpickler(file).load()
        return metadata


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or name in _ALLOWED_NAMES.get(module, ())):
            raise pickle.UnpicklingError(f"{module}.{name}")
        return super().find_class(module, name)
