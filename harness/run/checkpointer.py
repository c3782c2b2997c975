"""Write a run's checkpoints, from all of its ranks, and prune the old ones."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch

from harness.distributed.world import DistributedWorld
from harness.engine.loop import Engine
from harness.errors import RunError
from harness.hooks.csv_log import CsvLog
from harness.run.components import Components
from harness.run.training import Training
from harness.store.checkpoint import Checkpoints
from harness.store.folder import RunFolder
from harness.store.frozen_weights import FrozenWeights
from harness.store.named_code import code_in_base, code_in_config
from harness.store.schema import FORMAT, Checkpoint, Config, State
from harness.store.signatures import sign
from harness.system.nested import map_nested


class Checkpointer:
    """Turns an engine's state into the checkpoints of one run folder."""

    def __init__(self, components: Components, folder: RunFolder, csv_log: CsvLog) -> None:
        plan = components.plan
        self.checkpoints = Checkpoints(folder.checkpoints)
        self.frozen_weights = FrozenWeights(folder.path)
        self.inputs: Mapping[str, str] = {"data": components.info.fingerprint, **plan.files()}
        """The checksums of the data and of any rates file."""
        self.protected_steps = set(plan.intervals.keep_at)
        """The steps that `trainer.keep_at` has named, in this invocation or an earlier one."""
        self.threads = torch.get_num_threads()
        """The thread count to store. A resumed run takes over that of its checkpoint."""
        self._components = components
        self._folder = folder
        self._csv_log = csv_log
        self._folder_identity: os.stat_result | None = None

    @property
    def config(self) -> Config:
        """The config to store. It has the thread count in use, which decides how sums round."""
        config = self._components.plan.config
        return {**config, "trainer": {**config["trainer"], "threads": self.threads}}

    def note_folder(self) -> None:
        """Remember which folder lies at the run's path, now that the run holds its lock."""
        self._folder_identity = self._folder.path.stat()

    def check_folder_is_there(self, step: int) -> None:
        """Raise if the run's folder was moved or removed, even if another now has its path."""
        path = self._folder.path
        identity = self._folder_identity
        if not (identity and self._folder.exists() and os.path.samestat(identity, path.stat())):
            raise RunError(
                f"{path} was moved or removed during the run, so step {step} can't be "
                "saved. If it was moved, resume it where it is now"
            )

    def save(self, training: Training) -> None:
        """Write a checkpoint, and then prune older ones. Every rank must call this."""
        engine = training.engine
        world = engine.world
        engine.evaluated_model()  # a hook that makes it may need every rank
        other_ranks = _gather_task_states(engine)
        if self._components.is_sharded:
            state = self._write_shards(engine, other_ranks)
            world.run_on_rank0(lambda: self._write(training, state))
        else:
            world.run_on_rank0(lambda: self._write(training, engine.state(other_ranks)))

    def as_checkpoint(self, state: State) -> Checkpoint:
        """Return a state as a checkpoint of this run, even if it was another run's."""
        clock = self._components.plan.intervals.clock
        fields = dict(vars(self.frozen_weights.deduplicate(state)))
        code = [*code_in_config(self.config), *code_in_base(self.config, self.frozen_weights.path)]
        fields.update(
            format=FORMAT,
            config=self.config,
            signatures=sign(code),
            inputs=self.inputs,
            data=self._components.info,
            legs=[list(segment) for segment in clock.segments],
            kept=sorted(step for step in self.protected_steps if step <= state.step),
        )
        return Checkpoint(**fields)

    def prune(self, engine: Engine) -> None:
        """Remove the checkpoints that are neither among the newest, nor the best, nor protected."""
        spared = set(self.protected_steps)
        if engine.evaluations.best:
            spared.add(engine.evaluations.best["step"])
        self.checkpoints.prune(engine.trainer.keep_checkpoints, spared)

    def _write(self, training: Training, state: State) -> None:
        engine = training.engine
        state.digests = training.unsaved_state.changed()
        self.check_folder_is_there(engine.step)
        self._csv_log.sync()
        self.checkpoints.save(self.as_checkpoint(state))
        self.prune(engine)
        engine.emit("on_save", self.checkpoints.path(engine.step))

    def _write_shards(self, engine: Engine, other_ranks: list[dict[str, Any]]) -> State:
        from harness.distributed.checkpoint import write_shards  # it is slow to import

        world = engine.world
        assert isinstance(world, DistributedWorld)
        world.run_on_rank0(lambda: self.check_folder_is_there(engine.step))
        folder = world.run_on_rank0(lambda: self.checkpoints.new_shards_folder(engine.step))
        return write_shards(engine.state(other_ranks), folder, world)


def _gather_task_states(engine: Engine) -> list[dict[str, Any]]:
    """Return the task's state on each rank but the first."""
    if engine.world.size == 1:
        return []
    state = engine.train_state.task_state.state_dict()
    on_cpu = map_nested(state, torch.Tensor.cpu, torch.is_tensor)
    return engine.world.gather(on_cpu)[1:]
