"""Refuse to start a sweep's job from a model's folder whose weights its siblings did not get.

`model.name` may be a folder, such as a run's export, that is written again between two starts.
"""

from __future__ import annotations

from pathlib import Path

from harness.errors import InputError
from harness.store.documents import read_json, write_json
from harness.store.origins import ORIGINS_FOLDER
from harness.store.schema import Config
from harness.store.sweep import SweepFolder
from harness.sweeps.origins import has_begun
from harness.system.process import load_torch


def refuse_changed_models(folder: SweepFolder, configs: list[Config]) -> None:
    """Record the checksums of the models that these jobs will load, or compare with the record."""
    names = {name for name in map(_local_model, configs) if name}
    if not names:
        return
    load_torch()
    from harness.store.checkpoint import file_checksums

    record_file = folder.path / ORIGINS_FOLDER / "models.json"
    record = (read_json(record_file) or {}).get("checksums", {})
    in_use = {_local_model(run.config()) for run in folder.runs() if has_begun(run)}
    for name in sorted(names):
        checksums = file_checksums([*Path(name).glob("*.safetensors"), *Path(name).glob("*.bin")])
        if name in in_use and record.get(name, checksums) != checksums:
            cause = (
                f"the weights in {name} have changed since this sweep's other jobs started from "
                "them. Put them back, or use another hydra.sweep.dir"
            )
            raise InputError("model.name", cause)
        record[name] = checksums
    record_file.parent.mkdir(exist_ok=True)
    write_json(record_file, {"checksums": record})


def _local_model(config: Config) -> str | None:
    """Return the folder that a job loads its published weights from, if that is no hub's."""
    model = config["model"]
    if config.get("parent") or not str(model.get("_target_")).startswith("harness.models."):
        return None
    name = str(model.get("name") or "").removeprefix("local-dir:")  # timm's way to name a folder
    return name if name and Path(name).is_dir() else None
