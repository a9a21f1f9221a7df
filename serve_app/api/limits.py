"""What one call may ask for, over all its choices."""

from collections.abc import Sequence

from ...workers.core.errors import InvalidRequest
from ...workers.core.params import SamplingParams
from ..text.grammars import Grammar

MAX_CHOICES = 1024  # prompts times n
MAX_CALL_TOKENS = 1 << 21  # in the prompt, the prediction, the stops and the lists of ids, counted for each choice
MAX_CALL_GRAMMAR = 1 << 24  # characters, likewise
MAX_CALL_SCORES = 1 << 19  # numbers that describe its prompts
MAX_CALL_IMAGE_BYTES = 1 << 28  # each choice gets a copy


def check_choices(prompts: int, params: SamplingParams) -> None:
    if prompts * params.n > MAX_CHOICES:
        raise InvalidRequest("prompt", f"the number of prompts times n may be at most {MAX_CHOICES}")


def check_tokens(lengths: Sequence[int], prediction: int, params: SamplingParams, prompt_field: str) -> None:
    lists = [params.stop_token_ids, params.logit_bias, _listed_logits(params), *params.stop_strings]
    shared = prediction + sum(len(one) for one in lists if one)
    if params.n * (sum(lengths) + shared * len(lengths)) > MAX_CALL_TOKENS:
        what = "tokens of prompt, prediction, stops and listed ids"
        raise InvalidRequest("n" if params.n > 1 else prompt_field, _too_many(MAX_CALL_TOKENS, what))


def check_grammar(grammar: Grammar | None, choices: int) -> None:
    if grammar and choices * len(grammar.lark) > MAX_CALL_GRAMMAR:
        raise InvalidRequest(grammar.field, _too_many(MAX_CALL_GRAMMAR, "characters of grammar"))


def check_images(files: Sequence[bytes], choices: int) -> None:
    if choices * sum(map(len, files)) > MAX_CALL_IMAGE_BYTES:
        raise InvalidRequest("n", _too_many(MAX_CALL_IMAGE_BYTES, "bytes of images"))


def check_scores(
    lengths: Sequence[int], params: SamplingParams, logprobs_field: str, vocab_size: int, hidden_size: int
) -> None:
    """`logprobs_field` is the one that asked for the prompt's logprobs."""
    logits = vocab_size if params.return_logits is True else len(_listed_logits(params))
    counts = {
        logprobs_field: 0 if params.prompt_logprobs is None else sum(lengths) * (1 + params.prompt_logprobs),
        "return_logits": len(lengths) * logits,
        "return_hidden_states": len(lengths) * hidden_size * params.return_hidden_states,
    }
    if (total := params.n * sum(counts.values())) > MAX_CALL_SCORES:
        problem = _too_many(MAX_CALL_SCORES, f"prompt logprobs, logits and hidden values, and this one has {total}")
        raise InvalidRequest(max(counts, key=counts.__getitem__), problem)


def _listed_logits(params: SamplingParams) -> Sequence[int]:
    return () if isinstance(params.return_logits, bool) else params.return_logits


def _too_many(limit: int, what: str) -> str:
    return f"over all its choices, a call may have {limit} {what}"
