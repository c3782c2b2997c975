"""Every option on a second device, against the CPU. See standin.py."""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import harness
from harness.data import Arrays, Datasets, Table, Text
from harness.data.transfer import can_be_pinned
from harness.hooks import WeightAverage
from harness.schedules import Constant
from tests import forking
from tests.config.test_options import options
from tests.data.feeds import eval_batches, train_batches
from tests.device import worker
from tests.pretrained.conftest import photos, published, tiny_gpt  # noqa: F401
from tests.support import (
    NOISY,
    REPRESENTATIVE_SCHEDULERS,
    TINY,
    column,
    hook,
    last,
    option,
    own,
    plain,
    result,
)
from tests.zoo.cases import CASES
from tests.zoo.test_zoo import assert_as_by_hand

pytestmark = pytest.mark.filterwarnings("ignore")
READS = "+hooks.reads._target_=tests.device.worker.Reads"
SHORT = ["trainer.duration=4", "data.limit=8", "trainer.eval_every=2"]


@pytest.fixture(scope="module")
def process():
    """It is forked from a server that has imported torch already."""
    with ProcessPoolExecutor(
        1, forking._SERVER, worker.take_environment, [dict(os.environ)]
    ) as pool:
        yield pool


@pytest.fixture
def there(process):
    """Call a function in the process that has the device."""
    return lambda *a, **k: process.submit(worker.call, Path.cwd(), *a, **k).result(timeout=300)


@pytest.fixture
def alike(cli, there):
    """Train on the CPU, and on the device through a pause. Returns the reads of each update."""

    def run(*overrides, base=TINY, rel=1e-3):
        given = {o.partition("=")[0]: o for o in (*base, *overrides)}
        given.pop("trainer.device", None)
        cli(*given.values(), "trainer.device=cpu", "hydra.run.dir=cpu")
        there(
            worker.command,
            *given.values(),
            READS,
            "trainer.device=standin",
            "trainer.stop_at=2",
            "hydra.run.dir=run",
        )
        there(worker.command, "resume", "run")
        assert column("run", "loss") == pytest.approx(column("cpu", "loss"), rel=rel)
        assert result("run")["metrics"] == pytest.approx(result("cpu")["metrics"], rel=rel)
        return column("run", "reads")

    return run


def mixes():
    return torch.ones(2, device="standin") + torch.ones(2)


def reads():
    from tests.device.standin import state

    tensor, before = torch.ones(2, device="standin"), state.reads
    tensor.sum().item(), tensor.tolist(), tensor.cpu(), tensor * 2
    return state.reads - before


def test_the_device_refuses_to_mix_and_counts_reads(there):
    with pytest.raises(RuntimeError, match="two devices"):
        there(mixes)
    assert there(reads) == 3


PLAIN = [
    NOISY,
    ["trainer.micro_batch_size=3", "trainer.grad_clip=0.1", "trainer.log_grad_norm=true"],
    ["task.class_weights=balanced", "task.scores=[f1]", "trainer.micro_batch_size=2"],
    ["data.batch_ramp=[[2,3]]", "hooks=[average,early_stop,thaw]", "model.batch_norm=true"],
    *([f"optimizer={name}", "model.depth=2"] for name in options("optimizer")),
    *([f"model={name}", *SHORT] for name in ("transformer", "resnet20", "bottleneck")),
]


@pytest.mark.parametrize("overrides", PLAIN, ids=" ".join)
def test_a_plain_update_follows_the_cpu_and_reads_nothing_back(alike, overrides):
    base = [o for o in TINY if not (overrides[0].startswith("model=") and "width" in o)]
    assert set(alike("trainer.duration=6", *overrides, base=base)) == {0}


@pytest.mark.parametrize("name", REPRESENTATIVE_SCHEDULERS)
def test_each_kind_of_schedule(alike, name):
    """The others of a kind differ only in their arithmetic, which is on Python's floats."""
    assert set(alike(*option(name), "trainer.duration=6", "data.limit=12")) == {0}


@pytest.mark.parametrize(
    "overrides",
    [
        ["hooks=spike_guard"],
        ["trainer.precision=bf16"],
        ["trainer.precision=fp16", "trainer.grad_clip=1"],
        ["trainer.deterministic=true"],
        [hook("Record")],
        ["model=torchvision", "model.name=squeezenet1_1", "data=arrays", "data.path=a.npz", *SHORT],
    ],
    ids=" ".join,
)
def test_other_options(alike, overrides):
    x, y = (
        np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8),
        np.arange(8) % 2,
    )
    np.savez("a", x_train=x, y_train=y, x_test=x, y_test=y)
    base = [o for o in TINY if "width" not in o]
    alike(
        "trainer.duration=6",
        *overrides,
        base=base,
        rel=0.05 if "precision" in overrides[0] else 1e-3,
    )


