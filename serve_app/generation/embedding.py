"""Turns a server's call for embeddings into the engine's requests."""

from ...workers.core.errors import InvalidRequest
from ...workers.core.input_processor import InputProcessor
from ...workers.core.params import SamplingParams
from ...workers.core.request import Adapter, Request
from ..text.truncation import truncation_for
from . import limits
from .prepare import PreparedCall
from .request import PromptList
from .served_model import ServedModel


def prepare_embeddings(
    given: PromptList,
    params: SamplingParams,
    model: ServedModel,
    input_processor: InputProcessor,
    *,
    tenant: str,
    adapter: Adapter | None,
) -> PreparedCall:
    """An error about one of several prompts says which."""
    truncation = truncation_for(params, input_processor, default_side="right")
    limits.check_choices(len(given.prompts), params)
    requests: list[Request] = []
    num_tokens = 0
    for index, prompt in enumerate(given.prompts):
        try:
            # An empty text must be refused, and not pass as a lone BOS.
            token_ids = model.encode_prompt(prompt, given.add_special_tokens, truncation=truncation) if prompt else []
            num_tokens += len(token_ids)
            limits.check_tokens([num_tokens], 0, params, "prompt")
            requests.append(input_processor.embedding_request(token_ids, params, model.pooling.mean, tenant, adapter))
        except InvalidRequest as error:
            if error.field == "truncate_prompt_tokens":
                raise
            entry = f"entry {index} " if len(given.prompts) > 1 else ""
            raise InvalidRequest("prompt", entry + error.problem) from None
    return PreparedCall(requests=requests, token_bytes=model.token_bytes, prompt_only=True)
