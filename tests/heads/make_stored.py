"""Writes stored.safetensors: the logits of the `speculators` package's own block drafters, with our tests' weights.

It needs that package, which cannot be installed beside Outrider: `python -m tests.heads.make_stored`.
"""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.heads.blocks import speculators_settings
from tests.heads.formats import BLOCK_KINDS, save_drafter
from tests.tiny import random_prompt

STORED = Path(__file__).with_name("stored.safetensors")
NAMES = [name for name in BLOCK_KINDS if name.endswith("speculators")]
TEXT, ANCHOR = random_prompt(30), 19


@torch.no_grad()
def their_logits(ours):
    from speculators.models import dflash, dflash2, dspark

    settings = speculators_settings(ours)
    kinds = {"dflash": dflash.DFlashDraftModel, "dflash2": dflash2.DFlash2DraftModel, "dspark": dspark.DSparkDraftModel}
    kind = kinds[settings["speculators_model_type"]]
    config = kind.config_class(**settings)
    config.transformer_layer_config._attn_implementation = "eager"
    model = kind(config).eval()
    shared = {
        "embed_tokens.weight": ours.target.model.embed_tokens.weight,
        "lm_head.weight": ours.target.lm_head.weight,
    }
    assert not model.load_state_dict(shared | ours.state_dict(), strict=False).unexpected_keys
    tokens, first = torch.tensor([TEXT]), 0 if ours.from_anchor else 1
    features, is_anchor = ours.features(tokens)[None], torch.arange(len(TEXT))[None] == ANCHOR
    unused = torch.zeros(1, len(TEXT), ours.config.hidden_size)
    states, logits, *_ = model._backbone_forward(features, tokens, is_anchor, unused, 0 * tokens, max_anchors=1)
    parents = tokens[:, ANCHOR : ANCHOR + ours.size]
    states, logits, parents = states[:, first:], logits[:, first:], parents[:, : ours.size - first]
    if ours.kind == "dflash2":
        logits = torch.full_like(logits, -torch.inf).scatter(
            2, *model.candidate_selector.select(logits, states, parents)
        )
    elif ours.kind != "dflash":
        logits = logits + model.markov_head.block_bias(prev_token_ids=parents, hidden_states=states)
    return logits[0].contiguous()


if __name__ == "__main__":
    found = {}
    for name in NAMES:
        with tempfile.TemporaryDirectory() as folder:
            found[name] = their_logits(save_drafter("block", folder, **BLOCK_KINDS[name][1]).reference)
    save_file(found, STORED)
