"""Writes a call's events as a response, or as the stream that builds one."""

import contextlib
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from itertools import count

from ...generation.output_processor import OutputProcessor
from ..blocks import Block, BlockRenderer
from ..errors import ApiError
from ..rendering import Json
from .items import packed_reasoning
from .schemas import ResponsesRequest
from .tools import FREE_TEXT, CustomTool, FunctionTool, Offered

_ECHOED = (
    *("instructions", "previous_response_id", "tool_choice", "parallel_tool_calls", "reasoning", "max_output_tokens"),
    *("presence_penalty", "frequency_penalty", "store", "metadata", "prompt_cache_key", "safety_identifier"),
)
_FIXED = {"truncation": "disabled", "background": False, "service_tier": "default", "top_logprobs": 0}
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
# The name of the events that fill an item, and the key under which the last has all of it.
_FILLING = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class ResponseRenderer(BlockRenderer):
    def __init__(
        self,
        body: ResponsesRequest,
        model_name: str,
        tools: dict[str, Offered],
        keep: Callable[[Json], Awaitable[None]],
        processor: OutputProcessor | None,
    ) -> None:
        """With no `processor`, it can only fail."""
        super().__init__()
        self._body = body
        self._tools = tools
        self._keep = keep
        self._processor = processor
        self._id = secrets.token_hex(16)
        self._numbers = count()
        self._output: list[Json] = []  # the items that are done
        self._settings = _settings(body, processor) | {"model": model_name, "created_at": int(time.time())}

    def reply(self) -> Json:
        if self._is_cut:
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"}, usage=self._usage())
        return self._response("completed", completed_at=int(time.time()), usage=self._usage())

    async def remember(self) -> None:
        if self._body.store:
            await self._keep(self.reply())

    def _begin(self) -> None:
        self._send("response.created", response=self._response("in_progress"))
        self._ping()

    def _open(self, block: Block) -> None:
        self._send("response.output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            self._send("response.content_part.added", **self._place(block), part=_part(block, ""))

    def _fill(self, block: Block, text: str) -> None:
        if self._type_of(block) != "custom_tool_call":  # whose input is known only from the whole JSON
            self._send_text(block, "delta", delta=text)

    def _close(self, block: Block) -> None:
        kind = self._type_of(block)
        is_broken = block.kind == "call" and _arguments(block) is None
        item = self._item(block, "incomplete" if is_broken or self._is_cut else "completed")
        key = _FILLING[kind][1]
        if kind == "custom_tool_call":
            self._send_text(block, "delta", delta=item[key])
        name = {"name": item["name"]} if kind == "function_call" else {}
        self._send_text(block, "done", **{key: item.get(key, block.text)}, **name)
        if block.kind != "call":
            self._send("response.content_part.done", **self._place(block), part=_part(block, block.text))
        self._output.append(item)
        self._send("response.output_item.done", output_index=block.index, item=item)

    def _end(self) -> None:
        response = self.reply()
        self._send(f"response.{response['status']}", response=response)

    def _fail(self, error: ApiError) -> None:
        usual_code = "invalid_prompt" if error.status_code == 400 else "server_error"
        problem = {"code": error.code if error.overflow else usual_code, "message": error.detail}
        self._send("response.failed", response=self._response("failed", error=problem))

    def _ping(self) -> None:
        self._send("response.in_progress", response=self._response("in_progress"))

    def _send(self, kind: str, /, **fields: object) -> None:
        super()._send(kind, sequence_number=next(self._numbers), **fields)

    def _send_text(self, block: Block, stage: str, **fields: object) -> None:
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        self._send(f"response.{_FILLING[self._type_of(block)][0]}.{stage}", **self._place(block), **fields, **logprobs)

    @property
    def _is_cut(self) -> bool:
        return self.finished is not None and self.finished.reason == "length"

    def _response(self, status: str, **fields: object) -> Json:
        head = {"id": f"resp_{self._id}", "object": "response", "status": status, "output": list(self._output)}
        unset = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage", "max_tool_calls"))
        return head | self._settings | unset | fields

    def _type_of(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        return "custom_tool_call" if isinstance(self._tools[block.tool].tool, CustomTool) else "function_call"

    def _place(self, block: Block) -> Json:
        place = {"item_id": f"{_PREFIXES[self._type_of(block)]}_{self._id}{block.index}", "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: Block, status: str) -> Json:
        kind = self._type_of(block)
        item: Json = {"type": kind, "id": self._place(block)["item_id"], "status": status}
        parts = [] if status == "in_progress" else [_part(block, block.text)]
        if kind == "message":
            return item | {"role": "assistant", "content": parts}
        if kind == "reasoning":
            is_wanted = parts and "reasoning.encrypted_content" in self._body.include
            packed = {"encrypted_content": packed_reasoning(block.text)} if is_wanted else {}
            return item | {"summary": [], "content": parts} | packed
        tool, namespace = self._tools[block.tool]
        item |= {"call_id": f"call_{self._id}{block.index}", "name": tool.name}
        item |= {"namespace": namespace} if namespace else {}
        if kind == "function_call":
            return item | {"arguments": block.text}
        return item | {"input": str((_arguments(block) or {}).get(FREE_TEXT, ""))}

    def _usage(self) -> Json:
        assert self._processor is not None
        usage = self._processor.usage()
        return {
            "input_tokens": usage.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens},
            "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
        }


def _settings(body: ResponsesRequest, processor: OutputProcessor | None) -> Json:
    """As the response states them."""
    sampling = processor.call.requests[0].sampling if processor else None
    tools = [tool.model_dump() for tool in body.tools if isinstance(tool, FunctionTool)]
    return (
        body.model_dump(include=set(_ECHOED))
        | _FIXED
        | {
            "tools": tools,
            "text": body.text.model_dump(by_alias=True, exclude_none=True),
            "temperature": sampling.temperature if sampling else body.temperature,
            "top_p": sampling.top_p if sampling else body.top_p,
        }
    )


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _arguments(block: Block) -> Json | None:
    with contextlib.suppress(ValueError):
        return json.loads(block.text)
    return None
