"""Load a plan's data, knowing which rows the weights that it starts from were trained on."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from harness.checks.ownership import is_users
from harness.config.old_defaults import old_default
from harness.config.plan import Plan
from harness.data.feeds import ReadsExamples
from harness.data.seen_rows import History, Purpose, SeenRows
from harness.engine.feed import Feed
from harness.engine.task import Task
from harness.errors import InputError, as_input_error
from harness.models.pretrained import Pretrained
from harness.run.compatibility import refuse_changed_inputs
from harness.store import checkpoint, migrate
from harness.store.documents import format_of
from harness.store.folder import RunFolder
from harness.store.frozen_weights import FrozenWeights
from harness.store.schema import FORMAT, Checkpoint, Config, defaults_format, with_defaults_format
from harness.store.settings import as_list
from harness.store.sweep import SweepFolder
from harness.store.trust import require_trusted_base, require_trusted_run

log = logging.getLogger(__name__)

_KEYS_OF_THE_SPLIT = ("val_fraction", "limit", "val_limit")


def load_data(
    plan: Plan,
    pretrained: Pretrained | None,
    device: torch.device,
    scratch: Path | None,
    task: Task | None = None,
    history: History | None = None,
) -> Feed:
    """Load the plan's data. Its keys that are null take the task's and the model's values."""
    source = plan.source
    task = task or plan.task()
    defaults: dict[str, Any] = {
        "task_targets": task.targets,
        "loss_is_a_mean": bool(pretrained) and not is_users(task),
        "model_classes": (plan.parent.get("shape") or {}).get("num_classes"),
        "history": history,
        "_sets_epoch": old_default("data.sets_stream_epoch", plan.config),
        "rounds_lengths": bool(plan.trainer.compile),
    }
    if pretrained:
        with as_input_error("model"):
            defaults.update(pretrained.data_defaults())
    source = source.with_defaults(defaults)
    with as_input_error("data"):
        return source.load(plan.seed, device, scratch)


def load_on_cpu(plan: Plan, base_folder: Path | None, history: History | None = None) -> Feed:
    """Load the plan's data only to look at it. `base_folder` is that of a run with its model."""
    return load_data(plan, plan.pretrained(base_folder), torch.device("cpu"), None, history=history)


def history_of_run(folder: RunFolder | None, plan: Plan) -> History | None:
    """Return the record that a run starts from: its own, its parent's or that of `init_from`."""
    state = checkpoint.Checkpoints(folder.checkpoints).peek() if folder else None
    if state:
        return history_to_resume(state)
    # The jobs that an older sweep has yet to begin must validate as their siblings did.
    is_older = defaults_format(plan.config) < FORMAT
    if plan.parent:
        # A new branch of an older run has that run's defaults too, so only its folder can tell.
        if is_older and folder and not _avoids_trained_rows(folder):
            return None
        file = plan.parent_checkpoint
        parent = checkpoint.read(file, mapped=True, verify=False)
        return history_of_weights(parent, plan, "train", RunFolder(file.parent.parent))

    if not plan.origin or is_older:
        return None
    state = _peek(plan.origin)
    return history_of_weights(state, plan, "train") if state else None


def history_to_resume(state: Checkpoint) -> History | None:
    """Return the record that gives a checkpoint's own splits again, and refuses nothing."""
    if state.data.seen_rows is None:
        return None
    seen = SeenRows.from_stored(state.data.seen_rows)
    return History(seen, "resume", ranks_by_val=False, preparation=state.data.preparation)


def history_of_weights(
    state: Checkpoint, plan: Plan, purpose: Purpose, folder: RunFolder | None = None
) -> History | None:
    """Return the record of a checkpoint whose weights are to be used with the plan's data.

    If it has none, its data is loaded again to make one. Its config is only built if its `folder`
    is given, since `init_from` runs no code that a checkpoint names.
    """
    ranks_by_val = _ranks_by_val(plan)
    if state.data.seen_rows is not None:
        seen = SeenRows.from_stored(state.data.seen_rows)
        return History(seen, purpose, ranks_by_val, state.data.preparation)

    if folder:  # a stored branch may name any checkpoint as its parent
        require_trusted_run(folder, state.config, signatures=state.signatures)
    base_folder = FrozenWeights(folder.path).path if folder else None
    for config in _configs_that_may_give_its_data(state, plan, may_build_its_own=bool(folder)):
        with suppress(InputError):
            feed = load_on_cpu(Plan(config), base_folder)
            refuse_changed_data(state, feed, {"data": feed.info.fingerprint})
            return History(SeenRows.from_stored(feed.info.seen_rows or {}), purpose, ranks_by_val)

    if plan.source.held_out_share:
        cause = (
            "the checkpoint does not say which rows it was trained on, and its data is not at hand"
        )
        path = plan.config["data"].get("path")
        if path and path == state.config["data"].get("path"):
            advice = f"Put {path} back as it was, and give the changed data another name"
            raise InputError("data.path", f"{cause}. {advice}")
        log.warning("data.val_fraction: %s. If this data has such rows, they may validate", cause)
    return None


