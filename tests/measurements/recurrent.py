"""Random models of Qwen3.5-0.8B's shapes and of a Llama as large, and what a tree of 4 nodes adds to their steps."""

import argparse
import statistics
import time
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from outrider import SamplingParams
from outrider.workers.core.draft_tree import ROOT, DraftSource, DraftTree
from tests.tiny import engine_for, random_prompt, run

TOKENIZER = "HuggingFaceTB/SmolLM3-3B"  # any with a chat template and no more tokens
SHARED = {"vocab_size": 248_320, "hidden_size": 1024, "num_hidden_layers": 24, "tie_word_embeddings": True}
SHARED |= {"max_position_embeddings": 32_768, "bos_token_id": 128_000, "eos_token_id": 128_012}
CONFIGS = {
    "qwen": transformers.Qwen3_5TextConfig(
        intermediate_size=3584, num_attention_heads=8, num_key_value_heads=2, linear_num_value_heads=16, **SHARED
    ),
    "llama": transformers.LlamaConfig(
        intermediate_size=4608, num_attention_heads=16, num_key_value_heads=8, head_dim=128, **SHARED
    ),
}
PARAMS = SamplingParams(seed=0, max_tokens=48, ignore_eos=True)
ROUNDS = 6


def write_models(folder):
    for name, config in CONFIGS.items():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / name)
        transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder / name)


class FourNodes:
    """A chain of three, of which the first two are right, and a wrong sibling of the first."""

    text = ()

    def propose(self, request, tokens, min_probs, max_depth):
        tree, parent = DraftTree(), ROOT
        if max_depth >= 3:
            first, second, third = self.text[len(tokens) : len(tokens) + 3]
            for token in (first, second, third ^ 1):
                parent = tree.add(token, parent, 1.0, DraftSource.OWN_TEXT)
            tree.add(first ^ 1, ROOT, 1.0, DraftSource.OWN_TEXT)
        return tree

    def observe(self, request, tokens):
        pass


def step_seconds(engine, prompt, params):
    engine.add(*engine.input_processor.requests(prompt, params))
    seconds = []
    while engine.has_work:
        start = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def compare_trees(models, context):
    prompt, engines = random_prompt(context), {}
    plain = replace(PARAMS, speculation=False)
    for model in models:
        engines[model] = engine_for(model, proposer := FourNodes())
        proposer.text = prompt + run(engines[model], (prompt, plain))[0].tokens
    rounds = [
        [[step_seconds(engine, prompt, params) for params in (plain, PARAMS)] for engine in engines.values()]
        for _ in range(ROUNDS)
    ]
    for model, pairs in zip(models, zip(*rounds, strict=True), strict=True):
        ratios = [tree / alone for alone, tree in pairs]
        milliseconds = 1000 * statistics.median(alone for alone, _ in pairs)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{model}: a plain step takes {milliseconds:.1f} ms, a tree {statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="To time in turns.")
    parser.add_argument("--write", type=Path, help="Write both models into this folder.")
    parser.add_argument("--context", type=int, default=200)
    arguments = parser.parse_args()
    if arguments.write:
        write_models(arguments.write)
    compare_trees(arguments.models, arguments.context)
