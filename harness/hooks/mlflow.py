"""Log a run to MLflow."""

from __future__ import annotations

import logging
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from harness.errors import require_extra
from harness.hooks.mlflow_keys import assign_key
from harness.hooks.tracker import (
    Progress,
    Rows,
    RunWasDeleted,
    TrackedRun,
    Tracker,
    read_tracker_file,
)
from harness.store.documents import write_json
from harness.store.samples import LoggedSample
from harness.store.schema import Result
from harness.store.settings import format_value

log = logging.getLogger(__name__)

_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED"}
"""MLflow's word for how a run ended. Any other end is FAILED."""

_ENVIRONMENT_DEFAULTS = {
    # With MLflow's own, a server that is down would hold up training for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_HTTP_RESPECT_RETRY_AFTER_HEADER": "false",  # a server may ask for a wait of hours
    "MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT": "60",
    "MLFLOW_DATABRICKS_ENDPOINT_HTTP_RETRY_TIMEOUT": "40",
    "MLFLOW_ALLOW_FILE_STORE": "true",  # for a `uri` that is a folder
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_MAX_PARAM_LENGTH = 6000
_LOCK_SECONDS = 60
_REFUSALS_OF_A_DELETED_RUN = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST", "INVALID_STATE")


class MLflow(Tracker):
    """A hook that logs the config, each evaluation and one update in `every` to MLflow.

    `uri` defaults to MLFLOW_TRACKING_URI, or else to the store that `mlflow ui` opens in the
    working directory. `experiment` defaults to MLFLOW_EXPERIMENT_NAME, or else `lr-harness`, and
    `name` to the name of the run folder. The jobs of a sweep are children of one MLflow run.
    """

    tracker_name = "mlflow"

    def __init__(
        self,
        uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        every: int = 1,
    ) -> None:
        super().__init__(every)
        require_extra("hooks.mlflow", "mlflow", "mlflow")
        if not (uri or os.environ.get("MLFLOW_TRACKING_URI")):
            # The default store is a database, which mlflow-skinny can't make by itself.
            require_extra("hooks.mlflow", "alembic", "mlflow")
        self.uri = uri
        self.experiment = experiment
        self.name = name
        # `open` connects, once the run has passed its checks and begun.
        self._client: Any = None
        self._run_id = ""
        self._keys_are_files = False

    def open(self, run: TrackedRun, saved: Progress) -> Progress:
        """Go on with the MLflow run that `saved` names if it still exists, or else start one."""
        for key, value in _ENVIRONMENT_DEFAULTS.items():
            os.environ.setdefault(key, value)
        from filelock import FileLock
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        uri = self._tracking_uri()
        self._keys_are_files = uri.startswith("file:")
        # Jobs that start together must not each make the store, the experiment and the parent.
        lock = FileLock((run.sweep or run.folder) / ".mlflow.lock", timeout=_LOCK_SECONDS)
        with lock, warnings.catch_warnings(action="ignore"):
            self._client = MlflowClient(uri)
            if self._is_active(saved.get("id")):
                self._run_id = saved["id"]
                self._client.update_run(self._run_id, "RUNNING")
                return saved
            if saved.get("id"):
                log.warning("mlflow: no longer has this run, so a new one gets all of its rows")
            tags = {}
            if run.sweep:
                tags["mlflow.parentRunId"] = self._find_or_create_parent(run.sweep)
            self._run_id = self._create_run(str(self.name or run.folder.name), tags)
        return {"id": self._run_id}

    def send_config(self, run: TrackedRun) -> None:
        """Log the settings as the MLflow run's parameters."""
        from mlflow.entities import Param

        # An attempt that was cut short may have logged some, and MLflow refuses another value.
        logged = self._client.get_run(self._run_id).data.params
        keys: dict[str, str] = {}
        params = []
        for name, value in run.flat_config().items():
            key = assign_key(name, keys, self._keys_are_files)
            if key not in logged:
                params.append(Param(key, format_value(value)[:_MAX_PARAM_LENGTH]))
        with self._noticing_deletion():
            self._client.log_batch(self._run_id, params=params)

    def send(self, rows: Rows) -> None:
        """Log the rows as one batch of metrics."""
        from mlflow.entities import Metric

        keys = self._progress.setdefault("keys", {})
        milliseconds = int(1000 * time.time())
        metrics = []
        for step, values in rows:
            for name, value in values.items():
                key = assign_key(name, keys, self._keys_are_files)
                metrics.append(Metric(key, float(value), milliseconds, step))  # a bool is refused
        with self._noticing_deletion():
            self._client.log_batch(self._run_id, metrics)

    def send_sample(self, sample: LoggedSample) -> None:
        """Log an image's or a text's file as an artifact, under `samples`."""
        with self._noticing_deletion():
            self._client.log_artifact(self._run_id, str(sample.path), "samples")

    def close(self, result: Result, summary: dict[str, float]) -> None:
        """Log the summary at the last step, and mark the MLflow run as ended."""
        self.send([(result.step, summary)])
        with self._noticing_deletion():
            self._client.set_tag(self._run_id, "status", result.status)
            self._client.set_terminated(self._run_id, _MLFLOW_STATUS.get(result.status, "FAILED"))

    def _tracking_uri(self) -> str:
        """Return where to log. A plain path becomes an absolute `file:` URI."""
        from mlflow import get_tracking_uri

        uri = str(self.uri or get_tracking_uri())
        if ":" in uri or uri == "databricks":
            return uri
        return Path(uri).expanduser().absolute().as_uri()

    @contextmanager
    def _noticing_deletion(self) -> Iterator[None]:
        """Raise `RunWasDeleted` if that is why MLflow refuses a call."""
        from mlflow.exceptions import MlflowException

        try:
            yield
        except MlflowException as error:
            # A server that is down is not asked again, which would double the wait.
            if error.error_code in _REFUSALS_OF_A_DELETED_RUN and not self._is_active(self._run_id):
                raise RunWasDeleted from error
            raise

    def _is_active(self, run_id: str | None) -> bool:
        """Return whether MLflow has this run, and neither it nor its experiment is deleted."""
        from mlflow.exceptions import MlflowException

        if not run_id:
            return False
        try:
            run = self._client.get_run(run_id).info
            experiment = self._client.get_experiment(run.experiment_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise
        return bool(run.lifecycle_stage == experiment.lifecycle_stage == "active")

    def _create_run(self, name: str, tags: dict[str, str]) -> str:
        """Create an MLflow run, and return its id."""
        run = self._client.create_run(self._find_or_create_experiment(), tags=tags, run_name=name)
        return str(run.info.run_id)

    def _find_or_create_experiment(self) -> str:
        """Return the experiment's id. A deleted one keeps its name, so its successor is numbered.

        To restore it would bring back the runs that were deleted with it.
        """
        wanted = str(self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "lr-harness")
        name = wanted
        numbers = count(2)
        experiment = self._client.get_experiment_by_name(name)
        while experiment and experiment.lifecycle_stage != "active":
            name = f"{wanted}-{next(numbers)}"
            experiment = self._client.get_experiment_by_name(name)
        if name != wanted:
            log.warning("mlflow: the experiment %s was deleted, so this run is in %s", wanted, name)
        if experiment:
            return str(experiment.experiment_id)
        return str(self._client.create_experiment(name))

    def _find_or_create_parent(self, sweep: Path) -> str:
        """Return the id of the MLflow run that stands for the sweep, whose folder remembers it."""
        tracker_file = sweep / "mlflow.json"
        run_id = read_tracker_file(tracker_file).get("id")
        if not self._is_active(run_id):
            run_id = self._create_run(sweep.name, {})
            self._client.set_terminated(run_id)
            write_json(tracker_file, {"id": run_id})
        return str(run_id)
