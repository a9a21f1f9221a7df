"""All of a reply that must not depend on how it was run, in each protocol: no ids, times or counts of cached tokens."""

from collections import defaultdict
from typing import Any

from .cases import MESSAGES, RESPONSES, Json


class Refused(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP {status}: {text}")
        self.status = status


def of_whole(route: str, reply: Json) -> Any:
    if route == RESPONSES:
        return _without_ids(reply["output"]), reply["status"], reply["usage"]["output_tokens"]
    if route == MESSAGES:
        return _without_ids(reply["content"]), reply["stop_reason"], reply["usage"]["output_tokens"]
    return reply.get("data") or _without_ids(reply["choices"])


def of_stream(route: str, events: list[Json]) -> Any:
    if failures := [event for event in events if event.get("error") or event.get("type") == "response.failed"]:
        raise Refused(500, str(failures[0]))
    if route == RESPONSES:
        deltas = "".join(event["delta"] for event in events if event["type"].endswith(".delta"))
        return deltas, of_whole(route, events[-1]["response"])
    if route == MESSAGES:
        pieces = [event["delta"] for event in events if event["type"] == "content_block_delta"]
        deltas = "".join(
            piece.get("text") or piece.get("thinking") or piece.get("partial_json", "") for piece in pieces
        )
        ending = events[-2]
        return deltas, ending["delta"], ending["usage"]["output_tokens"]
    choices: dict[int, list[Json]] = defaultdict(list)
    for event in events:
        for choice in event["choices"]:
            choices[choice["index"]].append(choice)
    return {index: _joined(chunks) for index, chunks in choices.items()}


def _joined(chunks: list[Json]) -> tuple[Any, ...]:
    deltas = [chunk.get("delta", {}) for chunk in chunks]
    text = "".join(chunk.get("text") or delta.get("content") or "" for chunk, delta in zip(chunks, deltas, strict=True))
    arguments = "".join(call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ()))
    logprobs = [value for chunk in chunks for value in (chunk["logprobs"] or {}).get("token_logprobs", ())]
    tokens = [token for chunk in chunks for token in chunk["token_ids"]]
    scores = chunks[0].get("loss"), chunks[0].get("logits")
    return text, arguments, tokens, logprobs, scores, chunks[-1]["finish_reason"]


def _without_ids(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_ids(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_ids(item) for key, item in value.items() if key not in ("id", "call_id")}
    return value