@pytest.mark.parametrize("data", ["text", "tokens"])
def test_tokens(alike, data):
    Path("a.bin").write_bytes(bytes(np.random.default_rng(0).integers(32, 99, 999).tolist()))
    typed = ["data.dtype=uint8", "data.vocab_size=99", "data.val_fraction=0.1", "model=gpt"] * (
        data == "tokens"
    )
    sizes = ["data.context=8", "model.width=8", "model.depth=1"]
    assert set(alike(f"data={data}", "data.path=a.bin", *typed, *sizes, *SHORT, base=[])) == {0}


@pytest.mark.parametrize("train", ["Line,size:22", "Stream"])
def test_own_datasets(alike, train):
    alike(
        *own(train, duration=4), "task=regression", "model=mlp", "+model.input_shape=[3]", base=[]
    )


@pytest.mark.parametrize("memory", [0, 1])
def test_image_folders_and_a_timm_model(alike, photos, published, memory):  # noqa: F811
    model = ["model=timm", "model.name=local-dir:vit", "optimizer.layer_decay=0.5"]
    assert set(alike(*photos, *model, f"data.memory_gb={memory}", "data.workers=0", base=[])) == {0}


@pytest.mark.parametrize("lora", [[], ["model.lora.r=2", "trainer.micro_batch_size=3"]])
def test_a_hugging_face_model(alike, there, tiny_gpt, lora):  # noqa: F811
    there(worker.without_hub_kernels)
    alike(*tiny_gpt, *lora, base=[])


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"sparse_gradients"}))
def test_the_zoo(there, name):
    for stop_at in (5, None):
        there(worker.zoo, name, "run", micro_batch_size=4, eval_every=3, stop_at=stop_at)
    assert_as_by_hand(name, "run", 4)


def test_branch_evaluate_find_lr_and_a_sweep_with_shared_prefixes(cli, there):
    for device in ("cpu", "standin"):
        run = cli if device == "cpu" else lambda *a: there(worker.command, *a)
        base = [*TINY[:-1], f"trainer.device={device}", "hooks=average"]
        run(
            "-m", *base, "scheduler=wsd", "scheduler.shape=linear,sqrt", f"hydra.sweep.dir={device}"
        )
        (job,) = Path(device).glob("shape-sqrt*")
        run("branch", job, "trainer.duration=25", "data.limit=20", f"hydra.run.dir={device}-on")
    there(worker.command, "evaluate", "standin-on")
    there(worker.command, "find-lr", "model=mlp", "trainer.device=standin", "--steps=60")
    assert column("standin-on", "loss") == pytest.approx(column("cpu-on", "loss"), rel=1e-3)


def batches_and_copies(kind):
    """Return some batches of a source, and the bytes that loading it puts on the device."""
    sources = {
        "arrays": partial(Arrays, path="a.npz", flip=True, crop_pad=1),
        "table": partial(Table, path="a.csv", target="y"),
        "text": partial(Text, path="a.csv", context=4),
    }
    moved = []
    real_to = torch.Tensor.to

    def counting_to(tensor, *arguments, **named):
        result = real_to(tensor, *arguments, **named)
        moved.append(0 if result.is_cpu else result.nbytes)
        return result

    with patch("torch.Tensor.to", counting_to):
        feed = sources[kind](batch_size=4, val_fraction=0.1).load(0, torch.device("standin", 0))
    tensors = [*chain(*train_batches(feed, 3), *eval_batches(feed))]
    assert not any(tensor.is_cpu for tensor in tensors)
    return [tensor.tolist() for tensor in tensors], sum(moved)


