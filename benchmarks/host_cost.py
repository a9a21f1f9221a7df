"""What a step costs the host: scheduling, building the batch and committing, with the model stubbed out."""

from collections.abc import Iterator
from dataclasses import replace

from ..workers.core.config import Device, EngineConfig, SpeculativeConfig
from ..workers.engine.startup import pick_device
from .measures import HOST_COST_DEFAULT, HOST_COST_PLAIN, Measure
from .shapes import TINY_SHAPE, ModelShape
from .stepping import reply_length, start_sound, time_decoding
from .stub_ops import StubOps

_REQUESTS = 256
_BATCHED_TOKENS = 8192
_LONGEST = 1024  # no position may reach the vocabulary's size
_STUB_SIZES = {"num_hidden_layers": 1, "head_dim": 2, "max_position_embeddings": _LONGEST}
_STUB = replace(TINY_SHAPE, config=TINY_SHAPE.config | _STUB_SIZES)


def measure_host_cost(load: ModelShape, device: Device) -> Iterator[Measure]:
    """`load` gives only the context and the number of steps. The limits and the overlap are a GPU's on any device."""
    prompts = [range(load.context)] * _REQUESTS
    max_tokens = reply_length(load.steps, load.context * _REQUESTS // (_BATCHED_TOKENS - _REQUESTS) + 1)
    with _STUB.folders() as (model, _):
        common = EngineConfig(
            model=model,
            load_format="dummy",
            device=device,
            async_scheduling=True,
            max_num_seqs=_REQUESTS,
            max_num_batched_tokens=_BATCHED_TOKENS,
            kv_cache_tokens=_REQUESTS * _LONGEST,
        )
        for name, speculation in (
            (HOST_COST_PLAIN, SpeculativeConfig(method="none")),
            (HOST_COST_DEFAULT, SpeculativeConfig()),
        ):
            engine = start_sound(replace(common, speculative_config=speculation), StubOps(pick_device(common)))
            pace = time_decoding(engine, prompts, load.steps, max_tokens, speculation=True)
            del engine
            details = {"requests": _REQUESTS, "tokens of context": load.context, "drafts a step": pace.drafts_per_step}
            yield Measure(name, 1000 * pace.step_seconds, "ms", details)
