"""The state that a run goes on from: its newest checkpoint or, for a branch, its parent's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from harness.run.compatibility import refuse_changed_inputs, refuse_changes
from harness.run.components import Components
from harness.store import checkpoint
from harness.store.changes import data_changes
from harness.store.folder import RunFolder
from harness.store.schema import Checkpoint, Evaluations, Launch


@dataclass(frozen=True)
class StartingPoint:
    parts: Components
    folder: RunFolder
    launch: Launch
    inputs: Mapping[str, str]

    def state(self) -> Checkpoint | None:
        """Rank 0 chooses and checks it. Each rank gets all of it or, under shards, its part."""
        world, shards = self.parts.world, self.parts.shards
        if not (found := world.run_on_rank0(self._found)):
            return None
        state, file = found
        if not (shards or state.shards):
            return state
        from harness.distributed.checkpoint import divided, read_unsharded

        if not shards:
            return world.run_on_rank0(lambda: read_unsharded(state, file))
        own = checkpoint.read(file, mapped=True, verify=False)
        state = replace(state, model=own.model, optimizer=own.optimizer)
        return divided(state, file, self.parts.model, shards.mesh, world)

    def _found(self) -> tuple[Checkpoint, Path] | None:
        config, is_sharded = self.parts.plan.config, bool(self.parts.shards)
        checkpoints = checkpoint.Checkpoints(self.folder.checkpoints)
        if state := checkpoints.newest(mapped=is_sharded):
            # Against the checkpoint's config too, since config.yaml may have been edited.
            refuse_changes(self.folder, state.config, config, self.launch.overrides)
            self._check_inputs(state, self.inputs)
            checkpoints.set_aside_after(state.step)
            file = checkpoints.path(state.step)
        elif config.get("parent"):
            file = Path(config["parent"]["checkpoint"])
            self._inherit(state := checkpoint.read(file, mapped=is_sharded))
        else:
            return None
        return replace(state, model={}, optimizer={}) if is_sharded else state, file

    def _inherit(self, state: Checkpoint) -> None:
        plan = self.parts.plan
        if not data_changes(state.config, plan.config) - {"data.batch_size", "data.batch_ramp"}:
            self._check_inputs(state, {"data": self.inputs["data"]})
        if plan.parent.get("new_data"):
            state.data_position = None
        state.kept = []
        old, new = state.config["hooks"], plan.config["hooks"]
        state.started_hooks = [n for n in state.started_hooks if old.get(n) == new.get(n)]
        # The parent's best checkpoint stays with the parent, and so does the work it did.
        state.progress, state.cost.computed_steps = Evaluations(state.progress.metrics), 0

    def _check_inputs(self, state: Checkpoint, inputs: Mapping[str, str]) -> None:
        formerly = self.parts.formerly(state)
        if formerly and state.inputs.get("data") == formerly[0]:
            inputs = {**inputs, "data": formerly[0]}
        refuse_changed_inputs(state.inputs, inputs)
        if before := state.data.examples_checksum:  # format 1 has only the fingerprint
            now = self.parts.feed.info.examples_checksum
            refuse_changed_inputs({"data": before}, {"data": str(now)})
