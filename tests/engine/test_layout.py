import copy

import pytest
import torch
from torch import nn

from harness.data import Digits
from harness.engine.layout import place


@pytest.mark.parametrize("channels", [2, 3, 7, 8, 12, 16])
def test_a_strided_pointwise_convolution_has_the_gradient_of_double_precision(channels):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, channels, 3), nn.Conv2d(channels, 16, 1, stride=2))
    exact, x, cpu = copy.deepcopy(model).double(), torch.randn(64, 3, 34, 34), torch.device("cpu")
    place(model, Digits().load(0, cpu), cpu)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    model(x.contiguous(memory_format=torch.channels_last)).square().mean().backward()
    exact(x.double()).square().mean().backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad.float(), rtol=1e-3, atol=1e-5)
