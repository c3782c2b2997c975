"""Rows are packed in place of padding, wherever that leaves the loss as it is."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.checks.packing import keeps_packed_rows_apart
from harness.tasks.packing import pack
from tests.pretrained.conftest import TINY_DECODER


@given(st.lists(st.integers(0, 40), min_size=1, max_size=9).filter(any), st.integers(40, 90))
def test_each_target_keeps_its_token_and_its_position(lengths, max_width):
    tokens = torch.arange(len(lengths) * 40).view(-1, 40)
    is_target = torch.arange(40) < torch.tensor(lengths)[:, None]
    packed = pack(tokens, tokens.where(is_target, -100), max_width)
    is_kept = packed.targets != -100
    assert sorted(packed.targets[is_kept].tolist()) == tokens[is_target].tolist()
    assert packed.input_ids[is_kept].equal(packed.targets[is_kept])
    assert packed.position_ids[is_kept].equal(packed.targets[is_kept] % 40)
    assert packed.targets.shape[1] <= max_width
    assert packed.targets.numel() <= len(lengths) * max(lengths)


def test_rows_that_fit_together_leave_no_padding():
    is_target = torch.arange(30) < torch.tensor([30, 20, 10, 15, 15])[:, None]
    tokens = torch.ones(5, 30, dtype=torch.long)
    assert pack(tokens, tokens.where(is_target, -100), 64).targets.shape == (3, 30)


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [("llama", {}, True), ("lfm2", {"layer_types": ["conv", "full_attention"]}, False)],
)
def test_a_model_whose_rows_would_meet_is_not_packed(kind, settings, expected):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **TINY_DECODER, **settings))
    with torch.no_grad():
        assert keeps_packed_rows_apart(model.eval(), torch.arange(3, 20), 24) is expected
