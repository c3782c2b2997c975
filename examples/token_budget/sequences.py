"""Sequences of many lengths, in batches that each hold about the same number of tokens."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

VOCABULARY = 16


class Counting(torch.utils.data.Dataset[Tensor]):
    """Generated sequences, each of which counts up in steps of 1, 2 or 3, and wraps around.

    Their lengths are all even or all `odd`, so that two sets need have no sequence in common.
    """

    def __init__(self, size: int, odd: bool) -> None:
        draw = random.Random(0).randint
        self.sequences = [
            (draw(0, VOCABULARY) + draw(1, 3) * torch.arange(2 * draw(2, 20) + odd)) % VOCABULARY
            for _ in range(size)
        ]

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: int) -> Tensor:
        return self.sequences[index]


class TokenBudget:
    """A batch sampler. No batch has more than `tokens` tokens, with its padding."""

    def __init__(self, dataset: Counting, tokens: int) -> None:
        self.lengths = [len(sequence) for sequence in dataset.sequences]
        self.tokens = tokens

    def __iter__(self) -> Iterator[list[int]]:
        # Sorting by a noisy length keeps the padding small, and gives each epoch other batches.
        order = sorted(range(len(self.lengths)), key=lambda i: random.gauss(self.lengths[i], 3))
        batches: list[list[int]] = [[]]
        for index in order:
            longest = max(self.lengths[i] for i in [*batches[-1], index])
            if batches[-1] and longest * (len(batches[-1]) + 1) > self.tokens:
                batches.append([])
            batches[-1].append(index)
        random.shuffle(batches)
        return iter(batches)


def pad(sequences: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the inputs, and each one's next token as its target. A target of -100 is padding."""
    inputs = pad_sequence([tokens[:-1] for tokens in sequences], batch_first=True)
    targets = pad_sequence([tokens[1:] for tokens in sequences], True, padding_value=-100)
    return inputs, targets


class Recurrent(nn.Module):
    """Predicts each next token."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.gru(self.embedding(tokens))
        logits: Tensor = self.head(states)
        return logits
