"""What is worked out about a model and its loss is right, printed, stored and open to override."""

import json
import logging
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import default_collate

import harness
from harness.data import Datasets
from harness.schedules import Constant
from harness.tasks import Classification, NextToken
from tests.commands import all_on_two_ranks
from tests.support import TINY, column, last, result, tiny
from tests.zoo.cases import points

VOCABULARY = 10


class Tokens(torch.utils.data.Dataset):
    """Labels are the inputs, as Hugging Face's are. Rows have from two to five real targets."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        tokens = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(index))[:6]
        labels = tokens.masked_fill(torch.arange(6) > 2 + index % 4, -100)
        return {"input_ids": tokens, "labels": labels}


class Bigram(nn.Embedding):
    def __init__(self):
        super().__init__(VOCABULARY, VOCABULARY)


class CallsSuper(NextToken):
    def predict(self, model, batch):
        return super().predict(model, batch)


class PerSequence(NextToken):
    def loss(self, model, batch):
        return token_losses(model, batch).nanmean(1).mean()


def token_losses(model, batch, shift=True):
    """Return each position's loss, with NaN where it has no label."""
    logits = model(batch["input_ids"])
    labels = batch["labels"]
    if shift:
        logits = logits[:, :-1]
        labels = labels[:, 1:]
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return losses.masked_fill(labels == -100, torch.nan)


def fit(model, task, rows, batch_size=8, optimizer=None, hooks=None, folder="run", **trainer):
    return harness.fit(
        model=model,
        optimizer=optimizer or torch.optim.SGD(model.parameters(), 0.1),
        schedule=Constant(),
        data=Datasets(train=rows, val=rows, batch_size=batch_size),
        task=task,
        trainer=harness.Trainer(**{"duration": 1, "device": "cpu"} | trainer),
        folder=folder,
        hooks=hooks,
    )


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("task", "shift"),
    [(NextToken(), True), (CallsSuper(), True), (NextToken(shift_labels=False), False)],
    ids=["ours", "a subclass", "stated"],
)
def test_labels_that_copy_the_input_are_shifted_unless_the_user_says_not(task, shift, caplog):
    caplog.set_level(logging.INFO)
    model = Bigram()
    expected = token_losses(model, default_collate([Tokens()[i] for i in range(8)]), shift)
    outcome = fit(model, task, Tokens(), micro_batch_size=3)
    assert column("run", "loss") == pytest.approx([expected.nanmean().item()])
    assert outcome.findings["shift_labels"] == last("run")["findings"]["shift_labels"] == shift
    assert ("shifted by one" if shift else "used as they are") in caplog.text


def test_evaluate_gives_the_runs_figure_for_a_loss_of_each_sequence(cli):
    here = "tests.checks.test_record"
    cli(
        "model=custom",
        f"model._target_={here}.Bigram",
        "data=dataset",
        f"data.train={{_target_:{here}.Tokens}}",
        f"data.val={{_target_:{here}.Tokens}}",
        "data.batch_size=3",
        "task=custom",
        f"task._target_={here}.PerSequence",
        "trainer.duration=3",
        "hydra.run.dir=run",
    )
    batch = default_collate([Tokens()[index] for index in range(8)])
    expected = token_losses(harness.load_model("run"), batch).nanmean(1).mean().item()
    assert result("run")["findings"]["count"] == "examples"
    assert result("run")["metrics"]["val_loss"] == pytest.approx(expected)
    assert json.loads(cli("evaluate", "run", "--json").out)["val_loss"] == pytest.approx(expected)


def test_a_probe_that_is_not_sure_asks_for_the_key():
    class Noisy(PerSequence):
        def loss(self, model, batch):
            return super().loss(model, batch) + torch.rand(())

    with pytest.raises(harness.InputError, match=r"task\.count: .*Set it to targets"):
        fit(Bigram(), Noisy(), Tokens())
    assert fit(Bigram(), Noisy(count="examples"), Tokens()).findings["count"] == "examples"


@pytest.mark.parametrize("eval_every", [None, 1, 5])
def test_only_training_advances_a_count_of_forward_passes(eval_every):
    class Counting(nn.Linear):
        passes = 0

        def forward(self, x):
            self.passes += 1
            return super().forward(x)

    model = Counting(4, 3)
    fit(model, Classification(), points(), duration=12, eval_every=eval_every)
    assert model.passes == 12


