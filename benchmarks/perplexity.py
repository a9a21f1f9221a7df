"""What quantization does to a model's predictions: `python -m outrider.benchmarks.perplexity MODEL --text FILE`.

transformers runs the model in float32, with the weights that the engine would quantize rounded by its quantizer.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from ..kernels.quantizing import EIGHT_BIT_TYPES, dequantize, quantize


@dataclass(frozen=True)
class Quality:
    quantization: str
    perplexity: float
    same_favourite: float  # the share of positions where the likeliest token is that of the stored weights


def measure(name: str, tokens: Tensor, window: int, group: int = 0) -> Iterator[Quality]:
    """The text is cut into windows, each of which starts with no context."""
    windows = [part for part in tokens.split(window) if len(part) > 1]
    favourites = []
    for quantization in ("none", *EIGHT_BIT_TYPES):
        losses, best = _predict(_rounded_model(name, quantization, group), windows)
        favourites.append(best)
        yield Quality(quantization, float(losses.mean().exp()), float((best == favourites[0]).float().mean()))


@torch.no_grad()
def _rounded_model(name: str, quantization: str, group: int) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if stored := EIGHT_BIT_TYPES.get(quantization):
        # A tied embedding comes up again under the head's name. Experts come as stacks of matrices.
        for key, weight in model.named_parameters(remove_duplicate=False):
            if weight.ndim > 1 and not key.endswith(("embed_tokens.weight", ".gate.weight")):
                rows = weight.view(-1, weight.shape[-1])
                rows.copy_(dequantize(quantize(rows, stored, torch.float32, group), torch.float32))
    return model


@torch.no_grad()
def _predict(model: Any, windows: list[Tensor]) -> tuple[Tensor, Tensor]:
    losses = []
    favourites = []
    for tokens in windows:
        logits = model(tokens[None, :-1], use_cache=False).logits[0]
        losses.append(functional.cross_entropy(logits, tokens[1:], reduction="none"))
        favourites.append(logits.argmax(-1))
    return torch.cat(losses).double(), torch.cat(favourites)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m outrider.benchmarks.perplexity", description=__doc__)
    parser.add_argument("model", help="A folder or a hub id, with 16-bit or 32-bit weights.")
    parser.add_argument("--text", type=Path, required=True, help="A file of plain text, in UTF-8.")
    parser.add_argument("--tokens", type=int, default=8192, help="How much of the text to use. Default: 8192.")
    parser.add_argument("--window", type=int, default=1024, help="Tokens in one context. Default: 1024.")
    parser.add_argument("--group", type=int, default=0, help="Inputs for each scale. Default: a whole row.")
    options = parser.parse_args(arguments)
    if min(options.tokens, options.window) < 2 or options.group < 0:
        parser.error("--tokens and --window must be 2 or more, and --group 0 or more")
    try:
        text = options.text.read_text(encoding="utf-8")
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    tokens = torch.tensor(tokenizer.encode(text, verbose=False)[: options.tokens])
    if len(tokens) < 2:
        parser.error(f"{options.text} holds fewer than 2 tokens")

    print(f"{options.model}: {len(tokens)} tokens in windows of {options.window}")
    print("weights  perplexity   change  same top token")
    baseline = 0.0
    for quality in measure(options.model, tokens, options.window, options.group):
        baseline = baseline or quality.perplexity
        change = quality.perplexity / baseline - 1
        print(
            f"{quality.quantization:7}  {quality.perplexity:10.3f}  {change:+7.2%}  {quality.same_favourite:14.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
