"""Serves the new head, and times one stream of held-out prompts with speculation on and off in turn."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..serve_app.offline.engine import OfflineEngine
from ..workers.core.config import SpeculativeConfig
from ..workers.core.params import SamplingParams
from .config import TrainingConfig

_REPLY_TOKENS = 64


@dataclass(frozen=True)
class Speedup:
    """Of decoding with the head and lookup, over speculation off."""

    ratio: float
    tokens_per_step: float
    prompts: int


def measure_speedup(
    config: TrainingConfig,
    prompts: Sequence[list[int]],
    longest: int,
    seconds: float,
    is_interrupted: Callable[[], bool],
) -> Speedup:
    settings = replace(
        config.engine,
        speculative_config=SpeculativeConfig(model=str(config.output), remember_replies=False),
        max_num_seqs=1,
        max_model_len=longest,
        kv_cache_tokens=4 * longest,
    )
    engine = OfflineEngine(settings, None)
    deadline = time.monotonic() + seconds
    count = 0
    tokens = 0
    steps = 0
    milliseconds = {True: 0.0, False: 0.0}
    while count < len(prompts) and (not count or (time.monotonic() < deadline and not is_interrupted())):
        for speculation in (True, False) if count % 2 else (False, True):
            params = SamplingParams(temperature=0, max_tokens=_REPLY_TOKENS, min_tokens=2, speculation=speculation)
            call = engine.prepare(prompts[count], params)
            reply = engine.run([call], texts=[None], progress=lambda _: None)[0].outputs[0]
            milliseconds[speculation] += reply.metrics.decode_ms
            if speculation:
                tokens = tokens + len(reply.token_ids) - 1
                steps = steps + reply.metrics.steps - 1
        count += 1
    return Speedup(milliseconds[False] / milliseconds[True], tokens / steps, count)
