"""Draws a whole server from a seed, and demands plain decoding's answers of it under a short soak.

`python -m tests.together MINUTES [FIRST_SEED]` goes through seeds for so long, and prints each that fails.
"""

import asyncio
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import torch

from outrider.benchmarks.soak.traffic import Soak, SoakPlan
from outrider.workers.checkpoint.gguf import converted
from tests.adapters import save_with_peft
from tests.captured import Replayer
from tests.heads.formats import save_drafter
from tests.images.pictures import save_qwen_vl
from tests.servers import bare_server, wait_until
from tests.tiny import GEMMA4_EXPERTS, GEMMA4_SHARING, TOOL_TEMPLATE, save_model, save_tokenizer
from tests.workers.gguf.convert_families import STORED as GGUF
from tests.workers.gguf.writing import save_twins
from tests.workers.layers.published import STORED as QUANTIZED
from tests.workers.layers.published import copy_of

ATTENDING = {
    **dict.fromkeys(["Llama", "Qwen3", "Qwen3Moe", "Glm4Moe", "SmolLM3", "Gemma3Text", "GptOss", "Olmo3"], ()),
    **dict.fromkeys(["Granite", "Phi3", "DeepseekV3"], ()),
    "Mistral": [{"sliding_window": 20}],
    "Gemma4Text": [GEMMA4_SHARING, GEMMA4_EXPERTS],
}
HYBRIDS = ["Qwen3_5Text", "Qwen3_5MoeText", "Qwen3Next", "GraniteMoeHybrid", "NemotronH", "Lfm2Moe"]
HEADS = ["eagle", "eagle3", "glm", "mimo", "qwen3_5", "qwen3_5_moe", "block"]
_HANG_S = 400


def draw_model(rng, folder):
    """Returns its name, its path, its settings and its drafter's."""
    [kind] = rng.choices(
        ["attending", "hybrid", "head", "quantized", "gguf", "converted", "vision"], [4, 4, 5, 1, 1, 2, 1]
    )
    model, settings, drafter = folder / "model", {}, {"method": rng.choice(["ngram", "recycling"])}
    if kind == "attending":
        family = rng.choice(list(ATTENDING))
        save_model(model, family, **rng.choice(ATTENDING[family] or [{}]))
        drafter = rng.choice([drafter, {"method": "self_draft"}, {"model": str(model)}])
    elif kind == "hybrid":
        save_model(model, family := rng.choice(HYBRIDS))
    elif kind == "head":
        saved = save_drafter(family := rng.choice(HEADS), folder)
        model, drafter = saved.target, {"model": saved.head and str(saved.head)}
    elif kind == "quantized":
        model = copy_of(family := rng.choice(sorted(os.listdir(QUANTIZED))), folder)
    elif kind == "gguf":
        family = rng.choice(["Llama", "Qwen3Moe", "Qwen3_5Text"]), rng.choice(["Q4_0", "Q8_0", "Q5_1", "IQ4_NL"])
        model = save_twins(model, *family).write(folder / "model.gguf")
    elif kind == "converted":
        model = family = rng.choice(sorted(GGUF.glob("*.gguf")))
        settings["tokenizer"] = str(folder / "tokenizer")
        save_tokenizer(folder / "tokenizer")
    else:
        save_qwen_vl(model, family := rng.choice(["Qwen2_5_VL", "Qwen3VL", "Qwen3_5"]))
    if kind in ("attending", "hybrid", "head"):
        save_tokenizer(model)
        settings["quantization"] = (
            "none" if drafter.get("method") == "self_draft" else rng.choice(["none", "int4", "int8"])
        )
        if rng.random() < 0.3:
            attention = r".*(self_attn|mixer)\.([qv]_proj|qkv_proj|q_b_proj)"
            save_with_peft(model, folder / "adapter", target_modules=attention)
            settings["lora_modules"] = [f"adapted={folder / 'adapter'}"]
    if kind != "vision":
        settings["chat_template"] = TOOL_TEMPLATE
    return f"{kind} {family}", model, settings, drafter


def draw_numerics(rng):
    """What may change the answers, and so holds for the reference too."""
    tp, dp = rng.choice([(1, 1), (1, 1), (1, 1), (2, 1), (2, 1), (1, 2), (2, 2)])
    return {
        "dtype": rng.choice(["bfloat16", "bfloat16", "float32"]),
        "kv_cache_dtype": rng.choice(["auto", "auto", "int8", "fp8"]),
        "tensor_parallel_size": tp,
        "data_parallel_size": dp,
        "enable_expert_parallel": rng.random() < 0.5,
        "max_model_len": 256,
        "cpu_threads": 1,
    }


