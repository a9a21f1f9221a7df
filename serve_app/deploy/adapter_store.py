"""The registry of a deployment. What is loaded and unloaded at run time is kept in Ray's own store, and outlives it."""

import hashlib

import msgspec
from ray import serve
from ray.experimental import internal_kv

from ...workers.core.request import Adapter
from ..generation.adapters import LocalRegistry
from .embedded_ray import keep_replica_on_loopback
from .serve_instance import serve_instance_id

_NAMESPACE = "outrider-adapters"


class _Change(msgspec.Struct):
    name: str
    adapter: Adapter | None  # None if it was unloaded
    given: Adapter | None  # under that name at the time; an update that gives another has the last word


class RegistryReplica(LocalRegistry):
    def __init__(self, given: tuple[Adapter, ...], scope: tuple[object, ...]) -> None:
        """`scope` has all that an adapter was checked against. Changes made under another are not taken up."""
        keep_replica_on_loopback()
        owner = serve_instance_id(), serve.get_replica_context().app_name, scope
        self._prefix = hashlib.sha256(repr(owner).encode()).hexdigest().encode()
        self._given = {adapter.name: adapter for adapter in given}
        adapters: dict[str, Adapter | None] = dict(self._given)
        for key in sorted(internal_kv._internal_kv_list(self._prefix, namespace=_NAMESPACE)):
            change = msgspec.msgpack.decode(internal_kv._internal_kv_get(key, namespace=_NAMESPACE), type=_Change)
            if change.given == self._given.get(change.name):
                adapters[change.name] = change.adapter
        super().__init__(filter(None, adapters.values()))

    def _record(self, name: str, adapter: Adapter | None) -> None:
        key = self._prefix + name.encode()
        change = _Change(name, adapter, self._given.get(name))
        if change.adapter or change.given:
            internal_kv._internal_kv_put(key, msgspec.msgpack.encode(change), namespace=_NAMESPACE)
        else:
            internal_kv._internal_kv_del(key, namespace=_NAMESPACE)
