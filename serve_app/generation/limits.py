"""What one call to a server may ask for, over all its choices."""

from collections.abc import Sequence

from ...workers.core.errors import InvalidRequest
from ...workers.core.input_processor import InputProcessor
from ...workers.core.params import SamplingParams
from ..text.grammars import Grammar

MAX_CHOICES = 1024  # prompts times n
MAX_CALL_TOKENS = 1 << 21  # in the prompt, the prediction, the stops and the lists of ids, counted for each choice
MAX_CALL_GRAMMAR = 1 << 24  # characters, likewise
MAX_CALL_SCORES = 1 << 19  # numbers that describe its prompts
MAX_CALL_IMAGE_BYTES = 1 << 28  # each choice gets a copy


def check_choices(num_prompts: int, params: SamplingParams) -> None:
    if num_prompts * params.n > MAX_CHOICES:
        raise InvalidRequest("prompt", f"the number of prompts times n may be at most {MAX_CHOICES}")


def check_context(length: int, num_reserved_tokens: int, input_processor: InputProcessor, prompt_field: str) -> None:
    if length + max(1, num_reserved_tokens) <= input_processor.max_length:
        return
    asked = f"the prompt has {length} tokens"
    if num_reserved_tokens:
        asked += f" and the reply may have {num_reserved_tokens}"
    field = prompt_field if length >= input_processor.max_length else "max_tokens"
    raise input_processor.too_long(field, asked, length + num_reserved_tokens)


def check_tokens(lengths: Sequence[int], num_predicted_tokens: int, params: SamplingParams, prompt_field: str) -> None:
    lists = [params.stop_token_ids, params.logit_bias, _listed_logits(params), *params.stop_strings]
    num_shared_tokens = num_predicted_tokens + sum(len(items) for items in lists if items)
    if params.n * (sum(lengths) + num_shared_tokens * len(lengths)) > MAX_CALL_TOKENS:
        what = "tokens of prompt, prediction, stops and listed ids"
        raise InvalidRequest("n" if params.n > 1 else prompt_field, _too_many(MAX_CALL_TOKENS, what))


def check_grammar(grammar: Grammar, num_choices: int) -> None:
    if num_choices * len(grammar.lark) > MAX_CALL_GRAMMAR:
        raise InvalidRequest(grammar.field, _too_many(MAX_CALL_GRAMMAR, "characters of grammar"))


def check_images(files: Sequence[bytes], num_choices: int) -> None:
    if num_choices * sum(map(len, files)) > MAX_CALL_IMAGE_BYTES:
        raise InvalidRequest("n", _too_many(MAX_CALL_IMAGE_BYTES, "bytes of images"))


def check_scores(lengths: Sequence[int], params: SamplingParams, vocab_size: int, hidden_size: int) -> None:
    num_logits = vocab_size if params.return_logits is True else len(_listed_logits(params))
    counts = {
        "prompt_logprobs": 0 if params.prompt_logprobs is None else sum(lengths) * (1 + params.prompt_logprobs),
        "return_logits": len(lengths) * num_logits,
        "return_hidden_states": len(lengths) * hidden_size if params.return_hidden_states else 0,
    }
    total = params.n * sum(counts.values())
    if total > MAX_CALL_SCORES:
        problem = _too_many(MAX_CALL_SCORES, f"prompt logprobs, logits and hidden values, and this one has {total}")
        raise InvalidRequest(max(counts, key=counts.__getitem__), problem)


def _listed_logits(params: SamplingParams) -> Sequence[int]:
    return () if isinstance(params.return_logits, bool) else params.return_logits


def _too_many(limit: int, what: str) -> str:
    return f"over all its choices, a call may have {limit} {what}"
