import threading

import pytest

from outrider.parallel import transport as transport_module
from outrider.parallel.transport import QueuedTransport
from tests.servers import wait_until


class Network:
    """The address `stuck` takes nothing until it is released."""

    def __init__(self):
        self.delivered = []
        self.outcomes = {}
        self.is_holding = threading.Event()
        self.released = threading.Event()
        self.fails = False
        self.transport = QueuedTransport("sender", self._deliver)

    def send(self, address, message, **options):
        self.transport.send(address, message, lambda delivered: self.outcomes.update({message: delivered}), **options)

    def _deliver(self, address, message):
        if address == "stuck":
            self.is_holding.set()
            self.released.wait(30)
        if self.fails:
            raise TimeoutError
        self.delivered.append(message)


@pytest.fixture
def network():
    network = Network()
    network.send("stuck", "first")
    assert network.is_holding.wait(30)
    return network


def test_a_full_queue_refuses_and_delays_no_other_address(network, monkeypatch):
    monkeypatch.setattr(transport_module, "MAX_QUEUED_BYTES", 10)
    monkeypatch.setattr(transport_module, "MAX_QUEUED_MESSAGES", 2)
    for message, num_bytes in (("fits", 6), ("too large", 6), ("small", 0), ("too many", 0)):
        network.send("stuck", message, num_bytes=num_bytes)
    network.send("free", "elsewhere", num_bytes=10)
    wait_until(lambda: network.outcomes == {"too large": False, "too many": False, "elsewhere": True})
    network.released.set()
    wait_until(lambda: network.delivered == ["elsewhere", "first", "fits", "small"])


def test_a_cancel_drops_only_its_topic(network):
    for message in ("a1", "b1", "a2", "b2"):
        network.send("stuck", message, topic=message[0])
    network.transport.cancel("a")
    assert network.outcomes == {"a1": False, "a2": False}
    network.released.set()
    wait_until(lambda: network.delivered == ["first", "b1", "b2"])


def test_a_failure_fails_all_that_is_queued_and_later_messages_are_tried(network):
    network.send("stuck", "second")
    network.fails = True
    network.released.set()
    wait_until(lambda: network.outcomes == {"first": False, "second": False})
    network.fails = False
    network.send("stuck", "third")
    wait_until(lambda: network.delivered == ["third"])
