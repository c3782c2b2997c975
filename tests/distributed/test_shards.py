"""`trainer.shard` on two ranks, against one process."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import harness
import harness.tasks
from tests.commands import all_on_two_ranks, on_two_ranks
from tests.distributed.test_ddp import TRAFFIC
from tests.pretrained.conftest import tiny_gpt  # noqa: F401
from tests.support import (
    NOISY,
    TINY,
    amended,
    checkpoints,
    column,
    hook,
    plain,
    result,
    table,
    tiny,
)

SHARD = "trainer.shard=true"
GPT = ["model=gpt", "model.width=16", "model.depth=2", "trainer.device=cpu", "optimizer.lr=0.01"]
TEXT = [*GPT, "data=text", "data.path=a.txt", "data.context=8", "data.batch_size=5"]
TEXT += ["trainer.duration=8", "trainer.eval_every=4"]


@pytest.fixture(autouse=True)
def _text():
    Path("a.txt").write_bytes(bytes(np.random.default_rng(0).integers(97, 105, 600).tolist()))


def at(folder):
    """Return the override that puts a run in `folder`."""
    return f"hydra.run.dir={folder}"


def weights(folder):
    return harness.load_model(folder).state_dict()


def assert_close(a, b):
    assert column(a, "loss") == pytest.approx(column(b, "loss"), rel=1e-5), a
    assert result(a)["metrics"] == pytest.approx(result(b)["metrics"], rel=1e-5), a


class Held(harness.Hook):
    """Logs the share of the optimizer's moments that this rank holds."""

    def on_step_end(self, engine):
        moments = [state["exp_avg"] for state in engine.optimizer.state.values()]
        local = sum(moment.to_local().numel() for moment in moments)
        engine.record["held"] = local / sum(moment.numel() for moment in moments)


class InPlace(harness.Task):
    """Changes the model's output in place."""

    def loss(self, model, batch):
        logits = model(batch[0])
        logits /= 2
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[1].flatten())


class Routed(torch.nn.Module):
    """Each rank trains another of two ways, which are blocks or else bare layers."""

    def __init__(self, blocks):
        super().__init__()
        ways = [torch.nn.Linear(64, 10) for _ in range(2)]
        self.ways = torch.nn.ModuleList(map(torch.nn.Sequential, ways) if blocks else ways)

    def forward(self, x):
        index = torch.distributed.get_rank() if self.training else 0
        return self.ways[index](x.flatten(1))


class Wandering(torch.nn.Sequential):
    """From its seventh update on it skips a block: the same one on all ranks, or each another."""

    def __init__(self, alike):
        blocks = [torch.nn.Sequential(torch.nn.Linear(64, 64)) for _ in range(3)]
        super().__init__(torch.nn.Flatten(), *blocks, torch.nn.Linear(64, 10))
        self.alike = alike
        self.skips = False

    def forward(self, x):
        skipped = 2 if self.alike or torch.distributed.get_rank() == 1 else None
        for index, layer in enumerate(self):
            if not (self.skips and self.training and index == skipped):
                x = layer(x)
        return x


class StartSkipping(harness.Hook):
    def on_step_start(self, engine):
        engine.model.skips = engine.step >= 6


WANDERING = ["model=custom", "model._target_=tests.distributed.test_shards.Wandering"]
WANDERING += ["+hooks.skip._target_=tests.distributed.test_shards.StartSkipping"]
WANDERING += ["trainer.device=cpu", "trainer.duration=8", "data.limit=40", "data.batch_size=4"]


class Pruned(torch.nn.Sequential):
    """Has gradient hooks of both kinds, in a block and outside it."""

    def __init__(self):
        block = torch.nn.Sequential(torch.nn.Linear(64, 16))
        super().__init__(torch.nn.Flatten(), block, torch.nn.Linear(16, 10))
        block[0].weight.register_hook(lambda gradient: gradient * torch.ones(16, 64).triu())
        self[2].weight.register_post_accumulate_grad_hook(self.halve)

    @staticmethod
    def halve(weight):
        weight.grad /= 2


class ReverseBias(harness.Hook):
    def on_fit_start(self, engine):
        engine.model[2].bias.register_hook(torch.neg)


PRUNED = ["model=custom", "model._target_=tests.distributed.test_shards.Pruned"]
PRUNED += ["+hooks.reverse._target_=tests.distributed.test_shards.ReverseBias", "optimizer=sgd"]
PRUNED += ["trainer.device=cpu", "trainer.duration=4", "data.limit=40", "data.batch_size=4"]


class Shrinking(torch.nn.Linear):
    """Changes its weight in each forward pass."""

    def __init__(self):
        super().__init__(64, 10)

    def forward(self, x):
        self.weight.data.mul_(0.9)
        return super().forward(x.flatten(1))


class SavedBytes(harness.tasks.NextToken):
    """Logs the bytes that a forward pass leaves in memory for the backward pass."""

    def loss(self, model, batch):
        saved = []

        def keep(tensor):
            saved.append(tensor.untyped_storage())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = super().loss(model, batch)
        sizes = {storage.data_ptr(): storage.nbytes() for storage in saved}
        return {"loss": loss, "saved": sum(sizes.values())}


