"""Small transformers: a classifier over an image's rows, and a language model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.errors import InputError, check_choice, check_float, check_int


class Block(nn.Module):
    def __init__(
        self, width: int, heads: int, hidden: int, dropout: float, pre_norm: bool, causal: bool
    ) -> None:
        super().__init__()
        self.heads, self.pre_norm, self.causal = heads, pre_norm, causal
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return cast(Tensor, self.out(mixed.transpose(1, 2).flatten(2)))

    def forward(self, x: Tensor) -> Tensor:
        for layer, norm in ((self.attend, self.norm1), (self.mlp, self.norm2)):
            x = (
                x + self.dropout(layer(norm(x)))
                if self.pre_norm
                else norm(x + self.dropout(layer(x)))
            )
        return x


def _stack(
    width: int, depth: int, heads: int, expansion: int, dropout: float, norm: str, causal: bool
) -> nn.Sequential:
    if width % check_int("heads", heads):
        raise InputError("heads", f"must divide the width, {width}, and is {heads}")
    pre_norm = check_choice("norm", norm, ("pre", "post")) == "pre"
    settings = (
        width,
        heads,
        expansion * width,
        check_float("dropout", dropout, 0, 1),
        pre_norm,
        causal,
    )
    stack = nn.Sequential(*(Block(*settings) for _ in range(check_int("depth", depth, 1, 1000))))
    if pre_norm:
        stack.add_module("norm", nn.LayerNorm(width))
    return stack


class Transformer(nn.Module):
    """Each row of the input is a token, and the class is read from their mean.

    Post-norm is the default because it needs warmup, which is what there is to learn from it.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        width: int = 64,
        depth: int = 2,
        heads: int = 4,
        dropout: float = 0.1,
        norm: str = "post",
    ) -> None:
        super().__init__()
        if len(input_shape) < 2:
            raise InputError(
                "", f"a transformer needs rows, and an input is {input_shape}: try model=mlp"
            )
        rows, width = input_shape[-2], check_int("width", width)
        self.embed = nn.Linear(math.prod(input_shape) // rows, width)
        self.position_embed = nn.Parameter(0.02 * torch.randn(rows, width))
        self.blocks = _stack(width, depth, heads, 2, dropout, norm, causal=False)
        self.head = nn.Linear(width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.embed(x.movedim(-2, 1).flatten(2)) + self.position_embed
        return cast(Tensor, self.head(self.blocks(tokens).mean(1)))


class GPT(nn.Module):
    """A causal transformer from tokens to the logits of each next one."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        width: int = 128,
        depth: int = 3,
        heads: int = 4,
        dropout: float = 0.0,
        norm: str = "pre",
    ) -> None:
        super().__init__()
        if len(input_shape) != 1:
            raise InputError("", f"gpt reads tokens, and an input is {input_shape}: try data=text")
        width = check_int("width", width)
        self.embed = nn.Embedding(num_classes, width)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.position_embed = nn.Parameter(0.1 * torch.randn(input_shape[0], width))
        self.blocks = _stack(width, depth, heads, 4, dropout, norm, causal=True)
        self.head = nn.Linear(width, num_classes)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.position_embed[: tokens.shape[1]]
        return cast(Tensor, self.head(self.blocks(x)))
