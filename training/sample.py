"""A text that the target wrote, with the states that it had on the way."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class TrainingSample:
    tokens: Tensor  # [length]
    states: Tensor  # [length - 1, taps + 1, hidden] bfloat16: what enters each tapped layer, then the final state
    prompt_length: int  # of the request that the text ends with a reply to
    first_own: int  # the target wrote the tokens from here on, which may include the request

    @property
    def own_tokens(self) -> int:
        return len(self.tokens) - self.first_own
