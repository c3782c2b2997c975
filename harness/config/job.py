"""What Hydra does around a single run: its copy of the config, logging, callbacks and `chdir`."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, configure_log, env_override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from harness.config.app import App
from harness.config.overrides import as_typed, literal
from harness.errors import InputError
from harness.store.folder import RunFolder
from harness.system.files import as_write_error
from harness.system.process import is_first_rank


def run_dir(composed: DictConfig) -> Path:
    """`hydra.run.dir`, which from now on is absolute and is `hydra.runtime.output_dir` too."""
    hydra = composed.hydra
    folder = Path(str(hydra.run.dir)).expanduser().absolute()
    with read_write(hydra):
        hydra.mode = RunMode.RUN
        hydra.run.dir = hydra.runtime.output_dir = literal(str(folder))
    return folder


@contextmanager
def hydra_job(app: App, composed: DictConfig) -> Iterator[None]:
    """As Hydra's `run_job`, except that a run that is refused leaves no folder behind."""
    if not is_first_rank():
        yield
        return
    folder, hydra, callbacks = run_dir(composed), composed.hydra, app.context(composed).callbacks
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(folder, f"can't be made: {error.strerror}") from error
    HydraConfig.instance().set_config(composed)
    job = JobReturn(
        overrides=as_typed(hydra.overrides.task),
        cfg=OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"]),
        hydra_cfg=OmegaConf.masked_copy(composed, "hydra"),
        working_dir=str(folder if hydra.job.chdir else Path.cwd()),
        task_name=hydra.job.name,
    )
    callbacks.on_run_start(config=composed, config_name=app.name)
    with ExitStack() as stack:
        stack.enter_context(chdir(str(job.working_dir)))
        configure_log(hydra.job_logging, hydra.verbose)
        if hydra.output_subdir is not None:
            _save_configs(job, folder / hydra.output_subdir)
        stack.enter_context(env_override(hydra.job.env_set))
        callbacks.on_job_start(config=composed, task_function=lambda config: None)
        try:
            yield
            job.status, job.return_value = JobStatus.COMPLETED, RunFolder(folder).result()
        except Exception as error:
            job.status, job.return_value = JobStatus.FAILED, error
            raise
        finally:
            callbacks.on_job_end(config=composed, job_return=job)
            callbacks.on_run_end(config=composed, config_name=app.name, job_return=job)
            was_refused = job.status == JobStatus.FAILED and not RunFolder(folder).exists()
            if is_new and was_refused:  # only Hydra's own files are in it
                shutil.rmtree(folder, ignore_errors=True)


def _save_configs(job: JobReturn, folder: Path) -> None:
    nodes = {"config": job.cfg, "hydra": job.hydra_cfg, "overrides": job.overrides}
    for name, node in nodes.items():
        with as_write_error(path := folder / f"{name}.yaml"):
            folder.mkdir(parents=True, exist_ok=True)
            path.write_text(OmegaConf.to_yaml(node), "utf-8")
