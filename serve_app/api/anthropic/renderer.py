"""Writes a call's events as a message, or as the stream that builds one."""

import contextlib
import json
import secrets

from ...generation.output_processor import OutputProcessor
from ..blocks import Block, BlockRenderer
from ..errors import ApiError
from ..rendering import Json
from .errors import error_body

_SIGNATURE = "unsigned"  # none is checked, but clients send a block that has none back as text
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageRenderer(BlockRenderer):
    def __init__(self, model_name: str, max_tokens: int, processor: OutputProcessor) -> None:
        super().__init__()
        self._model_name = model_name
        self._max_tokens = max_tokens
        self._processor = processor
        self._id = secrets.token_hex(12)

    def reply(self) -> Json:
        return self._message([self._content(block, block.text) for block in self.blocks]) | self._ending()

    def _begin(self) -> None:
        self._send("message_start", message=self._message([]))

    def _open(self, block: Block) -> None:
        content = self._content(block, "") | ({"signature": ""} if block.kind == "reasoning" else {})
        self._send("content_block_start", index=block.index, content_block=content)

    def _fill(self, block: Block, text: str) -> None:
        kind, key = _DELTAS[block.kind]
        self._send("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def _close(self, block: Block) -> None:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            self._send("content_block_delta", index=block.index, delta=signature)
        self._send("content_block_stop", index=block.index)

    def _end(self) -> None:
        self._send("message_delta", delta=self._ending(), usage=self._usage())
        self._send("message_stop")

    def _fail(self, error: ApiError) -> None:
        self._send("error", error=error_body(error).error.model_dump())

    def _ping(self) -> None:
        self._send("ping")

    def _message(self, content: list[Json]) -> Json:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant", "model": self._model_name}
        return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _content(self, block: Block, text: str) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": _SIGNATURE}
        arguments = {}
        with contextlib.suppress(ValueError):
            arguments = json.loads(text)
        return {"type": "tool_use", "id": f"toolu_{self._id}{block.index}", "name": block.tool, "input": arguments}

    def _ending(self) -> Json:
        finished = self.finished
        assert finished is not None
        if finished.reason == "length":
            [request] = self._processor.call.requests
            limit = request.stopping.max_tokens
            fills_context = finished.usage.num_output_tokens == limit < self._max_tokens
            return {
                "stop_reason": "model_context_window_exceeded" if fills_context else "max_tokens",
                "stop_sequence": None,
            }
        if isinstance(finished.stop, str) and not finished.num_tool_calls:
            return {"stop_reason": "stop_sequence", "stop_sequence": finished.stop}
        return {"stop_reason": "tool_use" if finished.num_tool_calls else "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self._processor.usage()
        return {
            "input_tokens": usage.num_prompt_tokens - usage.num_cached_tokens,
            "cache_read_input_tokens": usage.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.num_output_tokens,
        }
