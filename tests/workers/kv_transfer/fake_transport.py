"""A transport with no threads, on a network whose delays and faults come from a seed."""

from collections import Counter, defaultdict, deque
from typing import Any, NamedTuple


class Packet(NamedTuple):
    message: Any
    done: Any
    topic: str | None


class SeededNetwork:
    """Nothing moves but in `tick`. A link keeps its order, as a transport must."""

    def __init__(self):
        self.transports = {}
        self.links = defaultdict(deque)  # by sender and receiver
        self.fates = Counter()
        self._held_ticks = Counter()

    @property
    def is_quiet(self):
        return not any(self.links.values())

    def tick(self, rng, fault_rate):
        for link, packets in list(self.links.items()):
            if self._held_ticks[link]:
                self._held_ticks[link] -= 1
            elif packets and rng.random() < fault_rate:
                self.fates["held"] += 1
                self._held_ticks[link] = rng.randint(5, 60)
            else:
                while packets and rng.random() < 0.7:  # the rest is late
                    fate = rng.choice(["lost", "failed", "unconfirmed"]) if rng.random() < fault_rate else "delivered"
                    self._carry(packets.popleft(), self.transports[link[1]], fate)

    def _carry(self, packet, receiver, fate):
        """The sender of a lost message thinks that it came, and that of an unconfirmed one that it did not."""
        self.fates[fate] += 1
        if fate in ("delivered", "unconfirmed"):
            receiver.receive(packet.message)
        packet.done(fate in ("delivered", "lost"))


class FakeTransport:
    def __init__(self, network, address):
        self.address = address
        self.receive = None
        self._network = network
        network.transports[address] = self

    def send(self, address, message, done=None, *, topic=None, num_bytes=0):
        self._network.links[self.address, address].append(Packet(message, done or (lambda delivered: None), topic))

    def cancel(self, topic):
        for (sender, _), packets in list(self._network.links.items()):
            dropped = [packet for packet in packets if sender == self.address and packet.topic == topic]
            for packet in dropped:
                del packets[[queued is packet for queued in packets].index(True)]
                packet.done(False)
