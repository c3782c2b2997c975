"""Find the state that a run goes on from: its newest checkpoint or, for a branch, its parent's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from harness.errors import InputError
from harness.run.branch_data import BATCH_SIZE_KEYS
from harness.run.compatibility import refuse_changes
from harness.run.components import Components
from harness.run.data import refuse_changed_data
from harness.store import checkpoint
from harness.store.changes import data_changes
from harness.store.folder import RunFolder
from harness.store.schema import Checkpoint, Evaluations, Launch
from harness.store.secrets import without_secrets


def find_starting_state(
    components: Components, folder: RunFolder, launch: Launch, inputs: Mapping[str, str]
) -> Checkpoint | None:
    """Return the state to load, or None for a new run. `inputs` are today's checksums."""
    return distribute_state(components, lambda: _choose(components, folder, launch, inputs))


def distribute_state(
    components: Components, choose: Callable[[], tuple[Checkpoint, Path] | None]
) -> Checkpoint | None:
    """Have rank 0 `choose` a checkpoint and its file, and give it to every rank.

    Each gets all of it or, under `trainer.shard`, its part.
    """

    def choose_what_to_send() -> tuple[Checkpoint, Path] | None:
        chosen = choose()
        if chosen and components.is_sharded:  # each rank reads its own rows of the tensors
            return replace(chosen[0], model={}, optimizer={}), chosen[1]
        return chosen

    world = components.world
    chosen = world.run_on_rank0(choose_what_to_send)
    if chosen is None:
        return None
    state, file = chosen
    if not (components.is_sharded or state.shards):
        return state

    # These are slow to import, so other runs go without.
    from harness.distributed.checkpoint import read_sharded, read_unsharded
    from harness.distributed.fsdp import ShardedExchange

    if not isinstance(components.exchange, ShardedExchange):
        return world.run_on_rank0(lambda: read_unsharded(state, file))
    mapped = checkpoint.read(file, mapped=True, verify=False)  # rank 0 has verified it
    state = replace(state, model=mapped.model, optimizer=mapped.optimizer)
    return read_sharded(state, file, components.exchange)


def _choose(
    components: Components, folder: RunFolder, launch: Launch, inputs: Mapping[str, str]
) -> tuple[Checkpoint, Path] | None:
    """Return the checkpoint and its file, once the run is known to fit it."""
    plan = components.plan
    checkpoints = checkpoint.Checkpoints(folder.checkpoints)
    state = checkpoints.newest(mapped=components.is_sharded)
    if state:
        # Against the checkpoint's config too, since config.yaml may have been edited.
        refuse_changes(folder, state.config, plan.config, launch.overrides)
        refuse_changed_data(state, components.feed, inputs)
        checkpoints.set_aside_after(state.step)
        file = checkpoints.path(state.step)
    elif plan.parent:
        file = plan.parent_checkpoint
        state = checkpoint.read(file, mapped=components.is_sharded)
        if data_changes(state.config, plan.config) <= BATCH_SIZE_KEYS:  # meant to be the same data
            _refuse_data_changed_in_place(state, components, inputs["data"])
        state = _inherited(state, components)
    else:
        return None
    return state, file


def _refuse_data_changed_in_place(
    parent: Checkpoint, components: Components, checksum: str
) -> None:
    try:
        refuse_changed_data(parent, components.feed, {"data": checksum})
    except InputError as error:
        if not components.plan.config["data"].get("path"):
            raise
        advice = "To branch onto the changed data, give it another name, and pass that as data.path"
        raise InputError(error.key, f"{error.cause}. {advice}") from error


def _inherited(state: Checkpoint, components: Components) -> Checkpoint:
    """Return a parent's state without what stays with the parent: its best, its kept checkpoints
    and the work that it did."""
    plan = components.plan
    old_hooks = without_secrets(state.config)["hooks"]
    new_hooks = without_secrets(plan.config)["hooks"]
    return replace(
        state,
        data_position=None if plan.parent.get("new_data") else state.data_position,
        kept=[],
        # A hook with other settings starts afresh.
        started_hooks=[n for n in state.started_hooks if old_hooks.get(n) == new_hooks.get(n)],
        progress=Evaluations(metrics=state.progress.metrics),
        cost=replace(state.cost, computed_steps=0),
    )