def refuse_changed_data(state: Checkpoint, feed: Feed, inputs: Mapping[str, str]) -> None:
    """Refuse data, or a rates file, that is not a checkpoint's. `inputs` are today's checksums."""
    fingerprint = migrate.comparable_fingerprint(state, inputs["data"], feed.fingerprints_without)
    with _blaming_random_examples(feed):
        refuse_changed_inputs(state.inputs, {**inputs, "data": fingerprint})
        if state.data.examples_checksum:
            stored = {"data": state.data.examples_checksum}
            refuse_changed_inputs(stored, {"data": str(feed.info.examples_checksum)})


def check_data_of_stored_run(folder: RunFolder, plan: Plan) -> None:
    """Refuse the plan's data unless it is what the run in `folder` had, without building the run.

    Data that has gone from its place has not changed, so the run's scores still stand.
    """
    path = plan.config["data"].get("path")
    is_at_its_place = path == folder.config()["data"].get("path")
    if path and is_at_its_place and any(map(_is_gone, as_list(path))):
        return

    require_trusted_base(folder, plan.config)
    state = checkpoint.Checkpoints(folder.checkpoints).peek()
    if state is None:
        feed = load_on_cpu(plan, None)
        # Which rows such a run held out may depend on a record that was in its checkpoints.
        if not plan.origin:
            with _blaming_random_examples(feed):
                refuse_changed_inputs(folder.result().inputs, {"data": feed.info.fingerprint})
        return
    feed = load_on_cpu(plan, FrozenWeights(folder.path).path, history_to_resume(state))
    refuse_changed_data(state, feed, {"data": feed.info.fingerprint})


@contextmanager
def _blaming_random_examples(feed: Feed) -> Iterator[None]:
    """Give the true cause of a checksum that differs, if the data differs even from itself."""
    try:
        yield
    except InputError as error:
        split = feed.unrepeatable_split() if isinstance(feed, ReadsExamples) else None
        if error.key != "data" or split is None:
            raise
        cause = (
            f"an example of the {split} set differs each time it is read, so the data can't be "
            "compared with the run's. The likely cause is a random generator of the dataset's own. "
            "Draw from the global ones of torch, NumPy or Python, which are seeded for each "
            "example, and start a new run. init_from gives it this one's weights"
        )
        raise InputError("data", cause) from error


def _avoids_trained_rows(folder: RunFolder) -> bool:
    """Return whether the release that made a branch's folder, or that job's sweep, did so."""
    sweep = SweepFolder(folder.path.parent)
    if sweep.has_job(folder):
        runs = sweep.runs()
    elif folder.is_blank():
        return True
    else:
        runs = [folder]
    return all(migrate.avoids_trained_rows(format_of(run.launch_file)) for run in runs)


def _ranks_by_val(plan: Plan) -> bool:
    further_sets = tuple(f"{split}_" for split in plan.source.extra_sets)
    return not str(plan.trainer.monitor).startswith(further_sets)


def _is_gone(path: str) -> bool:
    is_pattern = any(character in path for character in "*?[")
    return not (is_pattern or Path(path).exists())


def _peek(path: Path) -> Checkpoint | None:
    """Return the checkpoint that `init_from` names. Bare weights and unreadable files give None."""
    if path.is_dir():
        folder = path if path.name == "checkpoints" else path / "checkpoints"
        return checkpoint.Checkpoints(folder).peek()
    with suppress(InputError):
        return checkpoint.read(path, mapped=True, verify=False)
    return None


def _configs_that_may_give_its_data(
    state: Checkpoint, plan: Plan, may_build_its_own: bool
) -> Iterator[Config]:
    """Yield the checkpoint's config, and then the plan's with the checkpoint's way of splitting."""
    if may_build_its_own:
        yield state.config
    data = dict(plan.config["data"])
    for key in _KEYS_OF_THE_SPLIT:
        if key in data:
            data[key] = state.config["data"].get(key)
    config = plan.config | {"data": data, "seed": state.config["seed"]}
    yield with_defaults_format(config, defaults_format(state.config))
