"""Prompts and conversations to token ids."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jinja2

from ...workers.checkpoint.files import read_json
from ...workers.core.errors import InvalidRequest, StartupError
from .messages import for_template
from .prefill import Turns, render_prefill
from .truncation import Truncation

_CHARACTERS_PER_TOKEN = 32  # no real text averages more, so a longer one is refused before it is tokenized
_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, RecursionError)


def require_tokenizer(folder: Path) -> None:
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise StartupError(f"{folder} has no tokenizer: it needs tokenizer.json")


class Tokenizer:
    def __init__(self, folder: Path, max_model_len: int, chat_template: str | None = None) -> None:
        import transformers  # takes seconds, and each of its classes more

        require_tokenizer(folder)
        # A family's own class keeps the file's vocabulary, but splits a text by that family's rules.
        has_json = (folder / "tokenizer.json").is_file()
        loader: Any = transformers.PreTrainedTokenizerFast if has_json else transformers.AutoTokenizer
        try:
            self._tokenizer: Any = loader.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise StartupError(f"cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from None
        if (of_processor := folder / "chat_template.json").is_file():  # the tokenizer's own may not show images
            self._tokenizer.chat_template = read_json(of_processor).get("chat_template")
        self._chat_template = chat_template
        # A client's template variables travel as keyword arguments, so they must not name a real one.
        self._reserved = {"self", "messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        self._max_characters = max(1 << 16, _CHARACTERS_PER_TOKEN * max_model_len)
        try:
            if chat_template:
                self._tokenizer.apply_chat_template([{"role": "user", "content": ""}], chat_template=chat_template)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"chat_template is not valid Jinja: line {error.lineno}: {error.message}") from None
        except _TEMPLATE_ERRORS:
            pass  # it may well want other messages than this one

    def encode(
        self, text: str, field: str = "prompt", add_special_tokens: bool = True, truncation: Truncation | None = None
    ) -> list[int]:
        if truncation:
            text = truncation.cut_text(text, self._max_characters)
        if len(text) > self._max_characters:
            raise InvalidRequest(field, f"has {len(text)} characters, far past this model's maximum context length")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequest(field, "holds half of a surrogate pair, which is not text") from None
        if truncation is None:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        encoded = self._tokenizer(
            text, add_special_tokens=add_special_tokens, return_special_tokens_mask=True, verbose=False
        )
        return truncation.cut(encoded["input_ids"], is_added=encoded["special_tokens_mask"])

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where each token of `encode` begins in the text."""
        encoded = self._tokenizer(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        offsets = []
        reached = 0
        for start, end in encoded["offset_mapping"]:
            offsets.append(min(start, reached) if end else reached)  # an added token has no span; some omit a space
            reached = max(reached, end)
        return offsets

    @cached_property
    def drops_system_messages(self) -> bool:
        def encode_with(system_prompt: str) -> list[int]:
            return self.encode_chat([{"role": "system", "content": system_prompt}, {"role": "user", "content": "a"}])

        try:
            return encode_with("a") == encode_with("b")
        except InvalidRequest:  # a refusal is not silent
            return False

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates show nothing of a content that is a plain string."""

        def shows(content: object) -> bool:
            with contextlib.suppress(*_TEMPLATE_ERRORS):
                turns = [{"role": "user", "content": content}]
                return "\u2603" in self._tokenizer.apply_chat_template(
                    turns, chat_template=self._chat_template, tokenize=False
                )
            return False

        return not shows("\u2603") and shows([{"type": "text", "text": "\u2603"}])

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_arguments: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        truncation: Truncation | None = None,
    ) -> list[int]:
        template = self._chat_template or self._tokenizer.chat_template
        if not template:
            raise InvalidRequest("messages", "this model has no chat template; use completions, or set chat_template")
        if reserved := self._reserved.intersection(template_arguments or ()):
            raise InvalidRequest("chat_template_kwargs", f"may not set {', '.join(sorted(reserved))}")
        turns = [for_template(turn, "developer" in str(template), self._needs_parts) for turn in messages]

        def apply_template(turns: Turns, shown: Sequence[Mapping[str, Any]] | None) -> str:
            return self._tokenizer.apply_chat_template(
                turns,
                tools=shown,
                chat_template=self._chat_template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                **template_arguments or {},
            )

        def render(shown: Sequence[Mapping[str, Any]] | None) -> str:
            if continue_final_message:
                return render_prefill(turns, partial(apply_template, shown=shown))
            return apply_template(turns, shown)

        try:
            text = render(tools or None)
            # Under other names, and not without tools: that may pick another of the model's templates.
            hides_tools = tools and text == render([_renamed(tool) for tool in tools])
        except InvalidRequest:
            raise
        except _TEMPLATE_ERRORS as error:
            raise InvalidRequest("messages", f"the chat template refused them: {error}") from None
        if hides_tools:
            raise InvalidRequest("tools", "this model's chat template does not show them; set one with --chat-template")
        # The template writes its own BOS.
        return self.encode(text, "messages", add_special_tokens=False, truncation=truncation)

    def decode(self, tokens: Sequence[int]) -> str:
        """With special tokens spelt out."""
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)


def _renamed(tool: Mapping[str, Any]) -> dict[str, Any]:
    return {**tool, "function": {**tool["function"], "name": tool["function"]["name"] + "_"}}
