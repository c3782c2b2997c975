"""Log a run to Weights & Biases."""

from __future__ import annotations

import html
import json
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.errors import check_choice, require_extra
from harness.hooks.tracker import Progress, Rows, TrackedRun, Tracker
from harness.redaction import redact_argument
from harness.store.samples import LoggedSample
from harness.store.schema import Result
from harness.store.tables import EVALS, STEPS

_TIMEOUT_SECONDS = 30
_FINISH_SECONDS = 60
_RUN_ID_BYTES = 6
_SENT_KEY = "rows_sent"
"""The key in the W&B run's summary that says how far the rows before it go."""


class WandB(Tracker):
    """A hook that logs the config, each evaluation and one update in `every` to Weights & Biases.

    `project`, `entity` and `tags` are those of `wandb.init`. `name` defaults to the name of the run
    folder. `group` defaults to that of the sweep's folder, so a sweep's jobs form a group. Any
    other setting that is None is left to W&B's own environment variables. `mode` is `online`,
    `offline` or `disabled`.
    """

    tracker_name = "wandb"

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: str | None = None,
        every: int = 1,
    ) -> None:
        super().__init__(every)
        require_extra("hooks.wandb", "wandb", "wandb")
        if mode:
            mode = check_choice("mode", mode, ("online", "offline", "disabled"))
        self.mode: Any = mode
        names = {"project": project, "entity": entity, "name": name, "group": group}
        self._names = {key: str(value) for key, value in names.items() if value is not None}
        if isinstance(tags, str):
            tags = [tags]
        self._tags = [str(tag) for tag in tags or ()]
        # `open` connects, once the run has passed its checks and begun.
        self._run: Any = None

    def open(self, run: TrackedRun, saved: Progress) -> Progress:
        """Go on with the W&B run that `saved` names, or start one, and log the config to it."""
        import wandb

        names: dict[str, Any] = {
            "name": run.folder.name,
            "group": run.sweep.name if run.sweep else None,
        }
        names.update(self._names)
        settings = wandb.Settings(
            silent=True,
            console="off",
            init_timeout=_time_limit("WANDB_INIT_TIMEOUT", _TIMEOUT_SECONDS),
            login_timeout=_TIMEOUT_SECONDS,
            finish_timeout=_time_limit("WANDB_FINISH_TIMEOUT", _FINISH_SECONDS),
            finish_timeout_raises=True,
        )
        progress = dict(saved)
        _supersede(run.folder, progress.pop("offline_log", None))
        progress.setdefault("id", secrets.token_hex(_RUN_ID_BYTES))
        with _redacted_command_line(), _freeing_on_failure(progress["id"]):
            self._run = wandb.init(
                **names,
                id=progress["id"],
                resume="allow",
                reinit="create_new",
                tags=self._tags or None,
                mode=self.mode,
                dir=run.folder,
                settings=settings,
            )
        self._run.config.update(run.flat_config(), allow_val_change=True)
        # W&B's own step may never go back, and an evaluation shares its number with an update.
        # So each row has its step in a column, which every chart uses as its x axis.
        self._run.define_metric("*", step_metric="update")
        if self._run.offline:
            progress["offline_log"] = Path(self._run.settings.sync_dir).name
        elif self._run.resumed:
            _advance(progress, json.loads(self._run.summary.get(_SENT_KEY, "{}")))
        return progress

    def record_progress(self, run: TrackedRun) -> None:
        """Send the progress after the rows, so that the server can say which of them reached it.

        W&B stores rows in the background, and a kill or an outage loses some. So the run folder's
        file counts them only once `close` has succeeded.
        """
        keys = (STEPS.name, EVALS.name, "samples")
        sent = {key: self._progress[key] for key in keys if key in self._progress}
        self._run.summary[_SENT_KEY] = json.dumps(sent)

    def send(self, rows: Rows) -> None:
        """Log each row, with its step in the column `update`."""
        for step, values in rows:
            self._run.log({"update": step, **values})

    def send_sample(self, sample: LoggedSample) -> None:
        """Log an image, or a text as a page that shows it as it is."""
        import wandb

        media: Any
        if sample.is_image:
            media = wandb.Image(str(sample.path))
        else:
            media = wandb.Html(f"<pre>{html.escape(sample.text())}</pre>")
        self._run.log({"update": sample.step, sample.name: media})

    def close(self, result: Result, summary: dict[str, float]) -> None:
        """Set the W&B run's summary and finish it, as a failure if the training was one."""
        self._run.summary.update({**summary, "status": result.status})
        has_failed = result.status in ("diverged", "failed")
        self._run.finish(exit_code=1 if has_failed else 0)
        self._progress.pop("offline_log", None)  # it is whole now

    def has_stored(self) -> bool:
        """Return False if W&B is disabled, as it also is when nobody answers its login prompt."""
        return not self._run.disabled


def _time_limit(variable: str, default: float) -> float:
    """A setting that is passed to W&B overrides its environment variable, so read that here."""
    return float(os.environ.get(variable) or default)


def _supersede(folder: Path, offline_log: str | None) -> None:
    """Move the offline log of a process that was killed out of the way of `wandb sync`.

    It lacks its last rows, so all of its rows are about to be logged again.
    """
    for path in folder.glob("wandb/offline-run-*"):
        if path.name == offline_log:
            superseded = path.parent / "superseded"
            superseded.mkdir(exist_ok=True)
            path.rename(superseded / path.name)


def _advance(progress: Progress, on_server: Progress) -> None:
    """Move each of the last steps in `progress` on to the server's, where that is later."""
    for key, value in on_server.items():
        if isinstance(value, dict):  # the samples, by name
            _advance(progress.setdefault(key, {}), value)
        else:
            progress[key] = max(progress.get(key, -1), value)


@contextmanager
def _freeing_on_failure(run_id: str) -> Iterator[None]:
    """After a start that failed, W&B's service would refuse the id as in use, for good."""
    import wandb

    try:
        yield
    except Exception:
        with suppress(Exception):  # the service itself may be what failed
            wandb.setup().assert_service().inform_finish(run_id)
        raise


@contextmanager
def _redacted_command_line() -> Iterator[None]:
    """W&B records `sys.argv` as a run starts, and has no setting that replaces it."""
    arguments = sys.argv
    sys.argv = [redact_argument(argument) for argument in arguments]
    try:
        yield
    finally:
        sys.argv = arguments
