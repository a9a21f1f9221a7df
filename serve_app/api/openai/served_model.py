"""The model as the ingress knows it: its names, its text, and how a body becomes the engine's requests."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ....workers.checkpoint.checkpoint import Checkpoint
from ....workers.checkpoint.model_config import ModelConfig
from ....workers.checkpoint.vocabulary import Vocabulary, vocabulary_digest
from ....workers.core.errors import InvalidRequest
from ....workers.core.input_processor import InputProcessor
from ....workers.core.request import Adapter, Image, Request, Thinking
from ...generation.pooling import Pooling, read_pooling
from ...images.placing import ImagePlacer
from ...settings.options import ServerConfig
from ...text.grammars import GrammarChecker, grammar_for
from ...text.messages import last_text
from ...text.offsets import TextOffsets
from ...text.reasoning import ReasoningParser, require_parser_for_budget
from ...text.spelling import spelling_for
from ...text.tokenizer import Tokenizer
from ...text.tools.calls import ToolParser
from ...text.tools.parsers import TOOL_CALL_PARSERS
from ...text.truncation import Truncation, truncation_for
from .. import limits
from ..auth import Caller, require_priority
from ..errors import ApiError
from .conversation import Conversation
from .schemas import ChatCompletionRequest, CompletionRequest, TaskId
from .tool_use import ToolUse, plan_tool_use


@dataclass(frozen=True)
class Echo:
    """A prompt as it goes before its completion."""

    text: str
    tokens: list[int]
    offsets: list[int]


@dataclass(frozen=True)
class PreparedCall:
    """What a body comes to."""

    requests: list[Request]  # one for each choice, in the order of their indices
    tool_use: ToolUse | None
    echoes: list[Echo]  # one for each prompt, or none


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]
    tokenizer: Tokenizer
    token_table: Vocabulary
    grammars: GrammarChecker
    reasoning: ReasoningParser | None
    call_format: ToolParser | None
    tasks: Mapping[str, str]
    model_config: ModelConfig
    images: ImagePlacer
    pooling: Pooling
    created: int = field(default_factory=lambda: int(time.time()))

    @classmethod
    def load(cls, config: ServerConfig) -> "ServedModel":
        checkpoint = Checkpoint(config.engine)
        tokenizer = Tokenizer(checkpoint.folder, checkpoint.max_model_len, config.chat_template)
        token_bytes = checkpoint.token_bytes
        parser = config.reasoning_parser
        return cls(
            config.model_names,
            tokenizer,
            checkpoint.vocabulary,
            GrammarChecker(checkpoint.folder, token_bytes, checkpoint.defaults.eos_token_ids),
            ReasoningParser(parser, tokenizer, token_bytes) if parser else None,
            TOOL_CALL_PARSERS.get(config.tool_call_parser or ""),
            config.tasks,
            checkpoint.model_config,
            ImagePlacer(checkpoint, tokenizer),
            read_pooling(checkpoint, config.engine.pooling),
        )

    @property
    def token_bytes(self) -> list[bytes]:
        return self.token_table.token_bytes

    @property
    def vocabulary(self) -> str:
        return vocabulary_digest(self.token_bytes)

    def encode_conversation(
        self, body: Conversation, task_id: TaskId | None, files: Sequence[bytes], truncation: Truncation | None = None
    ) -> tuple[list[int], tuple[Image, ...]]:
        turns = [message.for_template() for message in body.messages]
        tools = body.tools_for_template()
        if system_prompt := self._system_prompt(task_id):
            if self.tokenizer.drops_system_messages:
                raise InvalidRequest("task_id", "this model's chat template does not show a system message")
            turns.insert(0, {"role": "system", "content": system_prompt})
        tokens = self.tokenizer.encode_chat(
            turns,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            template_arguments=body.chat_template_kwargs,
            tools=tools,
            truncation=None if files else truncation,
        )
        tokens, images = self.images.place(tokens, files)
        if truncation and images:
            truncation.require_no_cut(tokens)
        return tokens, images

    def encode_prompt(
        self,
        prompt: str | list[int],
        add_special_tokens: bool,
        task_id: TaskId | None,
        truncation: Truncation | None = None,
    ) -> list[int]:
        system_prompt = self._system_prompt(task_id)
        if isinstance(prompt, str):
            return self.tokenizer.encode(system_prompt + prompt, "prompt", add_special_tokens, truncation)
        if system_prompt:
            prompt = self.tokenizer.encode(system_prompt, "prompt", add_special_tokens) + prompt
        return truncation.cut(prompt) if truncation else prompt

    def order_for(
        self,
        body: ChatCompletionRequest | CompletionRequest,
        rules: InputProcessor,
        caller: Caller,
        adapter: Adapter | None,
        files: Sequence[bytes],
    ) -> PreparedCall:
        params = body.sampling_params()
        if self.reasoning is None:
            require_parser_for_budget(params.thinking_token_budget, body.budget_field)
        require_priority(caller, params.priority)
        truncation = truncation_for(params, rules, default_side="left")
        prediction = tuple(self.tokenizer.encode(params.prediction or "", "prediction", add_special_tokens=False))
        encoded: Iterable[list[int]]
        if isinstance(body, ChatCompletionRequest):
            limits.check_images(files, params.n)
            tokens, images = self.encode_conversation(body, body.task_id, files, truncation)
            prompt_field = "messages"
            encoded = [tokens]
        else:
            limits.check_choices(len(body.prompts), params)
            images = ()
            prompt_field = "prompt"
            encoded = (
                self.encode_prompt(one, body.add_special_tokens, body.task_id, truncation) for one in body.prompts
            )
        prompts = []
        lengths = []
        for prompt in encoded:  # the first that is too long ends the call, before the next is tokenized
            prompts.append(prompt)
            lengths.append(len(prompt))
            limits.check_tokens(lengths, len(prediction), params, prompt_field)
            _require_room(len(prompt), body, rules, prompt_field)
        limits.check_scores(lengths, params, body.prompt_top()[1], rules.vocab_size, self.model_config.hidden_size)

        tool_use = None
        grammar = grammar_for(*body.structure())
        if isinstance(body, ChatCompletionRequest):
            tool_use, grammar = plan_tool_use(body, self.call_format, grammar)
        limits.check_grammar(grammar, params.n * len(prompts))
        lark = self.grammars.checked(grammar, (caller.tenant, params.cache_salt))
        requests = []
        new_turn = isinstance(body, ChatCompletionRequest) and not body.continue_final_message
        spelling = spelling_for(params, self.token_table, new_turn)
        for prompt in prompts:
            thinking = self._thinking(prompt, body, rules)
            requests += rules.requests(
                prompt,
                params,
                prediction,
                caller.tenant,
                grammar=lark,
                thinking=thinking,
                adapter=adapter,
                images=images,
                spelling=spelling,
            )
        if body.return_token_sources:
            requests = [replace(request, reports_sources=True) for request in requests]
        if isinstance(body, CompletionRequest) and body.echo:
            echoes = [self._echo(*pair, body, truncation) for pair in zip(body.prompts, prompts, strict=True)]
            return PreparedCall(requests, None, echoes)
        return PreparedCall(requests, tool_use, [])

    def bytes_of(self, token: int) -> bytes:
        """As logprobs show it: a special token is spelt out."""
        return self.token_bytes[token] or self.tokenizer.decode([token]).encode()

    def label_of(self, token: int) -> str:
        spelling = self.bytes_of(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:  # part of a character, in OpenAI's notation
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _system_prompt(self, task_id: TaskId | None) -> str:
        if task_id is None:
            return ""
        if not self.tasks:
            raise InvalidRequest("task_id", "needs a server started with --system-prompts")
        if str(task_id) not in self.tasks:
            raise InvalidRequest("task_id", f"{task_id!r:.200} is not one of this server's --system-prompts")
        return self.tasks[str(task_id)]

    def _thinking(
        self, prompt: list[int], body: ChatCompletionRequest | CompletionRequest, rules: InputProcessor
    ) -> Thinking | None:
        if self.reasoning is None:
            return None
        budget = body.thinking_budget
        if isinstance(body, CompletionRequest):
            return self.reasoning.for_continuation(rules.checked_ids("prompt", prompt), budget)
        if body.continue_final_message:
            return self.reasoning.for_prefill(prompt, last_text(body.messages[-1].for_template()), budget)
        return self.reasoning.for_new_turn(prompt, budget)

    def _echo(
        self, prompt: str | list[int], tokens: list[int], body: CompletionRequest, truncation: Truncation | None
    ) -> Echo:
        may_be_cut = truncation and len(tokens) == truncation.max_tokens
        # As it was sent, if all of it is there: its tokens may add a BOS or a space, or be normalized.
        if isinstance(prompt, str) and not may_be_cut:
            text = self._system_prompt(body.task_id) + prompt
            return Echo(text, tokens, self.tokenizer.offsets(text, body.add_special_tokens))
        spellings = [self.bytes_of(token) for token in tokens]
        return Echo(b"".join(spellings).decode(errors="replace"), tokens, list(map(TextOffsets().add, spellings)))


def _require_room(
    length: int, body: ChatCompletionRequest | CompletionRequest, rules: InputProcessor, prompt_field: str
) -> None:
    wanted = getattr(body, body.max_tokens_field)
    if length + (wanted or 1) > rules.max_length:
        name = prompt_field if length >= rules.max_length else body.max_tokens_field
        asked = f"the prompt has {length} tokens" + (f" and the reply may have {wanted}" if wanted else "")
        raise ApiError(400, f"{name}: {asked}, but {rules.length_limit}", name, "context_length_exceeded")
