"""Wakes a sleeping group, outside every collective: a rank that may get work has a socket to each of the others."""

import hmac
import secrets
import selectors
import socket
import struct
from collections.abc import Sequence

from .group import Group
from .heartbeat import RankLost
from .ports import listen_on

_EPOCH = struct.Struct("<Q")
_SECRET_BYTES = 32
_GREETING_S = 30


class Wakeup:
    def __init__(self, outgoing: Sequence[socket.socket] = (), incoming: Sequence[socket.socket] = ()) -> None:
        self.incoming = incoming
        self._outgoing = outgoing
        self._selector = selectors.PollSelector()
        self._latest = -1
        for sock in incoming:
            self._selector.register(sock, selectors.EVENT_READ, sock)

    def ring(self, epoch: int) -> None:
        try:
            for sock in self._outgoing:
                sock.sendall(_EPOCH.pack(epoch))
        except OSError:
            raise RankLost("a rank ended while the group slept") from None

    def has_rung(self, epoch: int, wait: bool) -> bool:
        """Rings for earlier epochs are from ranks that got work at the same moment, and mean nothing now."""
        while self._latest < epoch and self.incoming and (ready := self._selector.select(None if wait else 0)):
            self._latest = max(self._latest, *(_read_epoch(key.data) for key, _ in ready))
        return self._latest >= epoch


def _read_epoch(sock: socket.socket) -> int:
    try:
        return _EPOCH.unpack(sock.recv(_EPOCH.size, socket.MSG_WAITALL))[0]
    except (OSError, struct.error):
        raise RankLost("a rank ended while the group slept") from None


def connect_wakeups(world: Group, host: str, ringers: range) -> Wakeup:
    """All ranks call this together. No port stays open afterwards."""
    secret = secrets.token_bytes(_SECRET_BYTES)
    with listen_on(host) as listener:
        doors = world.all_gather_object((host, listener.getsockname()[1], secret), "addresses")
        del doors[world.rank]
        outgoing = [_connect(*door) for door in doors] if world.rank in ringers else []
        incoming: list[socket.socket] = []
        while len(incoming) < len(ringers) - (world.rank in ringers):
            if _greets(sock := listener.accept()[0], secret):
                incoming.append(sock)
            else:
                sock.close()
    return Wakeup(outgoing, incoming)


def _connect(host: str, port: int, secret: bytes) -> socket.socket:
    sock = socket.create_connection((host, port))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.sendall(secret)
    return sock


def _greets(sock: socket.socket, secret: bytes) -> bool:
    try:
        sock.settimeout(_GREETING_S)
        return hmac.compare_digest(sock.recv(_SECRET_BYTES), secret)
    except OSError:
        return False
    finally:
        sock.settimeout(None)
