"""Messages between ranks of different replicas, which share no process group and come and go by themselves."""

import contextlib
import logging
import socket
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

logger = logging.getLogger(__name__)

# For each address. Senders pace themselves well below these, so they are met only when a receiver is stuck.
MAX_QUEUED_BYTES = 1 << 30
MAX_QUEUED_MESSAGES = 1 << 14
_IDLE_S = 600  # after which an address loses its thread


class Transport(Protocol):
    """One rank's way to reach the ranks of other replicas."""

    address: str
    receive: Callable[[Any], None]  # set by its user; the transport calls it with each message, on any thread

    def send(
        self,
        address: str,
        message: Any,
        done: Callable[[bool], None] | None = None,
        *,
        topic: str | None = None,
        num_bytes: int = 0,
    ) -> None:
        """Never blocks, and keeps the order of what goes to one address.

        `done` is called once, on any thread, with whether `receive` has returned on the other side.
        """

    def cancel(self, topic: str) -> None:
        """Fails the messages on this topic that have not left yet."""


@dataclass(frozen=True)
class _QueuedMessage:
    message: Any
    done: Callable[[bool], None] | None
    topic: str | None
    num_bytes: int

    def report(self, delivered: bool) -> None:
        if self.done:
            self.done(delivered)


class QueuedTransport:
    """A `Transport` over a blocking call. `deliver` returns once the receiver has taken a message, or raises.

    Each address has a bounded queue and a thread of its own, so that a receiver which hangs delays no other.
    """

    def __init__(self, address: str, deliver: Callable[[str, Any], None]) -> None:
        self.address = address
        self.receive: Callable[[Any], None] = lambda message: None
        self._deliver = deliver
        self._queues: dict[str, deque[_QueuedMessage]] = {}
        self._changed = threading.Condition()

    def send(
        self,
        address: str,
        message: Any,
        done: Callable[[bool], None] | None = None,
        *,
        topic: str | None = None,
        num_bytes: int = 0,
    ) -> None:
        queued = _QueuedMessage(message, done, topic, num_bytes)
        with self._changed:
            if address not in self._queues:
                self._queues[address] = deque()
                threading.Thread(target=self._send_loop, args=(address,), daemon=True, name="outrider-send").start()
            if _has_room(self._queues[address], num_bytes):
                self._queues[address].append(queued)
                self._changed.notify_all()
                return
        logger.warning("the queue to the rank %s is full", address)
        queued.report(False)

    def cancel(self, topic: str) -> None:
        dropped = []
        with self._changed:
            for address, queue in self._queues.items():
                dropped += [queued for queued in queue if queued.topic == topic]
                self._queues[address] = deque(queued for queued in queue if queued.topic != topic)
        for queued in dropped:
            queued.report(False)

    def _send_loop(self, address: str) -> None:
        while queued := self._wait_for_message(address):
            try:
                self._deliver(address, queued.message)
            except Exception as error:  # a network raises many kinds
                logger.warning("cannot reach the rank %s: %s", address, type(error).__name__)
                self._fail_queue(address, queued)
            else:
                queued.report(True)
            del queued  # or its arrays would be held while the thread waits

    def _wait_for_message(self, address: str) -> _QueuedMessage | None:
        with self._changed:
            if self._changed.wait_for(lambda: self._queues[address], _IDLE_S):
                return self._queues[address].popleft()
            del self._queues[address]
            return None

    def _fail_queue(self, address: str, failed: _QueuedMessage) -> None:
        """The messages behind a failed one would each wait as long."""
        with self._changed:
            behind = self._queues[address]
            self._queues[address] = deque()
        for queued in (failed, *behind):
            queued.report(False)


def _has_room(queue: deque[_QueuedMessage], num_bytes: int) -> bool:
    if len(queue) >= MAX_QUEUED_MESSAGES:
        return False
    return not num_bytes or num_bytes + sum(queued.num_bytes for queued in queue) <= MAX_QUEUED_BYTES


class SelectableQueue:
    """A queue that any thread may fill, for a loop that sleeps on sockets."""

    def __init__(self) -> None:
        self._messages: deque[Any] = deque()
        self.wakeup_socket, self._writer = socket.socketpair()
        self.wakeup_socket.setblocking(False)
        self._writer.setblocking(False)

    def put(self, message: Any) -> None:
        self._messages.append(message)
        self.wake()

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # a full socket is readable already
            self._writer.send(b"!")

    def take_all(self) -> list[Any]:
        with contextlib.suppress(BlockingIOError):
            self.wakeup_socket.recv(1 << 16)
        return [self._messages.popleft() for _ in range(len(self._messages))]
