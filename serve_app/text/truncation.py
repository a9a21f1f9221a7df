"""Cuts a prompt down to `truncate_prompt_tokens`."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...workers.core.errors import InvalidRequest
from ...workers.core.input_processor import InputProcessor
from ...workers.core.params import SamplingParams, Side


@dataclass(frozen=True)
class Truncation:
    max_tokens: int
    side: Side  # that is cut off

    def cut(self, tokens: Sequence[int], is_added: Sequence[int] = ()) -> list[int]:
        """As in transformers, the tokens that `is_added` marks stay: a model needs its BOS, and may pool at its EOS."""
        surplus = len(tokens) - self.max_tokens
        if surplus <= 0:
            return list(tokens)
        removable = [index for index, added in enumerate(is_added or [False] * len(tokens)) if not added]
        if surplus >= len(removable):
            raise InvalidRequest("truncate_prompt_tokens", "leaves no room beside the tokenizer's special tokens")
        dropped = set(removable[:surplus] if self.side == "left" else removable[-surplus:])
        return [token for index, token in enumerate(tokens) if index not in dropped]

    def require_no_cut(self, tokens: Sequence[int]) -> None:
        """For a prompt with images, none of which can lose a part."""
        if len(tokens) > self.max_tokens:
            raise InvalidRequest("truncate_prompt_tokens", f"cannot cut a prompt with images; it has {len(tokens)}")

    def cut_text(self, text: str, max_characters: int) -> str:
        return text[-max_characters:] if self.side == "left" else text[:max_characters]


def truncation_for(params: SamplingParams, input_processor: InputProcessor, default_side: Side) -> Truncation | None:
    """As in vLLM, generation cuts off the left by default, and embedding the right."""
    wanted = params.truncate_prompt_tokens
    if wanted is None:
        return None
    if wanted > input_processor.max_model_len:
        raise InvalidRequest(
            "truncate_prompt_tokens", f"must not be above the context, {input_processor.max_model_len} tokens"
        )
    if wanted == -1:
        room = input_processor.max_length - (params.max_tokens or 1)
        wanted = room if room > 0 else input_processor.max_length
    return Truncation(min(wanted, input_processor.max_length - 1), params.truncation_side or default_side)
