"""A job's hash changes when its data or rates file moves. This finds its folder all the same."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness.config.plan import Plan
from harness.errors import InputError
from harness.store.changes import config_hash, identity_keys
from harness.store.folder import RunFolder
from harness.store.schema import Config
from harness.store.settings import as_list, is_location
from harness.system.process import load_torch


class UnclaimedRuns:
    """The runs in a sweep's folder that no job of the grid matches by its hash."""

    def __init__(self, runs: Iterable[RunFolder]) -> None:
        self._candidates: dict[str, list[tuple[RunFolder, Config]]] = {}
        self._fingerprints: dict[str, str] = {}
        for run in runs:
            with suppress(InputError):  # a folder that can't be read is nobody's
                config = run.config()
                self._candidates.setdefault(_hash_without_paths(config), []).append((run, config))

    def claim(self, config: Config) -> str | None:
        """Return the name of a run that is this job but for where its inputs lie, if there is one.

        The inputs must have the same content. A run can be claimed only once.
        """
        candidates = self._candidates.get(_hash_without_paths(config), [])
        for run, stored_config in candidates:
            with suppress(InputError):  # the job will be refused by its own checks
                if self._has_same_inputs(run, stored_config, Plan(config)):
                    candidates.remove((run, stored_config))
                    return run.path.name
        return None

    def _has_same_inputs(self, run: RunFolder, stored_config: Config, plan: Plan) -> bool:
        checksums = run.result().inputs
        if not checksums:
            # The run never began, so only the loss of its old inputs shows that they have moved.
            keys = identity_keys(stored_config)
            paths = [path for key in keys if is_location(key) for path in as_list(keys[key])]
            return not all(Path(path).exists() for path in paths)
        if any(checksums.get(key) != checksum for key, checksum in plan.files().items()):
            return False
        if stored_config["data"] == plan.config["data"]:
            return True
        return checksums["data"] == self._data_fingerprint(plan)

    def _data_fingerprint(self, plan: Plan) -> str:
        """This loads the data, so it is done once for all the jobs that have the same."""
        data = repr(plan.config["data"])
        if data not in self._fingerprints:
            load_torch()
            from harness.run.data import history_of_run, load_on_cpu

            feed = load_on_cpu(plan, None, history_of_run(None, plan))
            self._fingerprints[data] = feed.info.fingerprint
        return self._fingerprints[data]


def _hash_without_paths(config: Config) -> str:
    keys = identity_keys(config)
    blank_paths = {key: "" for key in keys if is_location(key) and key != "init_from"}
    return config_hash(keys | blank_paths)