@pytest.mark.parametrize("kind", ["arrays", "table", "text"])
def test_data_that_does_not_fit_stays_on_the_host_and_gives_the_same_batches(there, kind):
    x = np.random.default_rng(0).integers(256, size=(200, 4, 4, 3), dtype=np.uint8)
    np.savez("a", x_train=x, y_train=np.arange(200) % 2, x_test=x[:4] // 2, y_test=[0, 1, 0, 1])
    Path("a.csv").write_text("x,y\n" + "".join(f"{i / 7:.3f},{i % 2}\n" for i in range(200)))
    expected, bytes_when_it_fits = there(batches_and_copies, kind)
    batches, bytes_when_not = there(batches_and_copies, kind, free_bytes=1000)
    assert batches == expected
    assert bytes_when_not < 100 and bytes_when_it_fits > 1000


@dataclass
class Batch:
    inputs: torch.Tensor
    targets: torch.Tensor


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.scale = nn.Parameter(torch.tensor(1.0))


class Holding(harness.Task):
    """It holds a constant, a bare trained tensor, a module and a running tensor."""

    def __init__(self):
        self.weights, self.shift = torch.tensor([2.0]), torch.zeros(1, requires_grad=True)
        self.head, self.mean = nn.Linear(1, 1), torch.zeros(1)

    def loss(self, model, batch):
        errors = self.head(model(batch.inputs) * model.scale) + self.shift - batch.targets
        self.mean = (self.mean + errors.detach().mean(0)) / 2
        return {"loss": ((errors - self.mean / 9).square() * self.weights).mean(), "constant": 1.5}


class Noting(harness.Hook):
    def on_step_end(self, engine):
        engine.record["from_the_cpu"] = torch.ones(1)


def batched(examples):
    return Batch(*torch.utils.data.default_collate(examples))


def awkward(folder, device, stop_at=None, keep_data_there=False):
    torch.manual_seed(0)
    model, task = Scaled(), Holding()
    place = device if keep_data_there else "cpu"
    data = [(torch.randn(2).to(place), np.array([i / 7])) for i in range(8)]
    harness.fit(
        model=model,
        optimizer=torch.optim.Adagrad(
            [*model.parameters(), task.shift, *task.head.parameters()], 0.1
        ),
        schedule=Constant(),
        data=Datasets(train=data, val=data, batch_size=4, collate=batched),
        task=task,
        trainer=harness.Trainer(duration=6, device=device, stop_at=stop_at),
        hooks={"noting": Noting(), "mean": WeightAverage()},
        folder=folder,
    )
    return can_be_pinned(batched(data))


@pytest.mark.parametrize("keep_data_there", [False, True])
def test_what_a_task_a_batch_and_an_optimizer_hold_goes_to_a_device_without_doubles(
    there, keep_data_there
):
    awkward("cpu", "cpu")
    for stop_at in (3, None):
        pinned = there(awkward, "run", "standin", stop_at, keep_data_there, has_doubles=False)
    assert column("run", "loss") == pytest.approx(column("cpu", "loss"), rel=1e-4)
    assert pinned != keep_data_there


def half_weights(folder, stop_at=None):
    """torch would round the moments to the weights' type, as it loads them."""

    class Momentum(torch.optim.Optimizer):
        def step(self, closure=None):
            for p in self.param_groups[0]["params"]:
                mean = self.state[p].setdefault("mean", torch.zeros_like(p, dtype=torch.float32))
                p.data -= mean.lerp_(p.grad.float(), 0.3).to(p.dtype) * self.param_groups[0]["lr"]

    torch.manual_seed(0)
    model, data = nn.Linear(2, 2).bfloat16(), [(torch.randn(2).bfloat16(), i % 2) for i in range(8)]
    harness.fit(
        model=model,
        optimizer=Momentum(model.parameters(), {"lr": 0.1}),
        schedule=Constant(),
        data=Datasets(train=data, val=data, batch_size=4),
        task=harness.tasks.Classification(),
        trainer=harness.Trainer(duration=6, device="standin", stop_at=stop_at),
        folder=folder,
    )


def test_precise_moments_of_half_weights_resume_on_the_device(there):
    there(half_weights, "straight"), there(half_weights, "run", 3), there(half_weights, "run")
    assert plain(last("run")["optimizer"]) == plain(last("straight")["optimizer"])


class Overflowing(harness.Task):
    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]).float(), batch[1]) * (
            1e9 if self.engine_step == 2 else 1e-3
        )


def fused_adam_that_ignores_an_overflow(*overrides):
    """As MPS's did, before torch's pull request 186360."""
    kernel = torch._fused_adamw_
    with patch("torch._fused_adamw_", lambda *a, **k: kernel(*a, **k | {"found_inf": None})):
        worker.command(*overrides)


def test_an_update_that_overflowed_is_skipped_whatever_the_fused_kernel_does(there):
    task = ["task=custom", "task._target_=tests.device.test_device.Overflowing"]
    there(
        fused_adam_that_ignores_an_overflow,
        *TINY[:-1],
        *task,
        "trainer.device=standin",
        "trainer.precision=fp16",
        "hydra.run.dir=run",
    )
    assert (result("run")["status"], result("run")["skipped_steps"]) == ("finished", 1)
