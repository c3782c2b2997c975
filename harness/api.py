"""Train and load models from Python, with no config."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from harness.checks.describe_code import noting_changes
from harness.config.secrets import with_secrets
from harness.data.source import Source
from harness.distributed.slurm import is_srun_task, join_srun_tasks
from harness.engine.hook import Hook
from harness.engine.randomness import preserve_generators
from harness.engine.task import Task
from harness.engine.trainer import Trainer
from harness.errors import InputError
from harness.optim.extra import ExtraOptimizer
from harness.run.context import RunContext
from harness.run.from_objects import plan_from_objects
from harness.run.saved import SavedCheckpoint
from harness.run.start import train
from harness.schedules import Schedule
from harness.store.folder import RunFolder
from harness.store.schema import Launch, Result


def fit(
    *,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    schedule: Schedule,
    data: Source,
    task: Task,
    trainer: Trainer,
    folder: str | Path,
    hooks: Mapping[str, Hook | None] | None = None,
    seed: int = 0,
    head: str | Sequence[str] | None = None,
    optimizers: Mapping[str, ExtraOptimizer] | None = None,
) -> Result:
    """Train `model` in place, with no config, and return a `Result` that says how the run ended.

    `optimizer` is a torch optimizer, whose rate is the peak of `schedule`. `data` is one of the
    classes of `harness.data`, `task` computes the loss, and `trainer` says how long to train.
    `seed` fixes the order of the data, and random draws such as dropout's.

    Logs and checkpoints go into `folder`. If that holds this run already, training goes on from its
    last checkpoint. After a signal such as Ctrl-C, the state is saved and the signal is raised
    again. The caller's random generators and torch's settings are left as they were.

    `hooks` maps names to `Hook`s. They join `progress` and `tensorboard`, and None under either of
    those names removes it. `head` names the model's output layer, for the `Thaw` hook, which
    otherwise works it out. `optimizers` maps names to `ExtraOptimizer`s.

    >>> import torch
    >>> from harness.data import Digits
    >>> from harness.schedules import Cosine
    >>> from harness.tasks import Classification
    >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    >>> result = harness.fit(
    ...     model=model,
    ...     optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
    ...     schedule=Cosine(),
    ...     data=Digits(),
    ...     task=Classification(),
    ...     trainer=harness.Trainer(duration=50),
    ...     folder="outputs/digits",
    ... )
    step 50/50 ...
    >>> result.status
    'finished'
    """
    path = Path(folder).expanduser().absolute()
    context = RunContext()
    with preserve_generators():
        plan = plan_from_objects(
            model=model,
            optimizer=optimizer,
            schedule=schedule,
            data=data,
            task=task,
            trainer=trainer,
            folder=RunFolder(path),
            hooks=hooks,
            seed=seed,
            head=head,
            optimizers=optimizers,
        )
        if is_srun_task():
            join_srun_tasks(path)
        with noting_changes(plan.objects):
            outcome = train(plan, path, Launch(), context)
    if context.stop.number:
        signal.raise_signal(context.stop.number)
    return outcome.result


def load_model(
    path: str | Path,
    *,
    best: bool = False,
    into: nn.Module | None = None,
    trust: bool = False,
    secrets: Mapping[str, str] | None = None,
) -> nn.Module:
    """Return a run's trained model, in eval mode.

    `path` is a checkpoint or a run folder. Of a folder it takes the last checkpoint, or with `best`
    the best one.

    The model is built on the CPU, from the run's config. If that is someone else's and names code
    of theirs, it is refused unless `trust` is set. `secrets` gives again any that the model was
    built with, as in `{"model.api_key": key}`.

    With `into`, the weights go into that module, and nothing is built or run. A run of `fit` needs
    it.

    >>> run = harness.train("model=mlp", "trainer.duration=20")
    step 20/20 ...
    >>> model = harness.load_model(run.folder, best=True)
    >>> model.training
    False
    """
    saved = SavedCheckpoint.find(Path(path).expanduser(), best)
    if into is not None:
        saved.load_into(into)
        return into.eval()
    if "_target_" not in saved.checkpoint.config["model"]:
        raise InputError(path, "was trained by harness.fit: pass its model as `into`")
    saved.require_trust(trust)
    if secrets:
        saved = saved.with_config(with_secrets(saved.checkpoint.config, secrets))
    model, _ = saved.build_model()
    return model.eval()
