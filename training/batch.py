"""Samples as the flat tensors of one training step.

Row i of a text pairs the target's states at position i with token i + 1, and predicts token i + 2. Every row has a key
and a value, but only those that predict one of the target's own tokens go through the rest of the head.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .sample import TrainingSample


@dataclass(frozen=True)
class TrainingBatch:
    tapped: Tensor  # [rows, taps, hidden]
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    row_counts: list[int]  # of each text
    scored: Tensor  # [scored rows] their indices: the last rows of each text
    scored_counts: list[int]
    places: Tensor  # [scored rows] counted from the text's first scored row
    labels: Tensor  # [scored rows] the token that came
    finals: Tensor  # [scored rows, hidden] the state that the target drew it from


def batch_of(samples: Sequence[TrainingSample], device: torch.device, as_served: bool = False) -> TrainingBatch:
    """`as_served` scores only what a server would draft: a reply from its second token on."""
    firsts = [sample.prompt_length - 1 if as_served else max(0, sample.first_own - 2) for sample in samples]
    counts = [len(sample.tokens) - 2 for sample in samples]
    positions = torch.cat([torch.arange(count) for count in counts])
    places = positions - torch.tensor(firsts).repeat_interleave(torch.tensor(counts))
    texts = list(zip(samples, firsts, strict=True))
    return TrainingBatch(
        tapped=torch.cat([sample.states[:-1, :-1] for sample in samples]).to(device),
        tokens=torch.cat([sample.tokens[1:-1] for sample in samples]).to(device),
        positions=positions.to(device),
        row_counts=counts,
        scored=(places >= 0).nonzero()[:, 0].to(device),
        scored_counts=[count - first for count, first in zip(counts, firsts, strict=True)],
        places=places[places >= 0].to(device),
        labels=torch.cat([sample.tokens[first + 2 :] for sample, first in texts]).to(device),
        finals=torch.cat([sample.states[first + 1 :, -1] for sample, first in texts]).to(device),
    )


def grouped(samples: Iterable[TrainingSample], tokens: int) -> Iterator[list[TrainingSample]]:
    """Each group but the last has at least so many tokens to score, or eight times as many in all."""
    group = []
    scored = 0
    rows = 0
    for sample in samples:
        group.append(sample)
        scored = scored + sample.own_tokens
        rows = rows + len(sample.tokens)
        if scored >= tokens or rows >= 8 * tokens:
            yield group
            group = []
            scored = 0
            rows = 0
    if group:
        yield group
