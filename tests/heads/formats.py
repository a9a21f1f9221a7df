"""Tiny random targets with random heads, saved in every published format, each with its reference."""

import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.heads.blocks import Block, write_block
from tests.heads.layouts import DETAILS, SIZES, write_eagle, write_eagle3, write_mtp
from tests.heads.references import DraftModel, Eagle, Eagle3, Head, Mtp, QwenMtp
from tests.tiny import VOCAB, redraw, save_model, save_tokenizer

BIN = "pytorch_model.bin"
REDUCED = sorted(random.Random(0).sample(range(VOCAB), 100))
SPECULATORS = {"layout": "speculators"}
SLIDING = "sliding_attention"
BLOCK_KINDS = {
    "dflash-z-lab": ("block", {"layout": "z-lab"}),
    "dflash-deepspec": ("block", {"layout": "deepspec", "from_anchor": True, "taps": (0, 2), "window": None}),
    "dflash-speculators": ("block", {"vocabulary": REDUCED}),
    "jetspec": ("block", {"layout": "jetspec", "causal": True}),
    "dflash2-z-lab": ("block", {"layout": "z-lab", "kind": "dflash2", "causal": False}),
    "dflash2-speculators": ("block", {"kind": "dflash2", "causal": False}),
    "dspark-deepspec": ("block", {"layout": "deepspec", "kind": "vanilla", "from_anchor": True, "window": None}),
    "dspark-speculators": ("block", {"kind": "vanilla", "from_anchor": True}),
    "dspark-gated-speculators": ("block", {"kind": "gated", "from_anchor": True, "vocabulary": REDUCED}),
    "dspark-rnn-speculators": ("block", {"kind": "rnn"}),
}
KINDS = {
    "eagle-bias-bin": ("eagle", {"file": BIN}),
    "eagle-no-bias": ("eagle", {"bias": False}),
    "eagle-qwen2": ("eagle", {"family": "Qwen2"}),
    "eagle-speculators": ("eagle", SPECULATORS | {"bias": False}),
    "eagle-speculators-bias": ("eagle", SPECULATORS),
    "eagle3-original-bin": ("eagle3", {"layout": "original", "file": BIN, "vocabulary": REDUCED}),
    "eagle3-specforge-full-vocabulary": ("eagle3", {"own_embedding": True}),
    "eagle3-specforge-taps": ("eagle3", {"taps": (1, 3, 7), "vocabulary": REDUCED, "family": "Qwen3"}),
    "eagle3-specforge-other-attention": (
        "eagle3",
        {"block": {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32}},
    ),
    "eagle3-specforge-norm-before-fc": ("eagle3", {"norm_before_fc": True}),
    "eagle3-specforge-fc-norm-and-output": ("eagle3", {"fc_norm": True, "norm_output": True}),
    "eagle3-speculators": (
        "eagle3",
        SPECULATORS | {"vocabulary": REDUCED, "own_embedding": True, "norm_before_residual": True},
    ),
    "eagle3-speculators-taps": ("eagle3", SPECULATORS | {"taps": (1, 3, 7)}),
    "eagle3-speculators-four-taps": ("eagle3", SPECULATORS | {"taps": (0, 2, 3, 6)}),
    "eagle3-speculators-qwen3": ("eagle3", SPECULATORS | {"family": "Qwen3", "block": {"model_type": "qwen3"}}),
    "eagle3-speculators-norm-before-fc": ("eagle3", SPECULATORS | {"norm_before_fc": True}),
    "eagle3-speculators-fc-norm": ("eagle3", SPECULATORS | {"fc_norm": True}),
    "eagle3-speculators-norm-output": ("eagle3", SPECULATORS | {"norm_output": True, "norm_before_residual": True}),
    "eagle3-speculators-window": ("eagle3", SPECULATORS | {"block": {"layer_types": [SLIDING], "sliding_window": 7}}),
    "eagle3-speculators-narrow": (
        "eagle3",
        SPECULATORS | {"block": {"hidden_size": 36}, "own_embedding": True, "fc_norm": True},
    ),
    "eagle3-deepspec": (
        "eagle3",
        {"layout": "deepspec", "taps": (1, 2, 4, 5, 7), "own_embedding": True, "block": {"model_type": "qwen3"}},
    ),
    "glm-1": ("glm", {}),
    "glm-3": ("glm", {"modules": 3, "use_qk_norm": True}),
    "mimo-1": ("mimo", {}),
    "mimo-2": ("mimo", {"modules": 2}),
    "qwen3.5": ("qwen3_5", {}),
    "qwen3.5-stacked-experts": ("qwen3_5_moe", {}),
}


