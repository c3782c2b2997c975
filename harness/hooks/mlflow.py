"""Log a run to MLflow."""

from __future__ import annotations

import logging
import os
import re
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import require_extra
from harness.hooks.tracker import Rows, Tracker, flat_config, read_tracker_file
from harness.store.documents import write_json
from harness.store.samples import LoggedSample
from harness.store.schema import Result
from harness.store.settings import format_value

if TYPE_CHECKING:
    from harness.engine.loop import Engine

_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED"}
"""MLflow's word for how a run ended. Any other end is FAILED."""

_ENVIRONMENT_DEFAULTS = {
    # With MLflow's own, a server that is down would hold up training for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ALLOW_FILE_STORE": "true",  # the only local store that mlflow-skinny has
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_MAX_PARAM_LENGTH = 6000


class MLflow(Tracker):
    """A hook that logs the config, each evaluation and one update in `every` to MLflow.

    `uri` defaults to MLFLOW_TRACKING_URI, or else ./mlruns. `experiment` defaults to
    MLFLOW_EXPERIMENT_NAME, or else `lr-harness`, and `name` to the name of the run folder.
    The jobs of a sweep are children of one MLflow run.
    """

    def __init__(
        self,
        uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        every: int = 1,
    ) -> None:
        super().__init__(every)
        require_extra("hooks.mlflow", "mlflow", "mlflow")
        self.uri = uri
        self.experiment = experiment
        self.name = name
        # `open` connects, once the run has passed its checks and begun.
        self._client: Any = None
        self._run_id = ""

    def open(self, engine: Engine, run_id: str | None, sweep: Path | None) -> str:
        """Go on with the MLflow run `run_id` if it still exists, or else start one."""
        for key, value in _ENVIRONMENT_DEFAULTS.items():
            os.environ.setdefault(key, value)
        from filelock import FileLock
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        uri = self._tracking_uri()
        # Jobs that start together must not each make the store, the experiment and the parent.
        lock = FileLock((sweep or engine.folder) / ".mlflow.lock")
        with lock, warnings.catch_warnings(action="ignore"):
            self._client = MlflowClient(uri)
            if self._is_active(run_id):
                self._run_id = str(run_id)
                self._client.update_run(run_id, "RUNNING")
                return self._run_id
            tags = {}
            if sweep:
                tags["mlflow.parentRunId"] = self._find_or_create_parent(sweep)
            self._run_id = self._create_run(str(self.name or engine.folder.name), tags)
        self._log_config(engine)
        return self._run_id

    def send(self, rows: Rows) -> None:
        """Log the rows as one batch of metrics."""
        from mlflow.entities import Metric

        milliseconds = int(1000 * time.time())
        metrics = []
        for step, values in rows:
            for name, value in values.items():
                metrics.append(Metric(_valid_key(name), value, milliseconds, step))
        self._client.log_batch(self._run_id, metrics)

    def send_sample(self, sample: LoggedSample) -> None:
        """Log an image's or a text's file as an artifact, under `samples`."""
        self._client.log_artifact(self._run_id, str(sample.path), "samples")

    def close(self, result: Result, summary: dict[str, float]) -> None:
        """Log the summary at the last step, and mark the MLflow run as ended."""
        self.send([(result.step, summary)])
        self._client.set_tag(self._run_id, "status", result.status)
        self._client.set_terminated(self._run_id, _MLFLOW_STATUS.get(result.status, "FAILED"))

    def _tracking_uri(self) -> str:
        """Return where to log. A plain path becomes an absolute `file:` URI."""
        uri = str(self.uri or os.environ.get("MLFLOW_TRACKING_URI") or "mlruns")
        if ":" in uri or uri == "databricks":
            return uri
        return Path(uri).expanduser().absolute().as_uri()

    def _log_config(self, engine: Engine) -> None:
        from mlflow.entities import Param

        params = []
        for key, value in flat_config(engine).items():
            params.append(Param(_valid_key(key), format_value(value)[:_MAX_PARAM_LENGTH]))
        self._client.log_batch(self._run_id, params=params)

    def _is_active(self, run_id: str | None) -> bool:
        """Return whether MLflow has this run, and it has not been deleted."""
        from mlflow.exceptions import MlflowException

        if not run_id:
            return False
        try:
            run = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise
        return bool(run.info.lifecycle_stage == "active")

    def _create_run(self, name: str, tags: dict[str, str]) -> str:
        """Create an MLflow run, and its experiment if need be. Return the run's id."""
        experiment_name = str(
            self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "lr-harness"
        )
        experiment = self._client.get_experiment_by_name(experiment_name)
        if experiment:
            experiment_id = experiment.experiment_id
        else:
            experiment_id = self._client.create_experiment(experiment_name)
        run = self._client.create_run(experiment_id, tags=tags, run_name=name)
        return str(run.info.run_id)

    def _find_or_create_parent(self, sweep: Path) -> str:
        """Return the id of the MLflow run that stands for the sweep, whose folder remembers it."""
        tracker_file = sweep / "mlflow.json"
        run_id = read_tracker_file(tracker_file).get("id")
        if not self._is_active(run_id):
            run_id = self._create_run(sweep.name, {})
            self._client.set_terminated(run_id)
            write_json(tracker_file, {"id": run_id})
        return str(run_id)


def _valid_key(name: str) -> str:
    """Replace the characters that MLflow refuses in the name of a metric or a parameter."""
    return re.sub(r"[^\w./ -]", "_", name)
