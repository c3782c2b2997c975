"""A single run gets here what `@hydra.main` gives: saved configs, logging, callbacks, `chdir`."""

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
from harness.config.overrides import escape_interpolations, raw_overrides
from harness.errors import InputError
from harness.store.folder import RunFolder
from harness.system.files import as_write_error
from harness.system.process import is_first_rank


def settle_run_dir(composed: DictConfig) -> Path:
    """Return `hydra.run.dir` as an absolute path, and write that back into the config.

    It also becomes `hydra.runtime.output_dir`, and the mode is set to a single run.
    """
    hydra = composed.hydra
    folder = Path(str(hydra.run.dir)).expanduser().absolute()
    with read_write(hydra):
        hydra.mode = RunMode.RUN
        hydra.run.dir = hydra.runtime.output_dir = escape_interpolations(str(folder))
    return folder


@contextmanager
def hydra_job(app: App, composed: DictConfig) -> Iterator[None]:
    """Do around a run what Hydra's `run_job` does, on the first rank only.

    Unlike there, a run that is refused leaves no folder behind.
    """
    if not is_first_rank():
        yield
        return
    folder = settle_run_dir(composed)
    hydra = composed.hydra
    callbacks = app.hydra_context(composed).callbacks
    is_new_folder = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(folder, f"can't be made: {error.strerror}") from error

    HydraConfig.instance().set_config(composed)
    job = _new_job_return(composed, folder)
    callbacks.on_run_start(config=composed, config_name=app.config_name)
    with ExitStack() as stack:
        stack.enter_context(chdir(str(job.working_dir)))
        configure_log(hydra.job_logging, hydra.verbose)
        if hydra.output_subdir is not None:
            _save_configs(job, folder / hydra.output_subdir)
        stack.enter_context(env_override(hydra.job.env_set))
        callbacks.on_job_start(config=composed, task_function=lambda config: None)
        try:
            yield
            job.return_value = RunFolder(folder).result()
            job.status = JobStatus.COMPLETED
        except Exception as error:
            job.return_value = error
            job.status = JobStatus.FAILED
            raise
        finally:
            callbacks.on_job_end(config=composed, job_return=job)
            callbacks.on_run_end(config=composed, config_name=app.config_name, job_return=job)
            was_refused = job.status == JobStatus.FAILED and not RunFolder(folder).exists()
            if is_new_folder and was_refused:  # only Hydra's own files are in it
                shutil.rmtree(folder, ignore_errors=True)


def _new_job_return(composed: DictConfig, folder: Path) -> JobReturn:
    """Return the description of a run that Hydra's callbacks expect, as yet without its outcome."""
    hydra = composed.hydra
    task_keys = [str(key) for key in composed if key != "hydra"]
    return JobReturn(
        overrides=raw_overrides(hydra.overrides.task),
        cfg=OmegaConf.masked_copy(composed, task_keys),
        hydra_cfg=OmegaConf.masked_copy(composed, "hydra"),
        working_dir=str(folder if hydra.job.chdir else Path.cwd()),
        task_name=hydra.job.name,
    )


def _save_configs(job: JobReturn, folder: Path) -> None:
    """Write the three files of a `.hydra` folder."""
    nodes = {"config": job.cfg, "hydra": job.hydra_cfg, "overrides": job.overrides}
    for name, node in nodes.items():
        path = folder / f"{name}.yaml"
        with as_write_error(path):
            folder.mkdir(parents=True, exist_ok=True)
            path.write_text(OmegaConf.to_yaml(node), "utf-8")
