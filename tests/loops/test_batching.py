"""Samplers, loaders and collate functions, and runs with no validation set."""

import itertools
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, TensorDataset

import harness
from harness.data import Datasets, Loaders
from harness.engine.feed import BatchSplit
from harness.schedules import Constant
from harness.tasks import Classification
from tests.loops.cases import SIZE, network, points, sgd
from tests.support import assert_same_run, column, result

CPU = torch.device("cpu")
BUDGET = [
    "data=dataset",
    "data.train={_target_:tests.loops.cases.sequences}",
    "data.batch_sampler={_target_:tests.loops.test_batching.ShuffledBudget,_partial_:true}",
    "data.collate={_target_:tests.loops.cases.pad,_partial_:true}",
    "model=custom",
    "model._target_=tests.loops.cases.bigrams",
    "task=next_token",
    "scheduler=eden",
    "scheduler.warmup_steps=0",
    "trainer.device=cpu",
]
VALIDATION = "data.val={_target_:tests.loops.cases.sequences,seed:1}"


class ShuffledBudget:
    """Draws from the global generator, and gives one more batch in each odd epoch."""

    def __init__(self, dataset):
        self.size = len(dataset)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.randperm(self.size).tensor_split(4 + self.epoch % 2))


def rows_of(source, updates, first=0, seed=0):
    """Return the rows of `points` in each of some updates."""
    batches = source.load(seed, CPU).train(first, None, BatchSplit())
    return [u.micro_batches[0][0][1].tolist() for u in itertools.islice(batches, updates)]


def fit(data, model=None, duration="2ep", **arguments):
    model = model or network(3, SIZE)
    return harness.fit(
        model=model,
        optimizer=sgd(model, 0.01),
        schedule=Constant(),
        data=data,
        task=arguments.pop("task", Classification()),
        trainer=harness.Trainer(duration=duration, device="cpu"),
        folder="run",
        **arguments,
    )


def test_a_batch_sampler_resumes_at_other_workers_and_branches(cli):
    run = [*BUDGET, VALIDATION, "trainer.duration=3ep"]
    cli(*run, "hydra.run.dir=whole")
    assert column("whole", "epoch") == [0] * 4 + [1] * 5 + [2] * 4
    cli(*run, "trainer.stop_at=6", "hydra.run.dir=paused")
    cli("branch", "paused", "trainer.duration=4ep", "hydra.run.dir=longer")
    assert column("longer", "step", "evals.csv") == [4, 9, 13, 18]
    assert column("longer", "loss")[:13] == column("whole", "loss")
    cli("branch", "paused", "seed=1", "hydra.run.dir=reseeded")
    assert column("reseeded", "epoch") == column("whole", "epoch")
    cli("branch", "paused", "+data.train.seed=5", "hydra.run.dir=new")
    assert column("new", "epoch") == [0] * 4 + [1] * 2 + [2] * 4  # new data begins an epoch
    cli("resume", "paused", "data.workers=2")
    assert_same_run("paused", "whole")


def test_jobs_with_a_batch_sampler_share_a_prefix(cli):
    cli("-m", *BUDGET, VALIDATION, "trainer.duration=2ep,3ep", "hydra.sweep.dir=sweep")
    cli(*BUDGET, VALIDATION, "trainer.duration=3ep", "hydra.run.dir=alone")
    (longer,) = Path("sweep").glob("*3ep*")
    assert result(longer)["computed_steps"] == 13 - 8
    assert_same_run(longer, "alone")


def test_a_shuffled_loader_follows_the_seed_and_resumes_without_loading():
    loaded = []

    class Watched(TensorDataset):
        def __getitem__(self, row):
            loaded.append(row)
            return super().__getitem__(row)

    source = Loaders(train=DataLoader(Watched(*points().tensors), 6, shuffle=True))
    batches = rows_of(source, 8)
    epochs = [list(itertools.chain(*batches[start : start + 4])) for start in (0, 4)]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == list(range(SIZE))
    assert rows_of(source, 8, seed=1) != batches
    updates = source.load(0, CPU).train(6, None, BatchSplit())
    loaded.clear()
    next(updates)
    assert loaded == batches[6]


def test_drop_last_leaves_out_other_rows_in_each_epoch():
    kept = rows_of(Datasets(train=points(), batch_size=6), 8)
    dropped = rows_of(Datasets(train=points(), batch_size=6, drop_last=True), 6)
    assert dropped == kept[:3] + kept[4:7]


def test_loaders_may_divide_one_dataset_by_their_samplers(caplog):
    dataset = points()
    train = DataLoader(dataset, 4, sampler=torch_data.SubsetRandomSampler(range(15)))
    val = DataLoader(dataset, batch_sampler=[[15, 16], [17, 18, 19, 20, 21]])
    feed = Loaders(train=train, val=val).load(0, CPU)
    scored = [batch[1].tolist() for batch, _ in feed.evaluate("val", BatchSplit())]
    assert scored == val.batch_sampler and caplog.text == ""


def mixup(examples):
    inputs, labels = torch_data.default_collate(examples)
    assert len(inputs) % 2 == 0
    return torch.lerp(inputs, inputs.flip(0), torch.rand(())), labels


