"""Cases on which a plain DDP wrapper fails or goes wrong. As a module, it trains them as a rank."""

import logging

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import harness
import harness.run.lifecycle
from tests.zoo import cases as zoo
from tests.zoo.cases import EXAMPLES, Case, cross_entropy, net, register
from tests.zoo.loops import by_harness

FROM_THE_ZOO = ("unused_parameters", "thawed_and_frozen_by_a_hook", "sparse_gradients")
CASES = {name: zoo.CASES[name] for name in FROM_THE_ZOO}
case = register(CASES)

ALSO_PAUSED = (*FROM_THE_ZOO, "checkpointed_from_the_fourth_update")


class Loss(harness.Task):
    """Trains on a plain loop's loss, and validates on the cross-entropy."""

    def __init__(self, function):
        self.function = function

    def loss(self, model, batch):
        return self.function(model, batch) if model.training else cross_entropy(model, batch, None)


def with_loss(model, function):
    task = Loss(function)
    return Case(model, task=task, loss=lambda model, batch, step: task.loss(model, batch))


class Twice(nn.Module):
    """Runs its middle layer twice, and through `wrap` once a hook has switched that on."""

    def __init__(self, wrap):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.middle = nn.Linear(4, 4)
        self.last = nn.Linear(4, 3)
        self.wrap = wrap
        self.wraps = False

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = self.wrap(self.middle, x) if self.wraps and x.requires_grad else self.middle(x)
        return self.last(x)


def wrapped_later(wrap):
    def event(model, optimizer, step):
        model.wraps = step >= 3

    return Case(Twice(wrap), event=event)


@case
def reentrant_from_the_fourth_update():
    return wrapped_later(lambda layer, x: checkpoint(layer, x, use_reentrant=True))


@case
def checkpointed_from_the_fourth_update():
    return wrapped_later(lambda layer, x: checkpoint(layer, x, use_reentrant=False))


class Recompute(torch.autograd.Function):
    """Hides a layer's parameters from the graph, as a reversible network does."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(gradient)
        return None, x.grad


@case
def a_backward_pass_of_its_own():
    return wrapped_later(Recompute.apply)


class Shift(torch.autograd.Function):
    """Adds a vector to the rows that are chosen, and gives it no gradient if there are none."""

    @staticmethod
    def forward(ctx, x, shift, chosen):
        ctx.chosen = chosen
        return x + shift * chosen

    @staticmethod
    def backward(ctx, gradient):
        if not ctx.chosen.any():
            return gradient, None, None
        return gradient, (gradient * ctx.chosen).sum(0), None


class FusedShift(torch.autograd.Function):
    """Adds to a hidden parameter's `.grad` itself, as a fused kernel may."""

    @staticmethod
    def forward(ctx, x, model):
        ctx.shift = model.shift
        return x + model.shift

    @staticmethod
    def backward(ctx, gradient):
        if ctx.shift.grad is None:
            ctx.shift.grad = torch.zeros_like(ctx.shift)
        ctx.shift.grad += gradient.sum(0)
        return gradient, None


class FusedShiftThroughData(FusedShift):
    """Its write leaves the gradient's version counter as it was."""

    @staticmethod
    def backward(ctx, gradient):
        if ctx.shift.grad is None:
            ctx.shift.grad = torch.zeros_like(ctx.shift)
        ctx.shift.grad.data += gradient.sum(0)
        return gradient, None


class Shifted(nn.Linear):
    def __init__(self, add_shift):
        super().__init__(4, 3)
        self.shift = nn.Parameter(torch.ones(3))
        self.add_shift = add_shift

    def forward(self, x):
        return self.add_shift(super().forward(x), self)


@case
def a_function_that_gives_no_gradient():
    return Case(Shifted(lambda x, model: Shift.apply(x, model.shift, x[:, :1] > 100)))


@case
def a_function_that_writes_a_gradient():
    return Case(Shifted(FusedShift.apply))


@case
def a_function_that_writes_a_gradient_through_data():
    return Case(Shifted(FusedShiftThroughData.apply))


class InBackward(torch.autograd.Function):
    """Calls a function on the gradient that passes through it."""

    @staticmethod
    def forward(ctx, x, function):
        ctx.function = function
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.function(gradient)
        return gradient, None


class ActsLast(nn.Linear):
    """Calls `act` at the end of each backward pass, when its gradients have been accumulated."""

    def __init__(self, act):
        super().__init__(4, 3)
        self.act = act

    def forward(self, x):
        x = InBackward.apply(x.clone().requires_grad_(), lambda gradient: self.act(self, gradient))
        return super().forward(x)


@case
def a_function_that_adds_to_a_finished_gradient():
    return Case(ActsLast(lambda layer, gradient: layer.weight.grad.add_(gradient.sum(0))))


@case
def a_collective_in_the_backward_pass():
    """SyncBatchNorm makes one too. The rank that goes without examples has another graph."""

    def count_ranks(layer, gradient):
        if torch.distributed.is_initialized():
            count = torch.ones(())
            torch.distributed.all_reduce(count)
            assert count == torch.distributed.get_world_size()

    return Case(ActsLast(count_ranks))


class Joined(nn.Module):
    """Its weights' gradients are parts of one tensor, which is no reason to give up the overlap."""

    def __init__(self):
        super().__init__()
        self.rows = nn.ParameterList(torch.randn(4) for _ in range(3))

    def forward(self, x):
        return x @ torch.cat(list(self.rows)).view(4, 3)


@case
def weights_that_are_concatenated():
    return Case(Joined())


