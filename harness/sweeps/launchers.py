"""`HydraLauncher` runs a sweep's jobs through Hydra's launchers: basic, joblib, Ray or submitit."""

from __future__ import annotations

import copy
import logging
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence, Set
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, read_write

from harness.config.loader import LauncherLoader
from harness.config.overrides import key_of, quote, raw_overrides
from harness.report.write import preload_report_libraries
from harness.store.schema import NOT_RUN, Result
from harness.store.sweep import SweepFolder
from harness.sweeps.grid import Grid
from harness.sweeps.jobs import Jobs
from harness.system.process import load_torch

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_GPU_DEVICE_FILES = ("nvidia*", "nvhost*", "kfd", "dxg")  # NVIDIA, its Jetson, AMD and WSL


def launcher_kind(composed: DictConfig) -> str:
    """Return `basic`, `joblib`, `ray` or `submitit`, or else the launcher's `_target_`."""
    target = str(composed.hydra.launcher._target_)
    for kind in ("basic", "joblib", "ray", "submitit"):
        if f"{kind}_launcher." in target:
            return kind
    return target


class HydraLauncher:
    """A sweep's launcher that hands the jobs to the plugin which `hydra/launcher` chooses.

    A job whose process is killed is marked as failed, and costs no other job its turn.
    """

    def __init__(self, composed: DictConfig, hydra_context: HydraContext) -> None:
        self._composed = composed
        self._hydra_context = hydra_context
        self._kind = launcher_kind(composed)
        self.is_local = self._kind in ("basic", "joblib")

    def launch(self, jobs: Jobs, grid: Grid, names: list[str]) -> None:
        """Launch the named jobs, in as many batches as it takes for each to have had its turn."""
        results_before = {name: jobs.sweep.run(name).result() for name in names}
        batches = [names]
        while batches and not jobs.signals.marked_signal():
            batch = batches.pop(0)
            try:
                self._launch_batch(jobs, grid, batch)
            except BrokenExecutor:
                batches = _recover_from_dead_worker(jobs.sweep, batch, results_before) + batches

    def _launch_batch(self, jobs: Jobs, grid: Grid, names: list[str]) -> None:
        overrides = [_job_overrides(grid, name) for name in names]
        with _submitit_returning_errors() if self._kind == "submitit" else nullcontext():
            outcomes: Sequence[object] = self._plugin(jobs, grid).launch(overrides, 0)
        for name, outcome in zip(names, outcomes, strict=False):
            if isinstance(outcome, Exception):
                cause = f"it ended without a result. {str(outcome).splitlines()[0]}"
                _mark_as_failed(jobs.sweep, name, cause)

    def _plugin(self, jobs: Jobs, grid: Grid) -> Launcher:
        """Return a fresh instance of Hydra's launcher, set up for this sweep."""
        composed = copy.deepcopy(self._composed)
        devices = {str(job.config["trainer"].get("device")).lower() for job in grid.jobs.values()}
        tune(composed, jobs.sweep, len(grid.runnable), devices)
        search_path = self._hydra_context.config_loader.get_search_path()
        loader = LauncherLoader(search_path, jobs.sweep_id)
        return Plugins.instance().instantiate_launcher(
            config=composed,
            hydra_context=HydraContext(loader, self._hydra_context.callbacks),
            task_function=partial(_run_current_job, jobs),
        )


def _run_current_job(jobs: Jobs, composed: object) -> Result:
    """Hydra calls this for each job. The config that counts is in the job's assignment."""
    return jobs.run(Path(HydraConfig.get().runtime.output_dir).name)


def _job_overrides(grid: Grid, name: str) -> list[str]:
    """Return the overrides from which Hydra composes its own copy of a job's config."""
    launch = grid.jobs[name].launch  # the one in the job's folder may be someone else's
    subdir = f"hydra.sweep.subdir={quote(name)}"
    if launch.command[:1] == ["branch"]:
        return [subdir]  # a branch's config is its parent's, which Hydra can't compose
    return [*launch.overrides, subdir]


def _mark_as_failed(folder: SweepFolder, name: str, cause: str) -> None:
    run = folder.run(name)
    result = run.result()
    if not result.over:
        run.write_failure(result, cause)


def _recover_from_dead_worker(
    folder: SweepFolder, batch: Sequence[str], results_before: Mapping[str, Result]
) -> list[list[str]]:
    """Return the batches to launch after a dead worker has taken joblib's pool with it.

    Any job that the worker may have had is tried alone. A job that kills its worker alone fails.
    """
    if len(batch) == 1:
        _mark_as_failed(folder, batch[0], "its worker died, perhaps for lack of memory")
        return []
    log.warning("a worker died. Starting the others again")
    suspects = []
    not_begun = []
    for name in batch:
        result = folder.run(name).result()
        if result.status == "stopped" and result is not NOT_RUN:
            suspects.append(name)
        elif result == results_before[name]:
            not_begun.append(name)
    if len(not_begun) == len(batch):  # the same batch again could die in the same way for ever
        suspects.append(not_begun.pop(0))
    batches = [[name] for name in suspects]
    if not_begun:
        batches.append(not_begun)
    return batches


