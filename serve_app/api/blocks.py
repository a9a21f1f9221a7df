"""What the protocols share that give a reply as a row of blocks, each opened, filled and closed in its turn."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from ..generation.events import Event, Finished, ReasoningDelta, TextDelta, ToolCallDelta, ToolCallStarted
from .errors import ApiError
from .rendering import Json, server_sent_event

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    tool: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockRenderer(ABC):
    """For a call with one choice. A whole reply is what its stream would end with."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.finished: Finished | None = None
        self._has_begun = False
        self._events: list[Json] = []

    def whole(self, choices: list[list[Event]]) -> Json:
        self._read(choices[0])
        return self.reply()

    def chunk(self, events: list[Event]) -> bytes:
        self._read(events)
        return self._flush()

    def end(self) -> bytes:
        self._end()
        return self._flush()

    def error(self, error: ApiError) -> bytes:
        self._ensure_begun()
        self._fail(error)
        return self._flush()

    def keep_alive(self) -> bytes:
        if self._has_begun:
            self._ping()
        self._ensure_begun()
        return self._flush()

    @abstractmethod
    def reply(self) -> Json: ...

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _open(self, block: Block) -> None: ...

    @abstractmethod
    def _fill(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def _close(self, block: Block) -> None: ...

    @abstractmethod
    def _end(self) -> None: ...

    @abstractmethod
    def _fail(self, error: ApiError) -> None: ...

    @abstractmethod
    def _ping(self) -> None: ...

    def _send(self, kind: str, /, **fields: object) -> None:
        self._events.append({"type": kind, **fields})

    def _read(self, events: list[Event]) -> None:
        self._ensure_begun()
        for event in events:
            match event:
                case TextDelta(text=text):
                    self._add("text", text)
                case ReasoningDelta(text=text):
                    self._add("reasoning", text)
                case ToolCallStarted(name=name):
                    self._start("call", name)
                case ToolCallDelta(arguments=arguments):
                    self._add("call", arguments)
                case Finished():
                    self.finished = event
                    if not self.blocks:
                        self._start("text")
                    self._close(self.blocks[-1])

    def _add(self, kind: Kind, text: str) -> None:
        if not self.blocks or self.blocks[-1].kind != kind:
            self._start(kind)
        self.blocks[-1].pieces.append(text)
        self._fill(self.blocks[-1], text)

    def _start(self, kind: Kind, tool: str = "") -> None:
        if self.blocks:
            self._close(self.blocks[-1])
        self.blocks.append(Block(kind, len(self.blocks), tool))
        self._open(self.blocks[-1])

    def _ensure_begun(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._begin()

    def _flush(self) -> bytes:
        events = self._events
        self._events = []
        return b"".join(server_sent_event(event, event["type"]) for event in events)