def test_mixup_is_kept_out_of_validation(caplog):
    odd = TensorDataset(*points()[:21])
    settings = {"train": odd, "val": points(2), "batch_size": 4, "collate": mixup}
    Datasets(**settings).load(0, CPU)
    assert "data.collate: is random" in caplog.text
    caplog.clear()
    model = network(3, SIZE)
    outcome = fit(
        Datasets(**settings, drop_last=True, val_collate=torch_data.default_collate), model
    )
    inputs, labels = points(2).tensors
    true_loss = nn.functional.cross_entropy(model(inputs), labels).item()
    assert (outcome.step, outcome.metrics["val_loss"]) == (10, pytest.approx(true_loss))
    assert caplog.text == ""


def test_a_shuffled_hugging_face_stream_has_another_order_in_each_pass():
    import datasets

    rows = datasets.Dataset.from_dict({"row": list(range(12))})
    stream = rows.to_iterable_dataset(num_shards=3).shuffle(seed=0, buffer_size=4)

    def read(source, step=0, position=None):
        for update in source.load(0, CPU).train(step, position, BatchSplit()):
            yield update.micro_batches[0][0]["row"].tolist(), update.position()

    source = Datasets(train=stream, batch_size=6)
    batches, positions = zip(*itertools.islice(read(source), 6), strict=True)
    expected = []
    for epoch in range(3):
        stream.set_epoch(epoch)
        expected.append([example["row"] for example in stream])
    assert [batches[k] + batches[k + 1] for k in (0, 2, 4)] == expected
    assert expected[0] != expected[1]
    resumed = [batch for batch, _ in itertools.islice(read(source, 3, positions[2]), 3)]
    assert resumed == list(batches[3:])


def test_one_graph_a_batch_trains_with_batch_norm():
    graphs = [(torch.randn(34, 3), torch.randint(2, (34,))) for _ in range(4)]
    source = Datasets(train=graphs[:3], val=graphs[3:], batch_size=1, collate=lambda one: one[0])
    assert fit(source, nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))).status == "finished"


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        return iter(points())


@pytest.mark.pictures
def test_a_stream_trains_with_no_validation_set():
    assert fit(Loaders(train=DataLoader(Stream(), 4)), duration=7).step == 7
    assert Path("run/curves.png").exists()


def test_a_test_loader_is_scored_once_and_chooses_nothing():
    outcome = fit(Loaders(train=DataLoader(points(), 8), test=DataLoader(points(2), 8)))
    assert outcome.best is None and set(outcome.test) == {"test_loss", "test_accuracy"}


def test_a_summary_points_to_no_evaluations_where_there_are_none(cli):
    said = cli(*BUDGET, "trainer.duration=4", "hydra.run.dir=run")
    assert "steps.csv, checkpoints/" in said.out and "evals.csv" not in said.out


def test_a_sweep_with_no_validation_set_trains_and_ranks_nothing(cli):
    said = cli("-m", *BUDGET, "trainer.duration=4", "optimizer.lr=0.1,0.2", "hydra.sweep.dir=sweep")
    jobs = [file.parent for file in Path("sweep").glob("*/result.json")]
    assert [result(job)["status"] for job in jobs] == ["finished"] * 2
    assert "no validation set" in said.out and "Run the best" not in said.out
    assert "data.val: is required" in cli("evaluate", jobs[0], status=2).err
    assert "data.val: is required" in cli("tune", *BUDGET, status=2).err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.monitor=val_loss", "trainer.monitor: needs evaluations"),
        ("trainer.eval_every=5", "trainer.eval_every: needs evaluations"),
        ("hooks=early_stop", "hooks.early_stop: needs evaluations"),
        ("trainer.duration=100samples", "trainer.duration: counts samples"),
        ("data.drop_last=true", "data.drop_last: has no effect"),
        ("data.val_fraction=0.1", "data.val_fraction: would take away rows"),
        ("data.batch_ramp=[[2,5]]", "data.batch_ramp: can't be combined with batch_sampler"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(cli, override, message):
    assert message in cli(*BUDGET, override, status=2).err


class Shrinking:
    """Depends on a global variable, so it gives no epoch twice."""

    sizes = itertools.count(SIZE, -1)

    def __iter__(self):
        return iter(range(next(self.sizes)))


class Endless:
    def __iter__(self):
        return itertools.cycle(range(SIZE))


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (torch_data.DistributedSampler(points(), 2, 0), "DistributedSampler divides the data"),
        (Shrinking(), "the run's schedule would be wrong"),
        (Endless(), "does not end"),
        ([0, SIZE], "gives the index 22"),
        ([(0, 64), (1, 64)], "each index must be a whole number"),
        (torch_data.BatchSampler(range(SIZE), 4, False), "as the batch_sampler"),
    ],
)
def test_a_sampler_that_cannot_be_followed_is_refused(sampler, message):
    with pytest.raises(harness.InputError, match=f"data.train: .*{message}"):
        fit(Loaders(train=DataLoader(points(), 4, sampler=sampler)))
