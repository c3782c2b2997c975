import copy

import pytest
import torch
from torch import nn

from harness.run.placement import place_model


@pytest.mark.parametrize("channels", [2, 3, 7, 8, 12, 16])
def test_a_strided_pointwise_convolution_has_the_gradient_of_double_precision(channels):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, channels, 3), nn.Conv2d(channels, 16, 1, stride=2))
    exact = copy.deepcopy(model).double()
    x = torch.randn(64, 3, 34, 34)
    place_model(model, torch.device("cpu"), channels_last=True)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    model(x.contiguous(memory_format=torch.channels_last)).square().mean().backward()
    exact(x.double()).square().mean().backward()
    for parameter, reference in zip(model.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, reference.grad.float(), rtol=1e-3, atol=1e-5)
