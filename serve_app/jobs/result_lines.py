"""The two layouts of a result. Each says which record it answers, so the output alone tells where to resume."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from .backlog import Answer
from .prompt_formats import has_prompt, is_batch_request
from .records import Record

Json = dict[str, Any]
_ADDED = ("outputs", "hidden_state", "logits", "prompt_logprobs", "loss")
_FAILURES = ("error", "timeout")


def plain_answer(record: Record, added: Json, num_prompt_tokens: int = 0, num_output_tokens: int = 0) -> Answer:
    """The record itself, with `outputs` and more added."""
    usage = {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_output_tokens,
        "total_tokens": num_prompt_tokens + num_output_tokens,
    }
    result = _own_fields(record.fields, record) | record.fields | added | {_usage_key(record): usage}
    return Answer(
        result=json.dumps(result),
        error=failure_of(result, record),
        num_prompt_tokens=num_prompt_tokens,
        num_output_tokens=num_output_tokens,
    )


def batch_answer(record: Record, status: int, request_id: str, body: Json) -> Answer:
    response = {"status_code": status, "request_id": request_id, "body": body}
    error = None
    if status != 200:
        problem = body["error"]
        error = {"code": problem.get("code") or problem["type"], "message": problem["message"]}
    result = _batch_head(record) | {"response": response, "error": error}
    usage = body.get("usage") or {}
    num_input_tokens = usage.get("input_tokens", 0) + usage.get("cache_read_input_tokens", 0)
    return Answer(
        result=json.dumps(result),
        error=failure_of(result, record),
        num_prompt_tokens=usage.get("prompt_tokens", num_input_tokens),
        num_output_tokens=usage.get("completion_tokens", usage.get("output_tokens", 0)),
    )


def refusal(record: Record, message: str, in_batch_file: bool) -> Answer:
    """For a record that never reached the engine. One that is no request at all gets the layout of its file."""
    if not (is_batch_request(record.given) or (in_batch_file and not has_prompt(record.given))):
        return plain_answer(record, {"outputs": [{"text": "", "finish_reason": "error", "error": message}]})
    result = _batch_head(record) | {"response": None, "error": {"code": "invalid_request", "message": message}}
    return Answer(result=json.dumps(result), error=failure_of(result, record))


def failure_of(result: Mapping[str, Any], record: Record) -> str | None:
    if _is_batch_result(result):
        return result["error"] and f"{record.place}: {result['error']['message']}"
    for output in result["outputs"]:
        if output["finish_reason"] in _FAILURES:
            return f"{record.place}: {output.get('error', output['finish_reason'])}"
    return None


def answer_digest(result: Mapping[str, Any]) -> str:
    """Of the texts or the ids alone, so that it outlasts a tool that writes the same JSON in another way."""
    if _is_batch_result(result):
        facts = [result["id"], result["response"] and result["response"]["request_id"]]
    else:
        facts = [[output.get("reasoning"), output.get("text")] for output in result["outputs"]]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def answers(result: Mapping[str, Any], record: Record) -> bool:
    if _is_batch_result(result):
        return result["id"] == _batch_head(record)["id"]
    return _canonical(_own_fields(result, record)) == _canonical(_own_fields(record.fields, record))


def may_begin_answer(text: bytes, record: Record) -> bool:
    for head in (_own_fields(record.fields, record), _batch_head(record)):
        start = json.dumps(head).removesuffix("}").encode() + (b", " if head else b'"outputs"')
        if start.startswith(text) or text.startswith(start):
            return True
    return False


def _is_batch_result(result: Mapping[str, Any]) -> bool:
    return "outputs" not in result


def _batch_head(record: Record) -> Json:
    """It does not repeat the request, so its id is the request's digest."""
    digest = hashlib.sha256(_canonical(record.fields).encode()).hexdigest()
    return {"id": f"batch_req_{digest[:32]}", "custom_id": record.given.get("custom_id")}


def _usage_key(record: Record) -> str:
    return "outrider_usage" if "usage" in record.given else "usage"


def _own_fields(fields: Mapping[str, Any], record: Record) -> Json:
    added = (*_ADDED, _usage_key(record))
    return {name: value for name, value in fields.items() if name not in added}


def _canonical(fields: Mapping[str, Any]) -> str:
    return json.dumps(fields, sort_keys=True)
