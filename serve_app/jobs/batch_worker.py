"""An offline engine that takes new lines while it answers others, so that its batch stays full."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ...workers.core.errors import InvalidRequest, StartupError
from ...workers.core.outputs import RequestUpdate
from ..generation.prepare import PreparedCall
from ..generation.scores import loss_of
from ..offline.engine import OfflineEngine, RequestOutput, request_output
from ..settings.options import ServerConfig
from .backlog import Answer, Backlog, Line

_TURN_S = 0.25


class BatchWorker(OfflineEngine):
    def __init__(self, config: ServerConfig) -> None:
        super().__init__(config.engine, config.chat_template, config.reasoning_parser)
        self.room = 2 * self.engine.input_processor.max_num_seqs  # in lines: when a request ends, another already waits
        self._open: dict[int, tuple[Line, PreparedCall]] = {}
        self._updates: dict[str, RequestUpdate] = {}

    def check(self, lines: Iterable[Line]) -> None:
        for line in lines:
            try:
                self._prepare_line(line)
            except InvalidRequest as error:
                field = line.structure_field if error.field == "structured_outputs" else error.field
                raise StartupError(f"{line.place}: {field}: {error.problem}") from None

    def work_off(self, backlog: Backlog) -> None:
        while not backlog.is_done:
            backlog.finish(self.turn(backlog.take(self.room - len(self._open))))

    def turn(self, new: Mapping[int, Line]) -> dict[int, Answer]:
        """Takes these lines, runs for a moment, and returns the answers that are complete by then."""
        for number, line in new.items():
            call = self._prepare_line(line)
            self._open[number] = (line, call)
            for request in call.requests:
                self.engine.add(request)
        end = time.monotonic() + _TURN_S
        while self.engine.has_work and time.monotonic() < end:
            for update in self.engine.step():
                update.merge_into(self._updates)
        ended = {name for name, update in self._updates.items() if update.finish}
        answers = {}
        for number, (line, call) in list(self._open.items()):
            if all(request.id in ended for request in call.requests):
                del self._open[number]
                answers[number] = self._answer(line, call)
        return answers

    def _prepare_line(self, line: Line) -> PreparedCall:
        if line.messages:
            return self.prepare_messages(line.messages, line.params, line.template_arguments)
        return self.prepare(line.prompt, line.params, line.add_special_tokens)

    def _answer(self, line: Line, call: PreparedCall) -> Answer:
        result = request_output(call, [self._updates.pop(request.id) for request in call.requests])
        first_error = next((output.error for output in result.outputs if output.error), None)
        return Answer(_result_fields(result, line), first_error)


def _result_fields(result: RequestOutput, line: Line) -> dict[str, Any]:
    optional = ["reasoning", "logprobs", "cumulative_logprob"]
    if line.return_token_ids:
        optional.append("token_ids")
    outputs = [_present(output, "text", "finish_reason", *optional) for output in result.outputs]
    fields = {"outputs": outputs} | _present(result, "hidden_state", "logits")
    if line.return_prompt_logprobs:
        fields["prompt_logprobs"] = result.prompt_logprobs
    if line.return_loss and result.prompt_logprobs:
        fields["loss"] = loss_of(filter(None, result.prompt_logprobs))
    return msgspec.json.decode(msgspec.json.encode(fields))  # which makes null of what is not finite


def _present(result: object, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(result, name)) is not None}
