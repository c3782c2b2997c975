"""Two small transformers: a classifier over an image's rows, and a language model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.errors import InputError, check_choice, check_float, check_int

_CLASSIFIER_POSITION_STD = 0.02
_GPT_EMBEDDING_STD = 0.1


class Block(nn.Module):
    """A transformer block: self-attention and then an MLP, each with a residual connection.

    With `pre_norm` the layer norm is applied to the input of each, and otherwise to each sum.
    """

    def __init__(
        self, width: int, heads: int, hidden: int, dropout: float, pre_norm: bool, causal: bool
    ) -> None:
        super().__init__()
        self.heads = heads
        self.pre_norm = pre_norm
        self.causal = causal
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def attend(self, x: Tensor) -> Tensor:
        """Apply multi-head self-attention to `x`, whose shape is (batch, tokens, width)."""
        qkv = self.qkv(x).unflatten(2, (3, self.heads, -1))
        # Each of the three is (batch, heads, tokens, width / heads).
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        joined_heads = attended.transpose(1, 2).flatten(2)
        return cast(Tensor, self.out(joined_heads))

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block to `x`, whose shape is (batch, tokens, width)."""
        if self.pre_norm:
            x = x + self.dropout(self.attend(self.norm1(x)))
            x = x + self.dropout(self.mlp(self.norm2(x)))
        else:
            x = self.norm1(x + self.dropout(self.attend(x)))
            x = self.norm2(x + self.dropout(self.mlp(x)))
        return cast(Tensor, x)


def _stack_blocks(
    width: int, depth: int, heads: int, dropout: float, norm: str, *, expansion: int, causal: bool
) -> nn.Sequential:
    """Check the settings, and return `depth` blocks whose MLPs are `expansion` times as wide."""
    if width % check_int("heads", heads) != 0:
        raise InputError("heads", f"must divide the width, {width}, and is {heads}")
    pre_norm = check_choice("norm", norm, ("pre", "post")) == "pre"
    dropout = check_float("dropout", dropout, low=0, high=1)
    depth = check_int("depth", depth, low=1, high=1000)

    stack = nn.Sequential()
    for _ in range(depth):
        stack.append(Block(width, heads, expansion * width, dropout, pre_norm, causal))
    if pre_norm:  # the last block's output is not yet normalised
        stack.add_module("norm", nn.LayerNorm(width))
    return stack


class Transformer(nn.Module):
    """A transformer classifier that takes each row of an image as a token, and pools by the mean.

    It has `depth` blocks of `width` features and `heads` attention heads, with a `dropout` rate.
    `norm` is `pre` or `post`. Post-norm is the default because it needs warmup, which is what this
    model is there to show.

    >>> import torch
    >>> model = Transformer(input_shape=(1, 8, 8), num_classes=10)
    >>> model(torch.zeros(2, 1, 8, 8)).shape
    torch.Size([2, 10])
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
        width = check_int("width", width)
        rows = input_shape[-2]
        values_per_row = math.prod(input_shape) // rows
        self.embed = nn.Linear(values_per_row, width)
        self.position_embed = nn.Parameter(_CLASSIFIER_POSITION_STD * torch.randn(rows, width))
        self.blocks = _stack_blocks(width, depth, heads, dropout, norm, expansion=2, causal=False)
        self.head = nn.Linear(width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits of each input's class."""
        rows = x.movedim(-2, 1).flatten(2)  # (batch, rows, channels * columns)
        tokens = self.embed(rows) + self.position_embed
        pooled = self.blocks(tokens).mean(1)
        return cast(Tensor, self.head(pooled))


class GPT(nn.Module):
    """A small causal language model, which gives the logits of the next token at each position.

    It has `depth` blocks of `width` features and `heads` attention heads, with a `dropout` rate.
    `norm` is `pre` or `post`. `input_shape` holds the length of the context, and `num_classes` is
    the size of the vocabulary.

    >>> import torch
    >>> model = GPT(input_shape=(64,), num_classes=256)
    >>> model(torch.zeros(2, 64, dtype=torch.long)).shape
    torch.Size([2, 64, 256])
    """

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
        context_length = input_shape[0]
        self.embed = nn.Embedding(num_classes, width)
        nn.init.normal_(self.embed.weight, std=_GPT_EMBEDDING_STD)
        self.position_embed = nn.Parameter(_GPT_EMBEDDING_STD * torch.randn(context_length, width))
        self.blocks = _stack_blocks(width, depth, heads, dropout, norm, expansion=4, causal=True)
        self.head = nn.Linear(width, num_classes)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map token ids of shape (batch, length) to logits of shape (batch, length, vocabulary)."""
        length = tokens.shape[1]
        x = self.embed(tokens) + self.position_embed[:length]
        return cast(Tensor, self.head(self.blocks(x)))