@dataclass(frozen=True)
class Drafter:
    target: Path
    head: Path | None  # MTP modules are in the target's checkpoint
    reference: Head | DraftModel  # its `target` is transformers' model of the target

    def logits(self, tokens, path):
        """Row d scores the token after `tokens + path[:d]`, given the target's states for all `tokens` but the last."""
        return self.reference.logits(tokens, path)


def save_drafter(kind, folder, /, **options):
    hybrids = {"qwen3_5": partial(_qwen, "Qwen3_5Text"), "qwen3_5_moe": partial(_qwen, "Qwen3_5MoeText")}
    return {"eagle": _eagle, "eagle3": _eagle3, "glm": _glm, "mimo": _mimo, "block": _block, **hybrids}[kind](
        Path(folder), **options
    )


def block_config(target, **changes):
    """Unlike the target's where real heads are too, so that a loader that reads the wrong config is caught."""
    shared = {key: getattr(target.config, key) for key in (*SIZES, *DETAILS, "head_dim")}
    own = {"model_type": "llama", "num_hidden_layers": 1, "intermediate_size": 112, "rms_norm_eps": 1e-5}
    own["rope_parameters"] = {"rope_type": "default", "rope_theta": 500.0}
    return transformers.AutoConfig.for_model(**shared | own | changes, attn_implementation="sdpa")


def _eagle(folder, family="Llama", bias=True, **layout):
    # The authors' code has no head_dim: it divides the hidden size.
    target = _target(folder, family, hidden_size=64, num_attention_heads=4)
    head = _randomised(Eagle(target, block_config(target, model_type=family.lower()), bias))
    write_eagle(head, folder / "head", **layout)
    return Drafter(folder / "target", folder / "head", head)


def _eagle3(folder, family="Llama", block=None, layout="specforge", file="model.safetensors", **options):
    target = _target(folder, family, num_hidden_layers=8)  # the default taps are 2, 4 and 5
    head = _randomised(Eagle3(target, block_config(target, **block or {}), **options))
    write_eagle3(head, folder / "head", layout, file, name_taps="taps" in options)
    return Drafter(folder / "target", folder / "head", head)


def _block(folder, layout="speculators", window=7, family="Llama", **options):
    target = _target(folder, family, **{} if "Text" in family else {"num_hidden_layers": 3})
    layers = {"num_hidden_layers": 2, "layer_types": [SLIDING if window else "full_attention", "full_attention"]}
    config = block_config(target, model_type="qwen3", sliding_window=window, use_sliding_window=True, **layers)
    head = _randomised(Block(target, config, **options))
    write_block(head, folder / "head", layout)
    return Drafter(folder / "target", folder / "head", head)


def _glm(folder, modules=1, **overrides):
    target = _target(folder, "Glm4Moe", **{"attention_bias": True, "routed_scaling_factor": 2.5} | overrides)
    return _mtp(folder, target, modules)


def _mimo(folder, modules=1, **overrides):
    return _mtp(folder, _target(folder, "Qwen2", **overrides), modules)


def _qwen(family, folder, **overrides):
    head, file = QwenMtp(_target(folder, family, **overrides)).eval(), folder / "target" / "model.safetensors"
    redraw(head)
    save_file(load_file(file) | head.state_dict(prefix="mtp."), file, {"format": "pt"})
    return Drafter(folder / "target", None, head)


def _mtp(folder, target, modules):
    head = _randomised(Mtp(target, modules))
    write_mtp(head, folder / "target")
    return Drafter(folder / "target", None, head)


def _target(folder, family, **overrides):
    target = save_model(folder / "target", family, **overrides)
    save_tokenizer(folder / "target")
    return target


def _randomised(head):
    generator = torch.Generator().manual_seed(1)
    for name, tensor in head.state_dict().items():
        tensor.normal_(1.0 if "norm" in name else 0.0, 0.2, generator=generator)
    return head.eval()