@contextmanager
def _submitit_returning_errors() -> Iterator[None]:
    """Make a submitit job that has no result return its error, and not raise it.

    Hydra's plugin would give up at the first such job, while others still run. It offers no hook
    between submitting and collecting, so the method that it calls is replaced for the while.
    """
    from submitit import Job
    from submitit.core.utils import UncompletedJobError

    original_results = Job.results

    def results_or_error(self: Any) -> list[Any]:
        try:
            return original_results(self)
        except UncompletedJobError as error:
            return [error]

    Job.results = results_or_error  # type: ignore[method-assign]
    try:
        yield
    finally:
        Job.results = original_results  # type: ignore[method-assign]


def tune(composed: DictConfig, folder: SweepFolder, num_jobs: int, devices: Set[str]) -> None:
    """Fill in, in place, the launcher's settings that depend on the sweep or on the machines.

    `devices` are the jobs' values of `trainer.device`.
    """
    wants_gpu = devices != {"cpu"}
    settings = composed.hydra.launcher
    kind = launcher_kind(composed)
    typed_keys = set(map(key_of, raw_overrides(composed.hydra.overrides.hydra)))
    with read_write(settings):
        if kind == "joblib":
            is_count_typed = "hydra.launcher.n_jobs" in typed_keys
            _share_out_workers(settings, num_jobs, set() if is_count_typed else devices)
            if settings.n_jobs != 1:  # or this process trains, and has no wait to use
                importer = threading.Thread(target=_import_report_libraries, args=[folder])
                importer.daemon = True
                importer.start()
        elif kind == "ray" and wants_gpu and "hydra.launcher.ray.remote.num_gpus" not in typed_keys:
            _ask_ray_for_a_gpu(settings.ray)
        elif kind == "submitit" and max(settings.tasks_per_node, settings.nodes) > 1:
            log.warning(
                "hydra.launcher: one of a job's tasks trains, and the others are idle. To sweep a "
                "run on several devices, start the sweep with torchrun or srun"
            )


def _share_out_workers(settings: DictConfig, num_jobs: int, devices: Set[str]) -> None:
    """Start a worker for each GPU among `devices`, or else for each core, but none without a job.

    joblib gives each worker an equal share of the threads. On a GPU, each holds a context and a
    model of its own.
    """
    from joblib import cpu_count

    # joblib warns when it replaces a worker whose memory has grown, which does no harm.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs")
    if settings.batch_size == "auto":  # it would queue several jobs behind one worker
        settings.batch_size = "1"
    if settings.n_jobs != -1:
        return
    gpus = _count_gpus(devices)
    workers = max(2, min(cpu_count(), num_jobs))  # at 1, jobs run in this process
    settings.n_jobs = min(workers, gpus) if gpus else workers


def _count_gpus(devices: Set[str]) -> int:
    """Return how many of this machine's GPUs the jobs with these `trainer.device`s would use."""
    if not _may_have_a_gpu() or devices <= {"cpu"}:
        return 0
    load_torch()
    from harness.system.tensors import devices_named

    gpus = set()
    for name in devices:
        gpus.update(devices_named(name))
    return len(gpus - {"cpu"})


def _may_have_a_gpu() -> bool:
    """Return False if there is surely none, which saves the seconds that importing torch takes."""
    if sys.platform != "linux" or "torch" in sys.modules:
        return True
    return any(any(Path("/dev").glob(pattern)) for pattern in _GPU_DEVICE_FILES)


def _import_report_libraries(folder: SweepFolder) -> None:
    """Use the wait for the workers, but only once they have started, which takes every core."""
    while folder.scratch.exists() and not any(folder.path.glob("*/checkpoints")):
        time.sleep(_POLL_SECONDS)
    preload_report_libraries()


def _ask_ray_for_a_gpu(settings: DictConfig) -> None:
    """Ray packs jobs that ask for no GPU onto a node by its cores, however few its GPUs."""
    import ray
    from hydra_plugins.hydra_ray_launcher._launcher_util import start_ray

    if settings.init.get("address") and settings.remote.get("num_gpus") == 0:
        start_ray(settings.init)
        cluster_has_gpus = ray.cluster_resources().get("GPU", 0) > 0
        settings.remote.num_gpus = 1 if cluster_has_gpus else 0
