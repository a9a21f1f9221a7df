"""An offline engine that takes new lines while it answers others, so that its batch stays full."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from ...workers.core.errors import InvalidRequest, StartupError
from ...workers.core.outputs import RequestUpdate
from ..api.errors import refusal_of
from ..deploy.pinning import pinned
from ..generation.adapters import LocalRegistry
from ..generation.prepare import prepare
from ..generation.served_model import ServedModel
from ..images.fetching import fetch_images
from ..offline.engine import OfflineEngine
from ..text.reasoning import NO_PARSER
from .backlog import Answer, Backlog
from .batch_routes import BatchRoutes
from .input_lines import BatchLine, LineError, LineReader, PlainLine
from .local_dispatcher import LocalDispatcher
from .plain_results import plain_result
from .records import Record
from .result_lines import refusal

logger = logging.getLogger(__name__)
_TURN_S = 0.25
_IDLE_S = 0.001


class BatchWorker:
    def __init__(self, reader: LineReader) -> None:
        self._reader = reader
        self._config = config = pinned(reader.config)
        if config.engine.speculative_config.remember_replies is None:  # all the lines are one person's
            speculation = replace(config.engine.speculative_config, remember_replies=True)
            config = replace(config, engine=replace(config.engine, speculative_config=speculation))
        self._offline = OfflineEngine(config.engine, config.chat_template, config.reasoning_parser)
        self.engine = self._offline.engine
        self.room = 2 * self.engine.input_processor.max_num_seqs  # in lines: when a request ends, another already waits
        self._dispatcher = LocalDispatcher(self.engine)
        self._adapters = LocalRegistry(self._config.adapters)
        self._loop = asyncio.new_event_loop()
        self._open: dict[int, asyncio.Task[Answer]] = {}

    def work_off(self, backlog: Backlog) -> None:
        while not backlog.is_done:
            backlog.finish(self.turn(backlog.take(self.room - len(self._open))))

    def turn(self, new: Mapping[int, Record]) -> dict[int, Answer]:
        """Takes these lines, runs for a moment, and returns the answers that are complete by then."""
        self._open |= {number: self._loop.create_task(self._answer(record)) for number, record in new.items()}
        end = time.monotonic() + _TURN_S
        while time.monotonic() < end and not all(task.done() for task in self._open.values()):
            has_work = self.engine.has_work
            if has_work:
                self._dispatcher.step()
            self._loop.run_until_complete(asyncio.sleep(0 if has_work else _IDLE_S))
        done = [number for number, task in self._open.items() if task.done()]
        return {number: self._open.pop(number).result() for number in done}

    def close(self) -> None:
        self._dispatcher.abandon()
        tasks = asyncio.all_tasks(self._loop) | set(self._open.values())
        for task in tasks:
            task.cancel()
        if tasks:
            self._loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        self._loop.close()

    @cached_property
    def _served_model(self) -> ServedModel:
        return ServedModel.load(self._config)

    @cached_property
    def _plain_model(self) -> ServedModel:
        """Unlike a server, it leaves the reasoning in the text unless a parser is named."""
        return ServedModel.of(self._config, self._offline.checkpoint, unnamed_reasoning_parser=NO_PARSER)

    @cached_property
    def _routes(self) -> BatchRoutes:
        return BatchRoutes(self._config, self._served_model, self._dispatcher, self._adapters, self._reader.flags)

    async def _answer(self, record: Record) -> Answer:
        try:
            line = self._reader.read(record)
            if isinstance(line, BatchLine):
                return await self._routes.answer(record, line)
            return await self._answer_plain(record, line)
        except LineError as error:
            message = str(error)
        except StartupError:  # it is no fault of the line's
            raise
        except Exception as error:  # or else no `--resume` would ever get past this line
            logger.exception("%s failed", record.place)
            message = f"an internal error ended it: {error!r:.200}"
        return refusal(record, message, self._reader.is_batch_file)

    async def _answer_plain(self, record: Record, line: PlainLine) -> Answer:
        try:
            images = await fetch_images(line.image_urls(), self._config.allowed_media_domains)
            adapter = await self._adapters.find(line.adapter) if line.adapter else None
            request = line.to_request(adapter, images)
            model = self._served_model if request.tools else self._plain_model  # calls come after the reasoning
            call = prepare(request, model, self.engine.input_processor, enforce_limits=False)
        except InvalidRequest as error:
            raise LineError(refusal_of(error, line.body.field_names()).detail) from None
        merged: dict[str, RequestUpdate] = {}
        num_unfinished = len(call.requests)
        with self._dispatcher.submit(call.requests) as output_queue:
            while num_unfinished:
                for update in await output_queue.take():
                    num_unfinished -= update.finish is not None
                    update.merge_into(merged)
        return plain_result(record, line, call, [merged[request.id] for request in call.requests])
