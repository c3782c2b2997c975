"""Refuse to go on with a sweep whose data is no longer what its finished jobs were scored on."""

from __future__ import annotations

from collections.abc import Mapping

from harness.config.plan import Plan
from harness.errors import InputError
from harness.store.schema import Config
from harness.store.secrets import without_secrets
from harness.store.sweep import SweepFolder
from harness.store.trust import require_trusted_run
from harness.system.process import load_torch


def refuse_changed_data(folder: SweepFolder, configs: Mapping[str, Config]) -> None:
    """Check the data of each job that has its scores, and is ranked with the jobs in `configs`.

    Those are by the names of their folders. A job that is yet to finish checks its own data. The
    same data is loaded only once.
    """
    data_in_use = {_describe_data(config): config["data"] for config in configs.values()}
    checked = set()
    for run in folder.runs():
        result = run.result()
        has_scores = result.over or result.status == "pruned"
        if not (has_scores and "data" in result.inputs):
            continue
        try:
            config = configs.get(run.path.name) or run.config()
        except InputError:
            continue  # the report will say that it is damaged
        data = _describe_data(config)
        if data not in data_in_use or (data, result.inputs["data"]) in checked:
            continue
        if run.path.name not in configs:
            require_trusted_run(run, config)
            config = config | {"data": data_in_use[data]}  # which has the secrets
        load_torch()
        from harness.run.data import check_data_of_stored_run

        check_data_of_stored_run(run, Plan(config))
        checked.add((data, result.inputs["data"]))


def _describe_data(config: Config) -> str:
    return repr(without_secrets(config)["data"])
