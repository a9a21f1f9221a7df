"""The Ray actor that hosts a rank. Ray places and watches it; requests reach it over its own channel."""

import gc
import os

import ray

from .channel import Endpoint
from .config import EngineConfig
from .model.checkpoint import Checkpoint


class RankActor:
    def start(self, config: EngineConfig) -> Endpoint:
        # The replica imports this module only to name the class, and should not pay for torch.
        from .rank import RankLoop
        from .startup import start_engine

        engine = start_engine(config, Checkpoint(config))
        gc.collect()
        gc.freeze()  # or a full collection would walk all of torch's objects in the middle of a stream
        host, node_id = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        self._loop = RankLoop(engine, host)
        return Endpoint(host, self._loop.port, self._loop.secret, engine.rules, node_id, os.getpid())

    def run(self) -> None:
        self._loop.run()
