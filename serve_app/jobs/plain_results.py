"""What is added to a line that has a `prompt`, `messages` or `conversations`."""

import secrets
from collections.abc import Sequence
from typing import Any

import msgspec

from ...workers.core.outputs import RequestUpdate
from ..generation.choice_output import ChoiceOutput, prompt_scores_of
from ..generation.output_processor import OutputProcessor
from ..generation.prepare import PreparedCall
from ..generation.scores import loss_of
from .backlog import Answer
from .input_lines import PlainLine
from .records import Record
from .result_lines import Json, plain_answer


def plain_result(record: Record, line: PlainLine, call: PreparedCall, updates: Sequence[RequestUpdate]) -> Answer:
    processor = OutputProcessor(call)
    choices = [ChoiceOutput(processor.feed(update)) for update in updates]
    added = {"outputs": [_output(choice, line, call) for choice in choices]} | _prompt_scores(choices, line)
    added = msgspec.json.decode(msgspec.json.encode(added))  # which makes null of what is not finite
    usage = processor.usage()
    return plain_answer(record, added, usage.num_prompt_tokens, usage.num_output_tokens)


def _output(choice: ChoiceOutput, line: PlainLine, call: PreparedCall) -> Json:
    finished = choice.finished
    assert finished is not None
    tokens = choice.tokens
    echo = choice.started and choice.started.echo
    has_logprobs = call.requests[0].sampling.logprobs is not None
    calls = [
        {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": tool_call.name, "arguments": tool_call.arguments},
        }
        for tool_call in choice.tool_calls
    ]
    return _present(
        text=echo.text + choice.text if echo else choice.text,
        finish_reason="tool_calls" if calls and finished.reason == "stop" else finished.reason,
        reasoning=choice.reasoning or None,
        logprobs=tokens.logprobs if has_logprobs else None,
        cumulative_logprob=choice.cumulative_logprob,
        token_ids=tokens.token_ids if line.body.return_token_ids else None,
        token_sources=tokens.sources if line.body.return_token_sources else None,
        tool_calls=calls or None,
        error=finished.error,
    )


def _prompt_scores(choices: Sequence[ChoiceOutput], line: PlainLine) -> Json:
    scores = prompt_scores_of(choices)
    if scores is None:
        return {}
    top, asked_by = line.body.prompt_top()
    return _present(
        hidden_state=scores.hidden_state,
        logits=scores.logits,
        prompt_logprobs=[None, *scores.logprobs] if top is not None and asked_by != "return_loss" else None,
        loss=loss_of(scores.logprobs) if line.body.return_loss else None,
    )


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
