"""Messages between ranks of different replicas, which share no process group and come and go by themselves."""

import contextlib
import logging
import socket
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

logger = logging.getLogger(__name__)

# For each address. Senders pace themselves well below these, so they are met only when a receiver is stuck.
MAX_QUEUED_BYTES = 1 << 30
MAX_QUEUED_MESSAGES = 1 << 14
_IDLE_S = 600  # after which an address loses its thread


@dataclass(frozen=True)
class _QueuedMessage:
    message: Any
    done: Callable[[bool], None] | None
    topic: str | None
    num_bytes: int

    def report(self, delivered: bool) -> None:
        if self.done:
            self.done(delivered)


class Transport:
    """Each address has a queue and a thread of its own, so that a receiver which hangs delays no other.

    `deliver` is the transport. It returns once the receiver has taken a message, and raises if it cannot.
    """

    def __init__(self, address: str, deliver: Callable[[str, Any], None]) -> None:
        self.address = address
        self.receive: Callable[[Any], None] = lambda message: None  # the transport calls it, on any thread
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
        """Never blocks, and keeps the order of what goes to one address.

        `done` hears once, on any thread, whether the receiver has taken the message. A full queue refuses it.
        """
        letter = _QueuedMessage(message, done, topic, num_bytes)
        with self._changed:
            if address not in self._queues:
                self._queues[address] = deque()
                threading.Thread(target=self._carry, args=(address,), daemon=True, name="outrider-post").start()
            if _has_room(self._queues[address], letter):
                self._queues[address].append(letter)
                self._changed.notify_all()
                return
        logger.warning("the queue to the rank %s is full", address)
        letter.report(False)

    def cancel(self, topic: str) -> None:
        """Drops the messages on this topic that have not left yet."""
        dropped = []
        with self._changed:
            for address, queue in self._queues.items():
                dropped += [letter for letter in queue if letter.topic == topic]
                self._queues[address] = deque(letter for letter in queue if letter.topic != topic)
        for letter in dropped:
            letter.report(False)

    def _carry(self, address: str) -> None:
        while letter := self._next_letter(address):
            try:
                self._deliver(address, letter.message)
            except Exception as error:  # a transport raises many kinds
                logger.warning("cannot reach the rank %s: %s", address, type(error).__name__)
                self._give_up(address, letter)
            else:
                letter.report(True)
            del letter  # or its arrays would be held while the thread waits

    def _next_letter(self, address: str) -> _QueuedMessage | None:
        with self._changed:
            if self._changed.wait_for(lambda: self._queues[address], _IDLE_S):
                return self._queues[address].popleft()
            del self._queues[address]
            return None

    def _give_up(self, address: str, failed: _QueuedMessage) -> None:
        """The letters behind it would each wait as long."""
        with self._changed:
            behind = self._queues[address]
            self._queues[address] = deque()
        for letter in (failed, *behind):
            letter.report(False)


def _has_room(queue: deque[_QueuedMessage], letter: _QueuedMessage) -> bool:
    if len(queue) >= MAX_QUEUED_MESSAGES:
        return False
    return not letter.num_bytes or letter.num_bytes + sum(queued.num_bytes for queued in queue) <= MAX_QUEUED_BYTES


class Mailbox:
    """Lets any thread leave messages for a loop that sleeps on sockets."""

    def __init__(self) -> None:
        self._messages: deque[Any] = deque()
        self.wakeup_socket, self._ringer = socket.socketpair()
        for end in (self.wakeup_socket, self._ringer):
            end.setblocking(False)

    def put(self, message: Any) -> None:
        self._messages.append(message)
        self.ring()

    def ring(self) -> None:
        with contextlib.suppress(OSError):  # if it is full, it is ringing already
            self._ringer.send(b"!")

    def take(self) -> list[Any]:
        with contextlib.suppress(BlockingIOError):
            self.wakeup_socket.recv(1 << 16)
        return [self._messages.popleft() for _ in range(len(self._messages))]
