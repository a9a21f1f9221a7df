"""Turns a `GenerationRequest` into the engine's requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...workers.core.input_processor import InputProcessor
from ...workers.core.request import Image, Request, Thinking
from ..text.grammars import grammar_for
from ..text.harmony import in_final_channel
from ..text.messages import last_text
from ..text.offsets import TextOffsets
from ..text.reasoning import is_harmony, require_parser_for_budget
from ..text.spelling import spelling_for
from ..text.tools.json_calls import HARMONY, HERMES
from ..text.truncation import truncation_for
from . import limits
from .events import Echo
from .request import GenerationRequest, Messages, Prompt, PromptList
from .served_model import ServedModel
from .tool_use import ToolUse, plan_tool_use


@dataclass(frozen=True, kw_only=True)
class PreparedCall:
    """The engine's requests for one call, and what an `OutputProcessor` needs to read their updates."""

    requests: list[Request]  # one for each choice, in the order of their indices
    token_bytes: list[bytes] = field(repr=False)
    n: int = 1  # choices for each prompt
    tool_use: ToolUse | None = None
    echoes: Sequence[Echo] = ()  # one for each prompt, or none
    prompt_only: bool = False
    split_reasoning: bool = True

    @property
    def num_prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests[:: self.n])


def prepare(
    request: GenerationRequest, model: ServedModel, input_processor: InputProcessor, *, enforce_limits: bool = True
) -> PreparedCall:
    """Tokenizes and checks a request, which may block for seconds. The limits protect a server's other clients."""
    return _CallBuilder(request, model, input_processor, enforce_limits).build()


class _CallBuilder:
    def __init__(
        self, request: GenerationRequest, model: ServedModel, input_processor: InputProcessor, enforce_limits: bool
    ) -> None:
        params = request.params
        if model.reasoning_parser is None:
            require_parser_for_budget(params.thinking_token_budget)
        self._request = request
        self._params = params
        self._model = model
        self._input_processor = input_processor
        self._enforce_limits = enforce_limits
        self._truncation = truncation_for(params, input_processor, default_side="left")
        self._prediction: tuple[int, ...] = ()
        if params.prediction:
            self._prediction = tuple(model.tokenizer.encode(params.prediction, "prediction", add_special_tokens=False))

    def build(self) -> PreparedCall:
        request = self._request
        params = self._params
        model = self._model
        if isinstance(request.input, Messages):
            token_ids, images = self._encode_messages(request.input)
            prompts = [token_ids]
            is_new_turn = not request.input.continue_final_message
        else:
            prompts = self._encode_prompts(request.input)
            images = ()
            is_new_turn = False
        if self._enforce_limits:
            lengths = [len(prompt) for prompt in prompts]
            hidden_size = model.checkpoint.model_config.hidden_size
            limits.check_scores(lengths, params, self._input_processor.vocab_size, hidden_size)

        tool_use, grammar = self._plan_grammar(num_choices=params.n * len(prompts))
        spelling = spelling_for(params, model.checkpoint.vocabulary, is_new_turn)
        engine_requests = []
        for prompt in prompts:
            thinking = self._find_thinking(prompt)
            needs_header = is_new_turn and is_harmony(thinking) and not (tool_use and tool_use.parser is HARMONY)
            engine_requests += self._input_processor.requests(
                prompt,
                params,
                self._prediction,
                request.tenant,
                grammar=in_final_channel(grammar) if grammar and needs_header else grammar,
                thinking=thinking,
                adapter=request.adapter,
                images=images,
                spelling=spelling,
            )
        if request.return_token_sources:
            engine_requests = [replace(sample, reports_sources=True) for sample in engine_requests]
        return PreparedCall(
            requests=engine_requests,
            token_bytes=model.token_bytes,
            n=params.n,
            tool_use=tool_use,
            echoes=self._make_echoes(prompts),
            prompt_only=request.prompt_only,
            split_reasoning=request.split_reasoning,
        )

    def _encode_messages(self, chat: Messages) -> tuple[Sequence[int], tuple[Image, ...]]:
        request = self._request
        if self._enforce_limits:
            limits.check_images(chat.images, self._params.n)
        token_ids, images = self._model.encode_messages(chat, request.tools, request.task_id, self._truncation)
        if self._enforce_limits:
            self._check_lengths([len(token_ids)], "messages")
        return token_ids, images

    def _encode_prompts(self, given: PromptList) -> list[Sequence[int]]:
        """The first that is too long ends the call, before the next is tokenized."""
        if self._enforce_limits:
            limits.check_choices(len(given.prompts), self._params)
        task_id = self._request.task_id
        prompts = []
        lengths = []
        for prompt in given.prompts:
            token_ids = self._model.encode_prompt(prompt, given.add_special_tokens, task_id, self._truncation)
            prompts.append(token_ids)
            lengths.append(len(token_ids))
            if self._enforce_limits:
                self._check_lengths(lengths, "prompt")
        return prompts

    def _check_lengths(self, lengths: Sequence[int], prompt_field: str) -> None:
        """Checks the sum of the prompts so far, and the last one alone."""
        limits.check_tokens(lengths, len(self._prediction), self._params, prompt_field)
        limits.check_context(lengths[-1], self._request.num_reserved_tokens, self._input_processor, prompt_field)

    def _plan_grammar(self, num_choices: int) -> tuple[ToolUse | None, str | None]:
        request = self._request
        answer = grammar_for(self._params.structured_outputs)
        if request.tools:
            template = self._model.tokenizer.template
            tool_use, grammar = plan_tool_use(request, self._model.tool_parser, answer, template.shows_tools)
        else:
            tool_use, grammar = plan_tool_use(request, HERMES, answer)
        if grammar is None:
            return tool_use, None
        if self._enforce_limits:
            limits.check_grammar(grammar, num_choices)
        scope = None if request.tenant is None else (request.tenant, self._params.cache_salt)
        return tool_use, self._model.grammar_checker.checked(grammar, scope)

    def _find_thinking(self, prompt: Sequence[int]) -> Thinking | None:
        parser = self._model.reasoning_parser
        if parser is None:
            return None
        given = self._request.input
        budget = self._params.thinking_token_budget
        token_ids = self._input_processor.checked_ids("prompt", prompt)
        if isinstance(given, PromptList):
            return parser.for_continuation(token_ids, budget)
        if given.continue_final_message:
            return parser.for_prefill(token_ids, last_text(given.messages[-1]), budget)
        return parser.for_new_turn(token_ids, budget)

    def _make_echoes(self, prompts: list[Sequence[int]]) -> list[Echo]:
        given = self._request.input
        if not (isinstance(given, PromptList) and given.echo):
            return []
        return [
            self._make_echo(prompt, list(token_ids), given.add_special_tokens)
            for prompt, token_ids in zip(given.prompts, prompts, strict=True)
        ]

    def _make_echo(self, prompt: Prompt, token_ids: list[int], add_special_tokens: bool) -> Echo:
        model = self._model
        may_be_cut = self._truncation and len(token_ids) == self._truncation.max_tokens
        # As it was sent, if all of it is there: its tokens may add a BOS or a space, or be normalized.
        if isinstance(prompt, str) and not may_be_cut:
            text = model.system_prompt(self._request.task_id) + prompt
            return Echo(text, token_ids, model.tokenizer.offsets(text, add_special_tokens))
        pieces = [model.bytes_of(token) for token in token_ids]
        offsets = TextOffsets()
        text = b"".join(pieces).decode(errors="replace")
        return Echo(text, token_ids, [offsets.add(piece) for piece in pieces])
