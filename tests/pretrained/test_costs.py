"""Under LoRA, what a run does again and again costs what the adapter does, and loses nothing."""

import pytest
import torch
from safetensors.torch import load_file

import harness
from harness.store import frozen_weights
from tests.copies import address, counting_reads
from tests.support import assert_same_run, checkpoints, last

LORA = ["model.lora.r=2", "trainer.checkpoint_every=1", "hooks.tensorboard=null"]
WEIGHT = "base_model.model.transformer.h.0.mlp.c_fc.weight"
PUBLISHED = "transformer.h.0.mlp.c_fc.weight"
MATRIX = (32, 128)
"""The shape of that weight, which no weight of the adapter and no activation has."""


def hook(name, **settings):
    arguments = "".join(f",{key}:{value}" for key, value in settings.items())
    return f"+hooks.mine={{_target_:{__name__}.{name}{arguments}}}"


class Change(harness.Hook):
    """Doubles one frozen weight after the second update and after the fourth."""

    def __init__(self, way):
        self.way = way
        self.array = None

    def on_step_end(self, engine):
        weight = engine.model.get_parameter(WEIGHT)
        if engine.step not in (2, 4):
            return
        if self.way == "in_place":
            weight.mul_(2)
        elif self.way == "data":
            weight.data.mul_(2)
        elif self.way == "replaced":
            weight.data = weight.data * 2
        elif self.way == "kept_array":  # torch sees nothing at all of the second write
            if self.array is None:
                self.array = weight.numpy()
            self.array *= 2


class CountReads(harness.Hook):
    """Counts what is done to a frozen matrix between one update and the next."""

    reports_only = True
    operations = None

    def on_step_end(self, engine):
        self.counter = counting_reads(MATRIX)
        self.seen = self.counter.__enter__()
        self.shared = address(engine.evaluated_model().get_parameter(WEIGHT))

    def on_save(self, engine, path):
        self.counter.__exit__(None, None, None)
        CountReads.operations.extend(self.seen)
        assert self.shared == address(engine.model.get_parameter(WEIGHT))


@pytest.fixture
def checksummed(monkeypatch):
    """The shape of each tensor whose content is checksummed."""
    shapes = []
    content_name = frozen_weights._content_name

    def counted(tensor):
        shapes.append(tuple(tensor.shape))
        return content_name(tensor)

    monkeypatch.setattr(frozen_weights, "_content_name", counted)
    return shapes


@pytest.mark.parametrize("more", [[], ["hooks=average", "model.dtype=bfloat16"]], ids=" ".join)
def test_a_save_neither_reads_nor_copies_a_frozen_weight(cli, tiny_gpt, checksummed, more):
    CountReads.operations = []
    cli(*tiny_gpt, *LORA, *more, hook("CountReads"), "hydra.run.dir=run")
    assert checksummed.count(MATRIX) == 2  # once for each of the two blocks, in six saves
    # Evaluations multiply by it, and the averaged model has a lazy copy.
    assert set(CountReads.operations) <= {"addmm", "_lazy_clone"}


def test_weights_that_stay_mapped_from_their_file_are_not_read_again(
    cli, tiny_gpt, checksummed, monkeypatch
):
    monkeypatch.setattr("harness.models.huggingface._TENSOR_ALIGNMENT_BYTES", 1)
    cli(*tiny_gpt, *LORA, "trainer.stop_at=2", "hydra.run.dir=run")
    assert checksummed.count(MATRIX) == 2


def test_a_job_that_takes_a_shared_prefix_saves_as_cheaply(cli, tiny_gpt, checksummed):
    sweep = ["scheduler=multistep", "scheduler.milestones=[3],[4]", "hydra.sweep.dir=sweep"]
    cli("-m", *tiny_gpt, *LORA, *sweep)
    # Each job reads its own two, and the second also the first one's file, to link to it.
    assert checksummed.count(MATRIX) == 6


@pytest.mark.parametrize("way", ["in_place", "data", "replaced", "kept_array"])
def test_a_frozen_weight_that_changes_is_saved_and_averaged(cli, tiny_gpt, way):
    average = ["hooks=average", "hooks.average.decay=1", "trainer.keep_checkpoints=6"]
    cli(*tiny_gpt, *LORA, *average, hook("Change", way=way), "hydra.run.dir=run")
    published = load_file("gpt/model.safetensors")[PUBLISHED]
    saved = [torch.load(path)["model"][WEIGHT] for path in checkpoints("run")]
    assert saved[0].startswith("base:")
    for weight, factor in zip(saved[1:], [2, 2, 4, 4, 4], strict=True):
        assert torch.equal(weight, factor * published)
    # The average is taken before this hook's turn, so it sees each change an update later.
    mean_factor = (1 + 1 + 2 + 2 + 4 + 4) / 6
    torch.testing.assert_close(last("run")["evaluated_model"][WEIGHT], mean_factor * published)


def tensor_bytes(value):
    if isinstance(value, dict):
        return tensor_bytes(list(value.values()))
    if isinstance(value, list):
        return sum(map(tensor_bytes, value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def test_an_average_in_bfloat16_is_of_the_adapter_alone(cli, tiny_gpt, monkeypatch):
    settings = [*tiny_gpt, *LORA, "hooks=average", "model.dtype=bfloat16"]
    cli(*settings, "hydra.run.dir=straight")
    adapter_bytes = 2 * (32 * 2 + 2 * 96) * 4  # two blocks, each with two matrices of rank 2
    for part in ("model", "evaluated_model", "hooks"):
        assert tensor_bytes(last("straight")[part]) == adapter_bytes

    # An earlier release stored the average of each frozen weight, in float32.
    cli(*settings, "trainer.stop_at=3", "hydra.run.dir=run")
    state = last("run")
    frozen = load_file("run/base/frozen.safetensors")
    averages = state["hooks"]["average"]["average"]
    for place, average in enumerate(averages):
        if isinstance(average, str):
            averages[place] = frozen[average.removeprefix("base:")].float()
    torch.save(state, checkpoints("run")[-1])
    cli("resume", "run")
    assert tensor_bytes(last("run")["hooks"]) == adapter_bytes
    assert torch.equal(
        *(last(run)["hooks"]["average"]["average"][6] for run in ("run", "straight"))
    )

    # Where torch can't watch a weight, a checkpoint is the same.
    monkeypatch.setattr("harness.system.copy_on_write._can_be_marked", lambda tensor: False)
    cli(*settings, "hydra.run.dir=unwatched")
    assert_same_run("unwatched", "straight")
