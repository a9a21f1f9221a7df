import threading

import pytest

from outrider.parallel import transport as post_module
from outrider.parallel.transport import Post
from tests.servers import wait_until


class Transport:
    """The address `stuck` takes nothing until it is released."""

    def __init__(self):
        self.delivered = []
        self.outcomes = {}
        self.is_holding = threading.Event()
        self.released = threading.Event()
        self.fails = False
        self.post = Post("sender", self._deliver)

    def send(self, address, message, **options):
        self.post.send(address, message, lambda delivered: self.outcomes.update({message: delivered}), **options)

    def _deliver(self, address, message):
        if address == "stuck":
            self.is_holding.set()
            self.released.wait(30)
        if self.fails:
            raise TimeoutError
        self.delivered.append(message)


@pytest.fixture
def transport():
    transport = Transport()
    transport.send("stuck", "first")
    assert transport.is_holding.wait(30)
    return transport


def test_a_full_queue_refuses_and_delays_no_other_address(transport, monkeypatch):
    monkeypatch.setattr(post_module, "MAX_QUEUED_BYTES", 10)
    monkeypatch.setattr(post_module, "MAX_QUEUED_MESSAGES", 2)
    for message, num_bytes in (("fits", 6), ("too large", 6), ("small", 0), ("too many", 0)):
        transport.send("stuck", message, num_bytes=num_bytes)
    transport.send("free", "elsewhere", num_bytes=10)
    wait_until(lambda: transport.outcomes == {"too large": False, "too many": False, "elsewhere": True})
    transport.released.set()
    wait_until(lambda: transport.delivered == ["elsewhere", "first", "fits", "small"])


def test_a_cancel_drops_only_its_topic(transport):
    for message in ("a1", "b1", "a2", "b2"):
        transport.send("stuck", message, topic=message[0])
    transport.post.cancel("a")
    assert transport.outcomes == {"a1": False, "a2": False}
    transport.released.set()
    wait_until(lambda: transport.delivered == ["first", "b1", "b2"])


def test_a_failure_fails_all_that_is_queued_and_later_messages_are_tried(transport):
    transport.send("stuck", "second")
    transport.fails = True
    transport.released.set()
    wait_until(lambda: transport.outcomes == {"first": False, "second": False})
    transport.fails = False
    transport.send("stuck", "third")
    wait_until(lambda: transport.delivered == ["third"])
