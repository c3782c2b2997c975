"""Log a run to Weights & Biases."""

from __future__ import annotations

import html
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import check_choice, require_extra
from harness.hooks.tracker import Rows, Tracker, flat_config
from harness.redaction import redact_argument
from harness.store.samples import LoggedSample
from harness.store.schema import Result

if TYPE_CHECKING:
    from harness.engine.loop import Engine

_TIMEOUT_SECONDS = 30
_RUN_ID_BYTES = 6


class WandB(Tracker):
    """A hook that logs the config, each evaluation and one update in `every` to Weights & Biases.

    `project`, `entity` and `tags` are those of `wandb.init`. `name` defaults to the name of the run
    folder. `group` defaults to that of the sweep's folder, so a sweep's jobs form a group. Any
    other setting that is None is left to W&B's own environment variables. `mode` is `online`,
    `offline` or `disabled`.
    """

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

    def open(self, engine: Engine, run_id: str | None, sweep: Path | None) -> str:
        """Go on with the W&B run `run_id`, or start one, and log the config to it."""
        import wandb

        names: dict[str, Any] = {
            "name": engine.folder.name,
            "group": sweep.name if sweep else None,
        }
        names.update(self._names)
        settings = wandb.Settings(
            silent=True,
            console="off",
            init_timeout=_TIMEOUT_SECONDS,
            login_timeout=_TIMEOUT_SECONDS,
        )
        with _redacted_command_line():
            self._run = wandb.init(
                **names,
                id=run_id or secrets.token_hex(_RUN_ID_BYTES),
                resume="allow",
                reinit="create_new",
                tags=self._tags or None,
                mode=self.mode,
                dir=engine.folder,
                settings=settings,
            )
        self._run.config.update(flat_config(engine), allow_val_change=True)
        # W&B's own step may never go back, and an evaluation shares its number with an update.
        # So each row has its step in a column, which every chart uses as its x axis.
        self._run.define_metric("*", step_metric="update")
        return str(self._run.id)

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


@contextmanager
def _redacted_command_line() -> Iterator[None]:
    """W&B records `sys.argv` as a run starts, and has no setting that replaces it."""
    arguments = sys.argv
    sys.argv = [redact_argument(argument) for argument in arguments]
    try:
        yield
    finally:
        sys.argv = arguments
