"""Prompts and conversations to token ids."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ...workers.checkpoint.files import read_json
from ...workers.core.errors import ContextLengthExceeded, InvalidRequest, StartupError, refusing_surrogates
from .chat_template import ChatTemplate
from .truncation import Truncation

_CHARACTERS_PER_TOKEN = 32  # no real text averages more, so a longer one is refused before it is tokenized


def require_tokenizer(folder: Path) -> None:
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise StartupError(f"{folder} has no tokenizer: it needs tokenizer.json")


class Tokenizer:
    def __init__(
        self, folder: Path, max_model_len: int, chat_template: str | None = None, tool_call_parser: str | None = None
    ) -> None:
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
        self.template = ChatTemplate(self._tokenizer, chat_template, tool_call_parser)
        self._max_model_len = max_model_len
        self._max_characters = max(1 << 16, _CHARACTERS_PER_TOKEN * max_model_len)

    @cached_property
    def for_callers(self) -> Any:
        """A copy of transformers' tokenizer, since scripts set its padding and add tokens to it."""
        return copy.deepcopy(self._tokenizer)

    def encode(
        self, text: str, field: str = "prompt", add_special_tokens: bool = True, truncation: Truncation | None = None
    ) -> list[int]:
        if truncation:
            text = truncation.cut_text(text, self._max_characters)
        if len(text) > self._max_characters:
            length = f"has {len(text)} characters, which is far too many"
            raise ContextLengthExceeded(field, length, len(text) // _CHARACTERS_PER_TOKEN, self._max_model_len)
        with refusing_surrogates(field):
            text.encode()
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

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_arguments: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        truncation: Truncation | None = None,
    ) -> list[int]:
        text = self.template.render(messages, add_generation_prompt, continue_final_message, template_arguments, tools)
        # The template writes its own BOS.
        return self.encode(text, "messages", add_special_tokens=False, truncation=truncation)

    def decode(self, tokens: Sequence[int]) -> str:
        """With special tokens spelt out."""
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