class Sampling(harness.Hook):
    """Calls the model on every rank, outside of autocast."""

    def on_fit_end(self, engine):
        with torch.no_grad():
            engine.model(torch.zeros(2, 1, 8, 8))


def test_shards_train_as_one_process(cli, tiny_gpt):  # noqa: F811
    replaced = ("model.", "optimizer.", "data.batch")
    padded = [override for override in tiny_gpt if not override.startswith(replaced)]
    padded += [*GPT, "data.tokenizer=gpt", "data.max_length=24", "data.batch_size=5"]
    cases = {
        "text": TEXT,
        "in_place": [*TEXT, "~task", "+task._target_=tests.distributed.test_shards.InPlace"],
        "clipped": [*TEXT, "trainer.grad_clip=0.3", "trainer.log_grad_norm=true"],
        "padded": [*padded, "trainer.micro_batch_size=2"],  # a rank has more of them
        "hugging_face": [*tiny_gpt, "trainer.device=cpu", "trainer.micro_batch_size=1"],
        "checkpointed": [*tiny_gpt, "trainer.device=cpu", "model.activation_checkpointing=true"],
        "thawed": [*TEXT, "hooks=thaw", "hooks.thaw.at=3", "optimizer.layer_decay=0.5"],
        "ramped": [*TEXT, "data.batch_ramp=[[1,2],[3,2]]", "optimizer=sgd"],  # one goes without
        "pruned": PRUNED,
        "wandering": [*WANDERING, "+model.alike=true"],
        "guarded": [
            *TINY,
            "hooks=spike_guard",
            "task=custom",
            "task._target_=tests.user_code.Poisoned",
        ],
    }
    commands = [[*overrides, SHARD, at(f"{name}/two")] for name, overrides in cases.items()]
    all_on_two_ranks(*commands)
    for name, overrides in cases.items():
        cli(*overrides, at(f"{name}/one"))
        if name != "guarded":
            assert_close(f"{name}/two", f"{name}/one")
    assert result("guarded/two")["skipped_steps"] == 1
    assert result("guarded/two")["metrics"] == pytest.approx(result("guarded/one")["metrics"])
    for norm in ("grad_norm", "grad_norm_l1"):
        assert column("clipped/two", norm) == pytest.approx(column("clipped/one", norm), rel=1e-4)


def test_bf16_shards_keep_no_whole_weights_and_no_block_adds_a_blocking_call(cli):
    bf16 = [SHARD, "trainer.precision=bf16"]
    wide = amended(TEXT, "model.width=256", "data.batch_size=2", "trainer.duration=1")
    wide += ["~task", "+task._target_=tests.distributed.test_shards.SavedBytes"]
    wide += ["+task.count=targets"]
    normed = tiny("data.batch_size=32", "data.limit=64", "trainer.duration=4")
    normed += ["model.batch_norm=true", "hooks=thaw", "hooks.thaw.at=2"]
    sampling = "+hooks.sampling._target_=tests.distributed.test_shards.Sampling"
    deep = amended(TEXT, "model.depth=4", "trainer.duration=4")
    all_on_two_ranks(
        [*wide, *bf16, at("wide")],
        [*TEXT, *bf16, at("text")],
        [*normed, *bf16, sampling, at("normed")],
        [*normed, *bf16, sampling, "trainer.stop_at=1", at("paused")],
        ["resume", "paused"],
        [*normed, at("normed_whole")],
        [*deep, SHARD, TRAFFIC, at("deep")],
        [*PRUNED, *bf16, at("pruned")],
    )
    whole_model_in_bf16 = 2 * sum(weight.numel() for weight in weights("wide").values())
    assert column("wide", "saved")[0] < whole_model_in_bf16 / 8
    assert {weight.dtype for weight in weights("wide").values()} == {torch.float32}

    cli(*PRUNED, at("pruned_one"))
    assert column("pruned", "loss") == pytest.approx(column("pruned_one", "loss"), rel=0.02)
    cli(*TEXT, at("text_one"))
    assert column("text", "loss") == pytest.approx(column("text_one", "loss"), rel=0.02)
    assert column("normed", "loss") == pytest.approx(column("normed_whole", "loss"), rel=0.02)
    assert plain(weights("paused")) == plain(weights("normed"))
    assert column("deep", "blocking")[2:] == [2, 2]  # to compare paths, and to agree on signals


