"""Writes a conversation with the model's chat template, making up for what that template cannot show."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jinja2

from ...workers.core.errors import InvalidRequest, StartupError
from . import rewriting
from .detection import in_dialect_of, tool_call_parser_for
from .messages import for_template
from .prefill import Turns, render_prefill
from .rewriting import Turn
from .tools.marked_calls import KIMI_K2

_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, RecursionError)
_MARK = "\u2603"
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"a": _MARK}}}


class ChatTemplate:
    def __init__(self, tokenizer: Any, chat_template: str | None, tool_call_parser: str | None) -> None:
        """`tokenizer` is transformers'. The other two override what it has."""
        self._apply = partial(tokenizer.apply_chat_template, chat_template=chat_template, tokenize=False)
        self.text = str(chat_template or tokenizer.chat_template or "")  # of all its templates
        self.tool_parser = in_dialect_of(self.text, tool_call_parser or tool_call_parser_for(self.text))
        # A client's template variables travel as keyword arguments, so they must not name a real one.
        self._reserved = {"self", "messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        try:
            if chat_template:
                self._apply([{"role": "user", "content": ""}])
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"chat_template is not valid Jinja: line {error.lineno}: {error.message}") from None
        except _ERRORS:
            pass  # it may well want other messages than this one

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool,
        continue_final_message: bool,
        arguments: Mapping[str, Any] | None,
        tools: Sequence[Mapping[str, Any]],
    ) -> str:
        if not self.text:
            raise InvalidRequest("messages", "this model has no chat template; use completions, or set chat_template")
        if reserved := self._reserved.intersection(arguments or ()):
            raise InvalidRequest("chat_template_kwargs", f"may not set {', '.join(sorted(reserved))}")
        opens_reply = add_generation_prompt and not continue_final_message

        def apply(turns: Turns, shown: Sequence[Mapping[str, Any]] | None) -> str:
            return self._apply(turns, tools=shown, add_generation_prompt=opens_reply, **arguments or {})

        def write(turns: Turns, shown: Sequence[Mapping[str, Any]] | None) -> str:
            return render_prefill(turns, partial(apply, shown=shown)) if continue_final_message else apply(turns, shown)

        turns = [for_template(turn, "developer" in self.text, self._needs_parts) for turn in messages]
        try:
            turns = self._fitted(turns)
            text = write(turns, tools or None)
            # Under other names, and not without tools: that may pick another of the model's templates.
            if tools and text == write(turns, [_renamed(tool) for tool in tools]):
                turns = rewriting.with_tools_in_text(rewriting.with_results_from_user(turns), tools, self.tool_parser)
                text = write(turns if self._shows_system else rewriting.with_system_in_user(turns), None)
        except InvalidRequest:
            raise
        except _ERRORS as error:
            raise InvalidRequest("messages", f"the chat template refused them: {error}") from None
        return text

    @cached_property
    def shows_tools(self) -> bool:
        tools = [{"type": "function", "function": {"name": _MARK, "description": "", "parameters": {}}}]
        return _MARK in self._probe([_turn("user")], tools=tools)

    def _fitted(self, turns: list[Turn]) -> list[Turn]:
        if any(turn["role"] in ("system", "developer") for turn in turns[1:]) and not self._shows_later_system:
            turns = rewriting.with_instructions_first(turns)
        if not any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            return turns
        if "tool_calls" not in self.text:
            turns = [rewriting.with_calls_in_text(turn, self.tool_parser) for turn in turns]
            return turns if self._shows_results else rewriting.with_results_from_user(turns)
        if "[TOOL_CALLS]" in self.text:
            return [rewriting.with_short_ids(turn) for turn in turns]
        if self.tool_parser is KIMI_K2:
            return rewriting.with_numbered_ids(turns)
        return turns if self._shows_two_calls else rewriting.with_one_call_a_turn(turns)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates show nothing of a content that is a plain string."""
        parts = [{"type": "text", "text": _MARK}]
        return _MARK not in self._try([_turn("user", _MARK)]) and _MARK in self._try([_turn("user", parts)])

    @cached_property
    def _shows_system(self) -> bool:
        return _MARK in self._probe([_turn("system", _MARK), _turn("user")])

    @cached_property
    def _shows_later_system(self) -> bool:
        """Where it stands: one that moves it to the top would lose the cached prefix."""
        turns = [_turn("system"), _turn("user", "\u2602"), _turn("assistant"), _turn("user"), _turn("system", _MARK)]
        return _MARK in self._probe(turns).split("\u2602")[-1]

    @cached_property
    def _shows_results(self) -> bool:
        return _MARK in self._probe([_turn("user"), _turn("assistant"), _turn("tool", _MARK)])

    @cached_property
    def _shows_two_calls(self) -> bool:
        turns = [_turn("user"), _turn("assistant", "") | {"tool_calls": [_CALL, _CALL]}]
        return self._try(turns).count(_MARK) > 1

    def _probe(self, turns: list[Turn], **arguments: Any) -> str:
        """As `_try`, with the contents in the form that the template takes."""
        return self._try([for_template(turn, False, self._needs_parts) for turn in turns], **arguments)

    def _try(self, turns: list[Turn], **arguments: Any) -> str:
        """What the template writes, or nothing if it refuses."""
        with contextlib.suppress(*_ERRORS):
            return self._apply(turns, **arguments)
        return ""


def _turn(role: str, content: object = "a") -> Turn:
    return {"role": role, "content": content}


def _renamed(tool: Mapping[str, Any]) -> dict[str, Any]:
    return {**tool, "function": {**tool["function"], "name": tool["function"]["name"] + "_"}}
