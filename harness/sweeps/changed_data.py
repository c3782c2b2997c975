"""Refuse to go on with a sweep whose data is no longer what its finished jobs were scored on."""

from __future__ import annotations

from collections.abc import Mapping

from harness.config.plan import Plan
from harness.errors import InputError
from harness.store.schema import Config
from harness.store.sweep import SweepFolder
from harness.system.process import load_torch


def refuse_changed_data(folder: SweepFolder, configs: Mapping[str, Config]) -> None:
    """Check the data of each job that has its scores, and is ranked with the jobs in `configs`.

    Those are by the names of their folders. A job that is yet to finish checks its own data. The
    same data is loaded only once.
    """
    data_in_use = {repr(config["data"]) for config in configs.values()}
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
        data = repr(config["data"])
        if data not in data_in_use or (data, result.inputs["data"]) in checked:
            continue
        load_torch()
        from harness.run.data import check_data_of_stored_run

        check_data_of_stored_run(run, Plan(config))
        checked.add((data, result.inputs["data"]))