def test_shards_resume_to_the_bit_and_hand_over_to_whole_models_and_back(cli):
    held = "+hooks.held._target_=tests.distributed.test_shards.Held"
    pause = "trainer.stop_at=3"
    noisy = tiny(*NOISY, "hooks=thaw", "hooks.thaw.at=5", SHARD, "data.limit=40")
    cli(*TEXT, at("one"))
    cli(*TEXT, pause, at("from_one"))
    all_on_two_ranks(
        [*TEXT, SHARD, held, at("straight")],
        [*noisy, at("noisy")],
        [*TEXT, SHARD, pause, at("paused")],
        [*TEXT, SHARD, pause, at("to_one")],
        [*TEXT, SHARD, pause, at("to_whole")],
        [*noisy, pause, at("noisy_paused")],
        ["resume", "paused"],
        ["resume", "noisy_paused"],
        ["resume", "to_whole", "trainer.shard=false"],
        ["resume", "from_one", SHARD],
        ["branch", "to_one", at("branch")],
        ["evaluate", "straight"],
        [*TEXT, SHARD, "init_from=straight", at("again")],
    )
    cli("resume", "to_one")
    assert column("straight", "held") == [0.5] * 8
    straight_runs = {"paused": "straight", "branch": "straight", "noisy_paused": "noisy"}
    for resumed, straight in straight_runs.items():
        assert column(resumed, "loss") == column(straight, "loss")
        assert plain(weights(resumed)) == plain(weights(straight))
    for name in ("to_one", "to_whole", "from_one"):
        assert_close(name, "one")
    cli(*TEXT, "init_from=one", at("again_alone"))
    assert_close("again", "again_alone")

    cli("export", "straight", "--out", "exported")
    assert plain(load_file("exported/model.safetensors")) == plain(weights("straight"))
    # Not the weights: a key's bias has no effect, so Adam moves it by rounding errors alone.
    outputs = [harness.load_model(run)(torch.arange(97, 105)[None]) for run in ("straight", "one")]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)
    assert len([*Path("straight/checkpoints").glob("*.shards")]) == len(checkpoints("straight"))

    shutil.copytree("straight", "damaged")
    next(Path("damaged/checkpoints").glob("step-00000008.*/__1_*")).write_bytes(b"")
    assert "are missing or damaged. Passing over it" in cli("evaluate", "damaged").err


def test_what_shards_cannot_do_is_refused_by_name(tiny_gpt):  # noqa: F811
    refused = {
        "hooks.average": [*TINY, "hooks=average"],
        "Muon": [*TINY, "optimizer=muon"],
        "fp16": [*TINY, "trainer.precision=fp16"],
        "trainer.compile": [*TINY, "trainer.compile=true"],
        "model.lora": [*tiny_gpt, "trainer.device=cpu", "model.lora.r=2"],
        "a task that has parameters": [
            *TINY,
            "task=custom",
            "task._target_=tests.user_code.Tempered",
        ],
    }
    routed = [
        "model=custom",
        "model._target_=tests.distributed.test_shards.Routed",
        "trainer.device=cpu",
    ]
    refused["run or train different"] = [*routed, "+model.blocks=true"]
    refused["different layers"] = [*routed, "+model.blocks=false"]
    shrinking = "model._target_=tests.distributed.test_shards.Shrinking"
    refused["changes the parameter weight"] = ["model=custom", shrinking, "trainer.device=cpu"]
    refused["as with LayerDrop"] = [*WANDERING, "+model.alike=false"]
    commands = [[*overrides, SHARD, at(i)] for i, overrides in enumerate(refused.values())]
    outcomes = on_two_ranks(*commands)
    for name, (status, said) in zip(refused, outcomes, strict=True):
        assert status == 2 and "trainer.shard: can't be used with" in said and name in said, said


def test_a_sweep_runs_its_jobs_in_turn_on_all_ranks(cli):
    warmups = "scheduler.warmup_steps=0,4"
    ends = "scheduler.final_ratio=0,0.5"
    outcomes = on_two_ranks(
        ["-m", *TEXT, SHARD, warmups, "hydra.sweep.dir=sweep"],
        ["-m", *TEXT, "scheduler=wsd", ends, "hydra.sweep.dir=forks"],
        ["-m", *TEXT, SHARD, "scheduler=wsd", ends, "hydra.sweep.dir=sharded_forks"],
        [
            "-m",
            *TINY,
            "optimizer.lr=1e-5,1e-4,1e-3,1e-2",
            "sweep.halving=3",
            SHARD,
            "hydra.sweep.dir=halved",
        ],
        ["resume", "halved", "sweep.halving=null"],
        ["-m", *TINY, "seed=0,1", hook("Fail", seeds=[0]), "hydra.sweep.dir=failing"],
        ["-m", *TINY, "seed=0,1", "hydra/launcher=joblib", "hydra.sweep.dir=joblib"],
    )
    assert [status for status, _ in outcomes] == [0, 0, 0, 0, 0, 1, 2], outcomes
    assert len([*Path("sweep").glob("*/result.json")]) == len(table("sweep/report.csv")) == 2
    cli(*TEXT, "scheduler.warmup_steps=4", at("warm"))
    assert_close(*Path("sweep").glob("warmup_steps-4*"), "warm")
    cli(*TEXT, "scheduler=wsd", "scheduler.final_ratio=0.5", at("wsd"))
    for sweep in ("forks", "sharded_forks"):
        assert_close(*Path(sweep).glob("final_ratio-0.5*"), "wsd")
    assert {result(job)["status"] for job in Path("halved").glob("lr-*")} == {"finished"}
    ended = [result(job)["status"] for job in sorted(Path("failing").glob("seed-*"))]
    assert ended == ["failed", "finished"]
