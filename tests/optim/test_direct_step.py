import copy

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from harness.optim.direct_step import DirectStep
from tests.support import plain


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"maximize": True}, {"amsgrad": True}, {"fused": False}])
def test_it_equals_torchs_step_bit_for_bit(kind, options, monkeypatch):
    calls, real = [], kind.step
    monkeypatch.setattr(kind, "step", lambda self: calls.append(self) or real(self))

    def trained(direct):
        torch.manual_seed(0)
        weights = [torch.randn(37, requires_grad=True) for _ in range(3)]
        groups = [{"params": weights[:2]}, {"params": weights[2:], "weight_decay": 0.3}]
        optimizer = kind(groups, **{"fused": True, **options})
        step = DirectStep(optimizer) if direct else optimizer.step
        for k in range(12):
            for weight in weights:
                weight.grad = None if k == 4 and weight is weights[1] else torch.randn(37)
            optimizer.param_groups[0].update(lr=0.1 / (k + 1), betas=(0.9 - k / 99, 0.99))
            if k == 8:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            if k == 10:
                optimizer.state[weights[0]]["exp_avg"] = torch.zeros(37)
            step()
        return plain([weights, optimizer.state_dict()]), calls.count(optimizer)

    (ours, slow_steps), (theirs, _) = trained(True), trained(False)
    assert ours == theirs
    assert slow_steps == (12 if {"amsgrad", "fused"} & set(options) else 2)


@pytest.mark.parametrize("cause", ["own hook", "global hook", "wrapped", "renamed in torch", None])
def test_it_leaves_the_step_to_torch_when_that_may_be_watched(cause, monkeypatch, request):
    calls, real = [], torch.optim.AdamW.step
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.AdamW([weight], 0.1, weight_decay=0, fused=True)
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: calls.append(1) or real(self))
    if cause == "own hook":
        optimizer.register_step_post_hook(lambda *_: None)
    elif cause == "global hook":
        request.addfinalizer(register_optimizer_step_pre_hook(lambda *_: None).remove)
    elif cause == "wrapped":
        optimizer.step = optimizer.step
    elif cause:
        monkeypatch.setattr("harness.optim.direct_step._REGISTRY", object())
    step, weight.grad = DirectStep(optimizer), torch.ones(3)
    for _ in range(3):
        step()
    assert len(calls) == (3 if cause else 1) and weight.tolist() == pytest.approx([0.7] * 3)
