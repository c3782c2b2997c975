"""A `HydraSweep` is a sweep as the command line describes it, with its launcher and callbacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from harness.config.app import App
from harness.config.overrides import escape_interpolations, key_of, quote, raw_overrides
from harness.config.secrets import check_hydras_secrets
from harness.errors import InputError
from harness.report.ranking import Ranking
from harness.store.schema import Config, Launch
from harness.store.sweep import SweepFolder
from harness.store.trust import require_trusted_sweep
from harness.sweeps.launchers import HydraLauncher, launcher_kind
from harness.sweeps.rank_queue import RankQueue
from harness.sweeps.sweep import SweepContext, check_sweep_folder
from harness.system.process import rank_count, working_in


class HydraSweep:
    """Hydra's config for a sweep in `folder`, checked and made ready for Hydra's plugins.

    `composed` is changed in place. `launch` is the record that the folder will keep of this start.
    """

    def __init__(self, app: App, composed: DictConfig, folder: SweepFolder, launch: Launch) -> None:
        _check_hydra_settings(composed)
        check_hydras_secrets(composed)
        check_sweep_folder(folder)
        _set_sweep_dir(composed, folder.path)
        self.app = app
        self.composed = composed
        self.folder = folder
        self.launch = replace(launch, overrides=app.loader.withhold_secrets(launch.overrides))
        self.hydra_context = app.hydra_context(composed)

    @classmethod
    def new(cls, app: App, composed: DictConfig, overrides: list[str]) -> HydraSweep:
        """Return the sweep in `hydra.sweep.dir`, whose config was composed from `overrides`."""
        folder = sweep_folder_of(composed)
        return cls(app, composed, folder, replace(app.launch([]), overrides=overrides))

    @classmethod
    def stored(cls, app: App, folder: SweepFolder, hydra_overrides: Sequence[str]) -> HydraSweep:
        """Return a sweep as it was last started, but for overrides such as another launcher."""
        require_trusted_sweep(folder)
        launch = folder.launch()
        launch = replace(launch, cwd=launch.cwd or str(Path.cwd()))
        # A new `hydra/launcher` also voids the old one's `hydra.launcher.*` settings.
        replaced = tuple(_dotted_key(override) for override in hydra_overrides)
        unchanged = [old for old in launch.overrides if not _dotted_key(old).startswith(replaced)]
        app.defaults_format = folder.defaults_format()
        with working_in(launch.cwd):
            return cls(app, app.compose([*unchanged, *hydra_overrides]), folder, launch)

    def context(
        self,
        ranks: RankQueue | None,
        show_outcome: Callable[[str], None],
        show_report: Callable[[Ranking], None],
    ) -> SweepContext:
        """Return the context that plugs Hydra's launcher and callbacks into `run_sweep`."""
        callbacks = self.hydra_context.callbacks

        def on_start() -> None:
            callbacks.on_multirun_start(config=self.composed, config_name=self.app.config_name)

        def on_report(ranking: Ranking) -> None:
            show_report(ranking)
            callbacks.on_multirun_end(config=self.composed, config_name=self.app.config_name)

        return SweepContext(
            launch=self.launch,
            launcher=HydraLauncher(self.composed, self.hydra_context),
            # Secrets go with a job only where its pickle stays off the disk. submitit writes it
            # to a file, and its workers get the secrets from the environment that they inherit.
            sends_secrets=launcher_kind(self.composed) in ("joblib", "ray"),
            ranks=ranks,
            on_start=on_start,
            show_outcome=show_outcome,
            on_report=on_report,
        )


def sweep_folder_of(composed: DictConfig) -> SweepFolder:
    """Return the folder that `hydra.sweep.dir` names, which need not exist yet."""
    return SweepFolder(Path(str(composed.hydra.sweep.dir)).expanduser().absolute())


def is_search(composed: DictConfig) -> bool:
    """Return whether a sweeper plugin, such as Optuna's, chooses the jobs in place of a grid."""
    return not composed.hydra.sweeper._target_.endswith(".BasicSweeper")


def _dotted_key(override: str) -> str:
    return key_of(override).replace("/", ".")


def _check_hydra_settings(composed: DictConfig) -> None:
    unresolved = cast(Config, OmegaConf.to_container(composed.hydra.sweep))
    if unresolved["subdir"] != "${hydra.job.num}":  # Hydra's default
        raise InputError("hydra.sweep.subdir", "can't be set: a restart finds jobs by their names")
    if rank_count() > 1 and launcher_kind(composed) != "basic":
        cause = "the ranks take a sweep's jobs in turn, so they need no launcher"
        raise InputError("hydra/launcher", cause)


def _set_sweep_dir(composed: DictConfig, path: Path) -> None:
    hydra = composed.hydra
    sweep_dir = escape_interpolations(str(path))
    with read_write(hydra):
        hydra.mode = RunMode.MULTIRUN
        hydra.sweep.dir = sweep_dir
        # Launchers compose each job anew from these overrides, so they must say the same.
        overrides = raw_overrides(hydra.overrides.hydra)
        hydra.overrides.hydra = [
            *(override for override in overrides if key_of(override) != "hydra.sweep.dir"),
            "hydra.mode=MULTIRUN",
            f"hydra.sweep.dir={quote(sweep_dir)}",
        ]
