"""The model as text: all that is needed to make prompts for it and to read its output, and no weights."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol, Self

from ...workers.checkpoint.checkpoint import Checkpoint
from ...workers.checkpoint.vocabulary import vocabulary_digest
from ...workers.core.config import EngineConfig
from ...workers.core.errors import InvalidRequest
from ...workers.core.request import Image
from ..images.placing import ImagePlacer
from ..text.detection import reasoning_parser_for
from ..text.grammars import GrammarChecker
from ..text.reasoning import NO_PARSER, ReasoningParser
from ..text.tokenizer import Tokenizer
from ..text.tools.calls import ToolParser
from ..text.tools.json_calls import HARMONY
from ..text.truncation import Truncation
from .pooling import Pooling, read_pooling
from .request import Messages, Prompt, ToolDefinition
from .tool_use import tools_for_template


class ModelSettings(Protocol):
    """The part of `ServerConfig` that is read here. That class needs pydantic, which `LLM` must do without."""

    @property
    def engine(self) -> EngineConfig: ...
    @property
    def chat_template(self) -> str | None: ...
    @property
    def reasoning_parser(self) -> str | None: ...
    @property
    def tool_call_parser(self) -> str | None: ...
    @property
    def tasks(self) -> Mapping[str, str]: ...
    @property
    def default_chat_template_kwargs(self) -> Mapping[str, Any] | None: ...


class ServedModel:
    """Each part loads on first use, so prompts of token ids need no tokenizer."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        chat_template: str | None = None,
        reasoning_parser: str | None = None,
        tool_call_parser: str | None = None,
        pooling: str = "auto",
        system_prompts: Mapping[str, str] | None = None,
        template_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """The `reasoning_parser` "auto" is the one that the chat template calls for."""
        self.checkpoint = checkpoint
        self._tool_call_parser_name = tool_call_parser
        self._chat_template = chat_template
        self._reasoning_parser_name = reasoning_parser
        self._template_defaults = template_defaults or {}
        self._pooling_mode = pooling
        self._system_prompts = system_prompts or {}

    @classmethod
    def of(cls, config: ModelSettings, checkpoint: Checkpoint, unnamed_reasoning_parser: str = "auto") -> Self:
        return cls(
            checkpoint,
            chat_template=config.chat_template,
            reasoning_parser=config.reasoning_parser or unnamed_reasoning_parser,
            tool_call_parser=config.tool_call_parser,
            pooling=config.engine.pooling,
            system_prompts=config.tasks,
            template_defaults=config.default_chat_template_kwargs,
        )

    @classmethod
    def load(cls, config: ModelSettings) -> Self:
        """Loads every part now: a server must fail at its start, and not keep its first request waiting."""
        model = cls.of(config, Checkpoint(config.engine))
        for part in ("tokenizer", "token_bytes", "grammar_checker", "reasoning_parser", "image_placer", "pooling"):
            getattr(model, part)
        return model

    @cached_property
    def tokenizer(self) -> Tokenizer:
        checkpoint = self.checkpoint
        return Tokenizer(
            checkpoint.tokenizer_folder, checkpoint.max_model_len, self._chat_template, self._tool_call_parser_name
        )

    @property
    def tool_parser(self) -> ToolParser:
        return self.tokenizer.template.tool_parser

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return self.checkpoint.token_bytes

    @cached_property
    def grammar_checker(self) -> GrammarChecker:
        return GrammarChecker(
            self.checkpoint.tokenizer_folder, self.token_bytes, self.checkpoint.defaults.eos_token_ids
        )

    @cached_property
    def reasoning_parser(self) -> ReasoningParser | None:
        name = self._reasoning_parser_name
        if name == "auto":
            # Harmony's calls are found only in a reply that has been split into its messages.
            is_harmony = self.tool_parser is HARMONY
            name = "openai_gptoss" if is_harmony else reasoning_parser_for(self.tokenizer.template.text)
        return ReasoningParser(name, self.tokenizer, self.token_bytes) if name and name != NO_PARSER else None

    @cached_property
    def image_placer(self) -> ImagePlacer:
        return ImagePlacer(self.checkpoint, self.tokenizer)

    @cached_property
    def pooling(self) -> Pooling:
        return read_pooling(self.checkpoint, self._pooling_mode)

    @property
    def vocabulary(self) -> str:
        """A digest, by which an ingress knows the replicas of its model."""
        return vocabulary_digest(self.token_bytes)

    def bytes_of(self, token: int) -> bytes:
        """As logprobs show it: a special token is spelt out."""
        return self.token_bytes[token] or self.tokenizer.decode([token]).encode()

    def encode_prompt(
        self,
        prompt: Prompt,
        add_special_tokens: bool = True,
        task_id: str | int | None = None,
        truncation: Truncation | None = None,
    ) -> Sequence[int]:
        system_prompt = self.system_prompt(task_id)
        if isinstance(prompt, str):
            return self.tokenizer.encode(system_prompt + prompt, "prompt", add_special_tokens, truncation)
        if system_prompt:
            prompt = [*self.tokenizer.encode(system_prompt, "prompt", add_special_tokens), *prompt]
        return truncation.cut(prompt) if truncation else prompt

    def encode_messages(
        self,
        chat: Messages,
        tools: Sequence[ToolDefinition] = (),
        task_id: str | int | None = None,
        truncation: Truncation | None = None,
    ) -> tuple[list[int], tuple[Image, ...]]:
        messages = chat.messages
        shown_tools = tools_for_template(tools)
        if system_prompt := self.system_prompt(task_id):
            if self.tokenizer.drops_system_messages:
                raise InvalidRequest("task_id", "this model's chat template does not show a system message")
            messages = [{"role": "system", "content": system_prompt}, *messages]
        token_ids = self.tokenizer.encode_chat(
            messages,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            template_arguments={**self._template_defaults, **(chat.chat_template_kwargs or {})},
            tools=shown_tools,
            truncation=None if chat.images else truncation,
        )
        token_ids, images = self.image_placer.place(token_ids, chat.images)
        if truncation and images:
            truncation.require_no_cut(token_ids)
        return token_ids, images

    def system_prompt(self, task_id: str | int | None) -> str:
        if task_id is None:
            return ""
        if not self._system_prompts:
            raise InvalidRequest("task_id", "needs a server started with --system-prompts")
        if str(task_id) not in self._system_prompts:
            raise InvalidRequest("task_id", f"{task_id!r:.200} is not one of this server's --system-prompts")
        return self._system_prompts[str(task_id)]
