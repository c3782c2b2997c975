"""Log to MLflow."""

from __future__ import annotations

import logging
import os
import re
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import require_extra
from harness.hooks.tracker import Rows, Tracker, remembered, settings
from harness.store.documents import write_json
from harness.store.schema import Result
from harness.store.settings import format_value

if TYPE_CHECKING:
    from harness.engine.loop import Engine

_STATUS = {"finished": "FINISHED", "stopped": "KILLED"}
_DEFAULTS = {
    # With MLflow's own, a server that is down would hold up training for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ALLOW_FILE_STORE": "true",  # the only local store that mlflow-skinny has
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class MLflow(Tracker):
    """Null is MLFLOW_TRACKING_URI, or else ./mlruns. A sweep's jobs are children of one run."""

    def __init__(
        self,
        uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        every: int = 1,
    ) -> None:
        super().__init__(every)
        require_extra("hooks.mlflow", "mlflow", "mlflow")
        self.uri, self.experiment, self.name = uri, experiment, name

    def open(self, engine: Engine, run_id: str | None, sweep: Path | None) -> str:
        for key, value in _DEFAULTS.items():
            os.environ.setdefault(key, value)
        from filelock import FileLock
        from mlflow import MlflowClient
        from mlflow.entities import Param

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        uri = str(self.uri or os.environ.get("MLFLOW_TRACKING_URI") or "mlruns")
        uri = (
            uri if ":" in uri or uri == "databricks" else Path(uri).expanduser().absolute().as_uri()
        )
        # Jobs that start together must not each make the store, the experiment and the parent.
        with (
            FileLock((sweep or engine.folder) / ".mlflow.lock"),
            warnings.catch_warnings(action="ignore"),
        ):
            self._client: Any = MlflowClient(uri)
            if self._is_there(run_id):
                self._id = str(run_id)
                self._client.update_run(run_id, "RUNNING")
                return self._id
            tags = {"mlflow.parentRunId": self._parent(sweep)} if sweep else {}
            self._id = self._create(str(self.name or engine.folder.name), tags)
        params = [
            Param(_key(key), format_value(value)[:6000]) for key, value in settings(engine).items()
        ]
        self._client.log_batch(self._id, params=params)
        return self._id

    def send(self, rows: Rows) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [Metric(_key(k), v, now, step) for step, own in rows for k, v in own.items()]
        self._client.log_batch(self._id, metrics)

    def close(self, result: Result, summary: dict[str, float]) -> None:
        self.send([(result.step, summary)])
        self._client.set_tag(self._id, "status", result.status)
        self._client.set_terminated(self._id, _STATUS.get(result.status, "FAILED"))

    def _is_there(self, run_id: str | None) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            return bool(run_id and self._client.get_run(run_id).info.lifecycle_stage == "active")
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise

    def _create(self, name: str, tags: dict[str, str]) -> str:
        title = str(self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "lr-harness")
        found = self._client.get_experiment_by_name(title)
        experiment = found.experiment_id if found else self._client.create_experiment(title)
        return str(self._client.create_run(experiment, tags=tags, run_name=name).info.run_id)

    def _parent(self, sweep: Path) -> str:
        run_id = remembered(sweep / "mlflow.json").get("id")
        if not self._is_there(run_id):
            run_id = self._create(sweep.name, {})
            self._client.set_terminated(run_id)
            write_json(sweep / "mlflow.json", {"id": run_id})
        return str(run_id)


def _key(name: str) -> str:
    """MLflow refuses other characters."""
    return re.sub(r"[^\w./ -]", "_", name)
