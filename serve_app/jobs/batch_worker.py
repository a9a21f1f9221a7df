"""An offline engine that takes new lines while it answers others, so that its batch stays full."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ...workers.core.errors import InvalidRequest, StartupError
from ...workers.core.outputs import RequestUpdate
from ...workers.core.request import Request
from ..generation.scores import loss_of
from ..offline.engine import OfflineEngine, RequestOutput
from ..settings.options import ServerConfig
from .backlog import Answer, Backlog, Line

_TURN_S = 0.25


class BatchWorker(OfflineEngine):
    def __init__(self, config: ServerConfig) -> None:
        super().__init__(config.engine, config.chat_template, config.reasoning_parser)
        self.room = 2 * self.engine.rules.max_num_seqs  # in lines: a seat that falls free is taken at once
        self._open: dict[int, tuple[Line, list[Request]]] = {}
        self._updates: dict[str, RequestUpdate] = {}

    def check(self, lines: Iterable[Line]) -> None:
        for line in lines:
            try:
                self._requests(line)
            except InvalidRequest as error:
                field = line.structure_field if error.field == "structured_outputs" else error.field
                raise StartupError(f"{line.place}: {field}: {error.problem}") from None

    def work_off(self, backlog: Backlog) -> None:
        while not backlog.is_done:
            backlog.finish(self.turn(backlog.take(self.room - len(self._open))))

    def turn(self, new: Mapping[int, Line]) -> dict[int, Answer]:
        """Takes these lines, runs for a moment, and returns the answers that are complete by then."""
        for number, line in new.items():
            self._open[number] = line, (requests := self._requests(line))
            for request in requests:
                self.engine.add(request)
        end = time.monotonic() + _TURN_S
        while self.engine.has_work and time.monotonic() < end:
            for update in self.engine.step():
                update.merge_into(self._updates)
        ended = {name for name, update in self._updates.items() if update.finish}
        complete = [number for number, (_, requests) in self._open.items() if ended >= {one.id for one in requests}]
        return {number: self._answer(*self._open.pop(number)) for number in complete}

    def _requests(self, line: Line) -> list[Request]:
        if line.messages:
            return self.prepare_chat(line.messages, line.params, line.template_arguments)
        if isinstance(line.prompt, str) and not line.add_special_tokens:
            return self.prepare(self.tokenizer.encode(line.prompt, add_special_tokens=False), line.params)
        return self.prepare(line.prompt, line.params)

    def _answer(self, line: Line, requests: list[Request]) -> Answer:
        result = self._result(requests, [self._updates.pop(request.id) for request in requests])
        return Answer(_describe(result, line), next(filter(None, (one.error for one in result.outputs)), None))


def _describe(result: RequestOutput, line: Line) -> dict[str, Any]:
    optional = ["reasoning", "logprobs", "cumulative_logprob"]
    if line.return_token_ids:
        optional.append("token_ids")
    outputs = [_present(one, "text", "finish_reason", *optional) for one in result.outputs]
    described = {"outputs": outputs} | _present(result, "hidden_state", "logits")
    if line.return_prompt_logprobs:
        described["prompt_logprobs"] = result.prompt_logprobs
    if line.return_loss and result.prompt_logprobs:
        described["loss"] = loss_of(filter(None, result.prompt_logprobs))
    return msgspec.json.decode(msgspec.json.encode(described))  # which makes null of what is not finite


def _present(result: object, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(result, name)) is not None}
