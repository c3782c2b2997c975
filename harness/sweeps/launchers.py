"""What each of Hydra's launchers needs to run a sweep's jobs well."""

from __future__ import annotations

import logging
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

from omegaconf import DictConfig, read_write

from harness.config.overrides import as_typed, key_of, quoted
from harness.report.write import import_ahead
from harness.store.schema import NOT_RUN, Result
from harness.store.sweep import SweepFolder

log = logging.getLogger(__name__)


def kind_of(composed: DictConfig) -> str:
    """`basic`, `joblib`, `ray`, `submitit`, or the name of another plugin."""
    target = str(composed.hydra.launcher._target_)
    return next(
        (k for k in ("basic", "joblib", "ray", "submitit") if f"{k}_launcher." in target), target
    )


def tune(composed: DictConfig, folder: SweepFolder, jobs: int, wants_gpu: bool) -> None:
    """Fill in the launcher's settings that depend on the sweep or on the machines."""
    launcher, kind = composed.hydra.launcher, kind_of(composed)
    typed = set(map(key_of, as_typed(composed.hydra.overrides.hydra)))
    with read_write(launcher):
        if kind == "joblib":
            _share_out_cores(launcher, jobs)
            threading.Thread(target=_prepare_the_report, args=[folder], daemon=True).start()
        elif kind == "ray" and wants_gpu and "hydra.launcher.ray.remote.num_gpus" not in typed:
            _ask_for_a_gpu(launcher.ray)
        elif kind == "submitit" and max(launcher.tasks_per_node, launcher.nodes) > 1:
            log.warning(
                "hydra.launcher: one of a job's tasks trains, and the others are idle. To sweep a "
                "run on several devices, start the sweep with torchrun or srun"
            )


class Batches:
    """Gives the overrides of jobs to launch, until all those named have had their turn.

    One that is killed is marked as failed, and costs no other.
    """

    def __init__(self, kind: str, folder: SweepFolder, names: list[str]) -> None:
        self._kind, self._folder = kind, folder
        self._before = {name: folder.run(name).result() for name in names}
        self.left = [names] if names else []

    @contextmanager
    def next(self) -> Iterator[tuple[list[list[str]], list[Any]]]:
        """Also gives a list, for what the launcher returns."""
        batch, folder, returned = self.left.pop(0), self._folder, list[Any]()
        try:
            with _waiting_for_all() if self._kind == "submitit" else nullcontext():
                yield [_overrides(folder, name) for name in batch], returned
        except BrokenExecutor:
            self.left[:0] = _after_a_death(folder, batch, self._before)
        for name, outcome in zip(batch, returned, strict=False):
            if isinstance(outcome, Exception):
                _fail(folder, name, f"it ended without a result. {str(outcome).splitlines()[0]}")


def _overrides(folder: SweepFolder, name: str) -> list[str]:
    """A job's config is in its order. A branch's is its parent's, which Hydra can't compose."""
    launch = folder.run(name).launch()
    own = [] if launch.command[:1] == ["branch"] else launch.overrides
    return [*own, f"hydra.sweep.subdir={quoted(name)}"]


def _fail(folder: SweepFolder, name: str, cause: str) -> None:
    if not (result := folder.run(name).result()).over:
        folder.run(name).write_failure(result, cause)


def _after_a_death(
    folder: SweepFolder, batch: Sequence[str], before: Mapping[str, Result]
) -> list[list[str]]:
    """A dead worker takes joblib's pool with it. Any job it may have had is tried alone."""
    if len(batch) == 1:
        _fail(folder, batch[0], "its worker died, perhaps for lack of memory")
        return []
    log.warning("a worker died. Starting the others again")
    now = {name: folder.run(name).result() for name in batch}
    suspects = [n for n in batch if now[n].status == "stopped" and now[n] is not NOT_RUN]
    waiting = [n for n in batch if n not in suspects and now[n] == before[n]]
    if len(waiting) == len(batch):
        suspects, waiting = waiting[:1], waiting[1:]
    return [*([name] for name in suspects), *([waiting] if waiting else [])]


@contextmanager
def _waiting_for_all() -> Iterator[None]:
    """Hydra's plugin gives up at the first job that has no result, while others still run."""
    from unittest.mock import patch

    from submitit import Job
    from submitit.core.utils import UncompletedJobError

    results = Job.results

    def or_the_error(job: Any) -> list[Any]:
        try:
            return results(job)
        except UncompletedJobError as error:
            return [error]

    with patch.object(Job, "results", or_the_error):
        yield


def _share_out_cores(launcher: DictConfig, jobs: int) -> None:
    """joblib gives each worker an equal share of the threads, so start no worker without a job."""
    from joblib import cpu_count

    # It replaces a worker whose memory has grown, which does no harm.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs")
    if launcher.batch_size == "auto":  # it would queue several jobs behind one worker
        launcher.batch_size = "1"
    if launcher.n_jobs == -1:  # at 1, joblib would run jobs in this process
        launcher.n_jobs = max(2, min(cpu_count(), jobs))


def _prepare_the_report(folder: SweepFolder) -> None:
    """While this process waits, but only once the workers have started: they need every core."""
    while folder.scratch.exists() and not any(folder.path.glob("*/checkpoints")):
        time.sleep(0.5)
    import_ahead()


def _ask_for_a_gpu(settings: DictConfig) -> None:
    """Ray packs jobs that ask for none onto a node by its cores, however few its GPUs."""
    import ray
    from hydra_plugins.hydra_ray_launcher._launcher_util import start_ray

    if settings.init.get("address") and settings.remote.get("num_gpus") == 0:
        start_ray(settings.init)
        settings.remote.num_gpus = int(ray.cluster_resources().get("GPU", 0) > 0)