def test_a_head_that_a_hook_swaps_into_a_group_trains_as_in_a_plain_loop():
    def swap_head(model, optimizer):
        model[1] = nn.Linear(5, 3)
        nn.init.constant_(model[1].weight, 0.1)
        nn.init.zeros_(model[1].bias)
        optimizer.param_groups[0]["params"][2:] = model[1].parameters()

    class Swap(harness.Hook):
        def on_step_start(self, engine):
            if engine.step == 2:
                swap_head(engine.model, engine.optimizer)

    def network():
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))

    rows = points()
    x, y = default_collate(rows)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    expected = []
    for step in range(6):
        if step == 2:
            swap_head(model, optimizer)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    fit(network(), Classification(), rows, len(rows), hooks={"swap": Swap()}, duration=6)
    assert column("run", "loss") == pytest.approx(expected)


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 10)
        self.body = nn.Linear(64, 6)

    def forward(self, x):
        return self.head(self.body(x.flatten(1)))


HEAD_FIRST = [
    *[override for override in TINY if not override.startswith("model")],
    "model=custom",
    "model._target_=tests.checks.test_record.HeadFirst",
    "hydra.run.dir=run",
]


@pytest.mark.parametrize(("stated", "head"), [([], "head"), (["optimizer.head=body"], "body")])
def test_the_head_is_the_layer_that_runs_last_unless_it_is_stated(cli, stated, head):
    said = cli(*HEAD_FIRST, *stated, "hooks=thaw", "hooks.thaw.at=10", "trainer.stop_at=2")
    assert f"the head is {head} (optimizer.head)" in said.out
    frozen = {"head": "body", "body": "head"}[head]
    assert last("run")["flags"]["frozen"] == [f"{frozen}.weight", f"{frozen}.bias"]


def test_layer_decay_gives_the_full_rate_to_the_layer_that_runs_last(cli):
    cli(*HEAD_FIRST, "optimizer.layer_decay=0.5", "scheduler=constant", "optimizer.lr=0.01")
    state = last("run")
    rates = {}
    for names, group in zip(state["groups"], state["optimizer"]["param_groups"], strict=True):
        rates.update(dict.fromkeys(names, group["lr"]))
    assert (rates["head.weight"], rates["body.weight"]) == pytest.approx((0.01, 0.005))


def test_the_final_norm_of_opt_comes_after_its_blocks():
    from transformers import OPTConfig, OPTForCausalLM

    from harness.checks.layers import find_layers, parameter_uses

    sizes = {"hidden_size": 8, "ffn_dim": 8, "word_embed_proj_dim": 8, "num_attention_heads": 1}
    model = OPTForCausalLM(OPTConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))
    uses = parameter_uses(model, lambda: model(torch.zeros(1, 3, dtype=torch.long)))
    layers = find_layers(model, uses, stated=[])
    assert "model.decoder.final_layer_norm.weight" in layers[-1]
    assert "model.decoder.embed_positions.weight" in layers[0]


def test_a_head_that_nothing_uses_is_refused(train):
    train("run", "optimizer.head=head", status=2)
    assert "optimizer.head: has no effect" in train.said.err


class DrawsNoise(Classification):
    def metrics(self, model, batch):
        noise = torch.rand(len(batch[1]))
        Path(f"noise-{torch.distributed.get_rank()}.json").write_text(json.dumps(noise.tolist()))
        return {**super().metrics(model, batch), "noise": noise}


def test_each_rank_draws_other_noise_in_validation(tmp_path):
    task = ["task=custom", "task._target_=tests.checks.test_record.DrawsNoise"]
    all_on_two_ranks([*tiny("data.limit=8"), *task, "hydra.run.dir=run"])
    first, second = [json.loads(path.read_text()) for path in tmp_path.glob("noise-*.json")]
    assert first
    assert not set(first) & set(second)


def test_a_gradient_penalty_is_told_what_to_write_and_that_works():
    class Penalised(harness.Task):
        def loss(self, model, batch):
            x = batch[0].clone().requires_grad_()
            (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return gradient.square().mean()

    class Mended(Penalised):
        def loss(self, model, batch):
            with torch.enable_grad():
                return super().loss(model, batch)

    with pytest.raises(
        harness.InputError, match=r"task: .*an evaluation computes none.*enable_grad"
    ):
        fit(nn.Linear(4, 1, bias=False), Penalised(), points())
    assert fit(nn.Linear(4, 1, bias=False), Mended(), points()).status == "finished"
