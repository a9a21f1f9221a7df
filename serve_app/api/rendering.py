"""How a protocol writes the events of one call."""

from typing import Any, Protocol, runtime_checkable

import msgspec

from ..generation.events import Event
from .errors import ApiError

Json = dict[str, Any]


class Renderer(Protocol):
    """A call uses either `whole` or the others. It never sees the `Finished` of a choice that failed."""

    def whole(self, choices: list[list[Event]]) -> Json:
        """The body of a reply that is not streamed, from all the events of each choice."""

    def chunk(self, events: list[Event]) -> bytes:
        """What a stream sends for one update of one choice."""

    def end(self) -> bytes:
        """What it sends after every choice has finished."""

    def error(self, error: ApiError) -> bytes:
        """What it sends instead, if it fails once it has begun."""


@runtime_checkable
class KeepsAlive(Protocol):
    """A renderer whose clients give up on a silent stream."""

    def keep_alive(self) -> bytes:
        """It may come before the first `chunk`."""


@runtime_checkable
class Remembers(Protocol):
    async def remember(self) -> None:
        """Called when the reply is whole, before the client can know that."""


def server_sent_event(data: Json, name: str = "") -> bytes:
    event = b"data: %s\n\n" % msgspec.json.encode(data)
    return b"event: %s\n%s" % (name.encode(), event) if name else event
