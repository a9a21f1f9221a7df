"""How the scores of a prompt look in a reply."""

from collections.abc import Sequence

from ....workers.core.outputs import PromptScores, TokenLogprobs
from ...generation.scores import finite_logprob, loss_of
from ...generation.served_model import ServedModel
from ..rendering import Json
from .logprobs import token_label
from .schemas import BaseCompletionRequest


def render_prompt_scores(
    body: BaseCompletionRequest, prompt: Sequence[int], scores: PromptScores, model: ServedModel
) -> Json:
    fields: Json = {}
    if body.prompt_logprobs is not None:
        scored = zip(prompt[1:], scores.logprobs, strict=True)
        fields["prompt_logprobs"] = [None, *(_by_id(*pair, body.prompt_logprobs, model) for pair in scored)]
    if body.return_loss:
        fields["loss"] = loss_of(scores.logprobs)
    if body.return_hidden_states:
        fields["hidden_states"] = scores.hidden_state
    if body.return_logits:
        fields["logits"] = scores.logits
    return fields


def _by_id(token: int, scores: TokenLogprobs, top: int, model: ServedModel) -> dict[int, Json]:
    """As in vLLM, the prompt's own token comes first. Its rank is known only if it is among the top ones."""
    ranks = {other: rank for rank, (other, _) in enumerate(scores.top, 1)}
    return {
        candidate: {
            "logprob": finite_logprob(logprob),
            "rank": ranks.get(candidate),
            "decoded_token": token_label(candidate, model),
        }
        for candidate, logprob in [(token, scores.logprob), *scores.top[:top]]
    }