def draw_schedule(rng, drafter, numerics):
    """What must not."""
    tree = rng.choice([{}, {"tree_width": 3, "tree_depth": 4}, {"tree_width": 1}])
    speculation = drafter | tree | {"adaptive": rng.random() < 0.2, "num_speculative_tokens": rng.choice([3, 8, 12])}
    settings = {
        "speculative_config": speculation,
        "kv_cache_tokens": rng.choice([288, 384, 2048]),
        "block_size": rng.choice([4, 16, 32]),
        "max_num_seqs": rng.choice([4, 8]),
        "max_num_batched_tokens": rng.choice([24, 48, 160]),
        "async_scheduling": rng.random() < 0.4,
    }
    if numerics["tensor_parallel_size"] * numerics["data_parallel_size"] == 1:
        settings |= rng.choice([{}, {"recorder": Replayer}, {"enforce_eager": True}])
    if rng.random() < 0.3:
        settings |= {
            "prefill_replicas": 1,
            "pd_min_prompt_tokens": 20,
            "pd_entrance": rng.choice(["decode", "prefill"]),
        }
    return settings


def assert_nothing_is_held(engine):
    manager = engine.kv_cache_manager
    wait_until(lambda: not engine.has_work and not engine.stats().kv_blocks_used, 10)
    for pool in pools_of(manager):
        assert pool.available + len(pool.pinned) == pool.total


def pools_of(manager):
    parts = [manager, *vars(manager).values()]
    return [part.pool for part in parts if hasattr(part, "pool")]


def check(seed, folder):
    """Returns counts of what happened."""
    rng = random.Random(seed)
    name, model, settings, drafter = draw_model(rng, folder)
    settings |= draw_numerics(rng)
    schedule = draw_schedule(rng, drafter, settings)
    print(
        seed, name, {key: value for key, value in (settings | schedule).items() if key != "chat_template"}, flush=True
    )
    plain = {"speculative_config": {"method": "none"}, "enable_prefix_caching": False, "enforce_eager": True}
    plain |= {"kv_cache_tokens": 2048, "max_num_seqs": 4, "max_num_batched_tokens": 160}
    plan = SoakPlan(seconds=0, requests=50, clients=8, kill_every=0.2, seed=seed, cases=14)
    with bare_server(model, **settings, **plain) as reference, bare_server(model, **settings, **schedule) as server:
        outcome = asyncio.run(Soak(server.url, plan, lambda _: None, reference_url=reference.url).run())
        assert outcome.faults == []
        engines = [engine for replica in server.replicas for engine in replica.engines]
        for engine in engines:
            assert_nothing_is_held(engine)
    counts = Counter(requests=outcome.sent.total())
    for engine in engines:
        metrics = engine.engine_metrics
        counts.update(
            drafted=sum(metrics.drafted), accepted=sum(map(sum, metrics.accepted)), cached=metrics.cached_tokens
        )
        counts.update(preempted=engine.stats().preemptions, aborted=metrics.endings.get("abort", 0))
        counts.update(handed_off=metrics.handoffs.get("done", 0))
    return counts


def _check_in_a_new_folder(seed):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        converted.cache_root = lambda: Path(folder, "converted")
        return check(seed, Path(folder))


def main(minutes, seed=0):
    """A process takes a few seeds only, since the threads of TP ranks never end."""
    totals, end = Counter(), time.monotonic() + 60 * minutes
    while time.monotonic() < end:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            for _ in range(25):
                seed += 1
                try:
                    totals += pool.apply_async(_check_in_a_new_folder, [seed - 1]).get(_HANG_S) + Counter(seeds=1)
                except Exception as error:
                    totals["failed"] += 1
                    print(f"FAILED {seed - 1}: {error!r:.1500}", traceback.format_exc(), sep="\n", flush=True)
                    if isinstance(error, multiprocessing.TimeoutError):
                        break
                if time.monotonic() > end:
                    break
        print(f"TOTALS {dict(totals)}", flush=True)
    return totals["failed"]


if __name__ == "__main__":
    sys.exit(bool(main(float(sys.argv[1]), *map(int, sys.argv[2:]))))
