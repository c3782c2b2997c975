"""Log to Weights & Biases."""

from __future__ import annotations

import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import check_choice, require_extra
from harness.hooks.tracker import Rows, Tracker, settings
from harness.store.schema import Result

if TYPE_CHECKING:
    from harness.engine.loop import Engine


class WandB(Tracker):
    """A null setting is left to W&B's own environment variables. A sweep's jobs form a group."""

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
        self.mode: Any = mode and check_choice("mode", mode, ("online", "offline", "disabled"))
        given = {"project": project, "entity": entity, "name": name, "group": group}
        self._names = {key: str(value) for key, value in given.items() if value is not None}
        self._tags = [str(tag) for tag in ([tags] if isinstance(tags, str) else tags or ())]

    def open(self, engine: Engine, run_id: str | None, sweep: Path | None) -> str:
        import wandb

        names: dict[str, Any] = {"name": engine.folder.name, "group": sweep and sweep.name}
        names |= self._names
        quiet = wandb.Settings(silent=True, console="off", init_timeout=30, login_timeout=30)
        self._run = wandb.init(
            **names,
            id=run_id or secrets.token_hex(6),
            resume="allow",
            reinit="create_new",
            tags=self._tags or None,
            mode=self.mode,
            dir=engine.folder,
            settings=quiet,
        )
        self._run.config.update(settings(engine), allow_val_change=True)
        # W&B's own step may never go back, and an evaluation shares its number with an update.
        self._run.define_metric("*", step_metric="update")
        return str(self._run.id)

    def send(self, rows: Rows) -> None:
        for step, values in rows:
            self._run.log({"update": step, **values})

    def close(self, result: Result, summary: dict[str, float]) -> None:
        self._run.summary.update({**summary, "status": result.status})
        self._run.finish(exit_code=int(result.status in ("diverged", "failed")))