def _lay_out_by_columns(model, optimizer, step):
    if step == 3:
        model[0].weight.data = model[0].weight.data.t().contiguous().t()


@case
def laid_out_anew_by_a_hook():
    return Case(net(), event=_lay_out_by_columns)


@case
def laid_out_anew_under_a_fused_optimizer():
    is_fused = torch.distributed.is_initialized()  # the plain loop's is not
    return Case(
        net(),
        event=_lay_out_by_columns,
        optimizer=lambda p: torch.optim.AdamW(p, 0.01, fused=is_fused),
    )


class SetByFirstBatch(nn.Linear):
    """Sets its bias in its first pass, as ActNorm does, and so to another value on each rank."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("is_set", torch.tensor(False))

    def forward(self, x):
        if self.training and not self.is_set:
            rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
            self.bias.data.fill_(rank)  # the softmax ignores it, so the losses are the plain loop's
            self.is_set.fill_(True)
        return super().forward(x)


@case
def weights_that_the_first_batch_sets():
    return Case(SetByFirstBatch())


@case
def a_gradient_penalty():
    @torch.enable_grad()
    def loss(model, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return cross_entropy(model, batch, None) + slope.square().mean()

    return with_loss(net(), loss)


@case
def a_gradient_that_the_loss_assigns():
    def loss(model, batch):
        if torch.is_grad_enabled():  # so that its mean over three ranks is the plain loop's
            is_rank = torch.distributed.is_initialized()
            factor = torch.distributed.get_rank() if is_rank else 1
            model.assigned.grad = torch.full((2,), 0.1 * factor)
        return cross_entropy(model, batch, None)

    model = net()
    model.assigned = nn.Parameter(torch.ones(2))
    return with_loss(model, loss)


@case
def a_hook_with_a_backward_pass():
    def event(model, optimizer, step):
        model.unused.sum().backward()
        model.zero_grad()

    model = net()
    model.unused = nn.Parameter(torch.ones(2))  # weight decay would shrink it, given a gradient
    return Case(model, event=event)


@case
def cast_there_and_back_by_a_hook():
    def event(model, optimizer, step):
        if step == 3:
            model[0].double().float()

    return Case(net(), event=event)


@case
def a_head_swapped_by_a_hook():
    def event(model, optimizer, step):
        if step == 3:
            model[-1] = nn.Linear(5, 3)
            nn.init.eye_(model[-1].weight)
            nn.init.zeros_(model[-1].bias)
            optimizer.param_groups[0]["params"][-2:] = model[-1].parameters()

    return Case(net(), event=event)


@case
def a_layer_grown_by_a_hook():
    def event(model, optimizer, step):
        if step == 3:
            model[-1].weight.data = F.pad(model[-1].weight.data, (0, 0, 0, 1))
            model[-1].bias.data = F.pad(model[-1].bias.data, (0, 1))

    return Case(net(), event=event, optimizer=lambda p: torch.optim.SGD(p, 0.1))


@case
def frozen_by_each_ranks_data():
    def loss(model, batch):
        chosen = batch[0][:, :3].argmax(1).tolist()
        for index, expert in enumerate(model.experts):
            expert.requires_grad_(index in chosen)
        return cross_entropy(model, batch, None)

    return with_loss(zoo.Experts(), loss)


class Lookup(nn.Module):
    """Has a sparse gradient, which none of its modules declares."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(11, 3))

    def forward(self, tokens):
        return F.embedding(tokens, self.table, sparse=True).mean(1)


@case
def undeclared_sparse_gradients():
    data = [(torch.randint(11, (3,)), torch.randint(3, ())) for _ in range(EXAMPLES)]
    return Case(Lookup(), data, optimizer=lambda p: torch.optim.SGD(p, 0.1))


class Optimistic(torch.optim.SGD):
    """Keeps each gradient for the next update, without a copy."""

    @torch.no_grad()
    def step(self, closure=None):
        if closure:
            with torch.enable_grad():
                closure()
        for p in self.param_groups[0]["params"]:
            earlier = self.state[p].get("earlier", p.grad)
            p -= self.param_groups[0]["lr"] * (2 * p.grad - earlier)
            self.state[p]["earlier"] = p.grad


@case
def an_optimizer_that_keeps_gradients():
    return Case(net(), optimizer=lambda p: Optimistic(p, 0.1))


class Spectral(nn.Linear):
    """Ends in a complex parameter, and masks its weight's gradient with a hook."""

    def __init__(self):
        super().__init__(4, 3)
        self.gain = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.weight.register_hook(lambda gradient: gradient.triu())

    def forward(self, x):
        return (super().forward(x) * self.gain).abs()


@case
def a_complex_parameter_and_a_masked_one():
    return Case(Spectral())


def _train_as_a_rank():
    harness.run.lifecycle.draw_curves = lambda *arguments: None
    torch.distributed.init_process_group("gloo")
    logger = logging.getLogger("harness.distributed")
    logger.setLevel(logging.INFO)
    for name in CASES:
        handler = logging.FileHandler(f"{name}-{torch.distributed.get_rank()}.log")
        logger.addHandler(handler)
        trained = by_harness(name, f"{name}/straight", cases=CASES, micro_batch_size=1)
        torch.save(trained.model.state_dict(), f"{name}-{torch.distributed.get_rank()}.pt")
        logger.removeHandler(handler)
        if name in ALSO_PAUSED:
            by_harness(name, f"{name}/paused", cases=CASES, micro_batch_size=1, stop_at=5)
            by_harness(name, f"{name}/paused", cases=CASES, micro_batch_size=1)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _train_as_a_rank()
