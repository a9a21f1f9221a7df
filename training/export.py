"""Writes a trained head as an EAGLE-3 checkpoint in the layout of the `speculators` package."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..workers.checkpoint.checkpoint import Checkpoint
from ..workers.core.errors import StartupError
from .acceptance import DEPTH
from .head import Head
from .recipe import HeadShape


def require_free(output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise StartupError(f"{output} exists; remove it or pick another --output")


def export_head(head: Head, output_table: Tensor, vocabulary: Tensor, target: Checkpoint, output: Path) -> None:
    """The folder appears whole. A rename cannot replace one that has come to hold files in the meantime."""
    dtype = output_table.dtype
    ids = vocabulary.cpu()
    tensors = {name: tensor.to("cpu", dtype).contiguous() for name, tensor in _folded(head, output_table[vocabulary])}
    if len(ids) < len(output_table):
        tensors |= {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(len(output_table)), ids)}
    config = _config(head.shape, len(ids), target)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as scratch:
        folder = Path(scratch, "head")
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        shutil.copymode(folder / "config.json", folder / "model.safetensors")  # which only its owner could read
        require_free(output)
        folder.rename(output)


@torch.no_grad()
def _folded(head: Head, output_rows: Tensor) -> list[tuple[str, Tensor]]:
    hidden = head.shape.hidden
    layer = "layers.0"
    of_taps = zip(head.fc.weight.split(hidden, 1), head.tap_whitening, strict=True)
    tensors = {
        "fc": torch.cat([part @ whitening.T for part, whitening in of_taps], 1),
        f"{layer}.hidden_norm": head.hidden_norm.weight,
        f"{layer}.self_attn.o_proj": head.o_proj.weight,
        f"{layer}.post_attention_layernorm": head.mlp_norm.weight,
        "norm": head.norm.weight,
        "lm_head": output_rows.float() @ (head.final_colouring.T @ head.readout.weight),
    }
    for name in ("q_proj", "k_proj", "v_proj"):
        of_embedding, of_state = getattr(head, name).weight.split(hidden, 1)
        tensors[f"{layer}.self_attn.{name}"] = torch.cat([of_embedding @ head.embedding_whitening.T, of_state], 1)
    for name in ("gate_proj", "up_proj", "down_proj"):
        tensors[f"{layer}.mlp.{name}"] = getattr(head, name).weight
    for name in (f"{layer}.input_layernorm", *(f"fc_norm.{at}" for at in range(len(head.shape.taps)))):
        tensors[name] = torch.ones(hidden)
    return [(f"{name}.weight", tensor.detach()) for name, tensor in tensors.items()]


def _config(shape: HeadShape, draft_tokens: int, target: Checkpoint) -> dict[str, Any]:
    model = target.model_config
    greedy = {"proposal_type": "greedy", "speculative_tokens": DEPTH, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [greedy],
            "verifier": {"architectures": target.config.get("architectures") or [], "name_or_path": target.pinned_name},
        },
        "draft_vocab_size": draft_tokens,
        "eagle_aux_hidden_state_layer_ids": list(shape.taps),
        "fc_norm": True,
        "norm_before_residual": False,
        "norm_output": True,
        "dtype": model.dtype,
        "tie_word_embeddings": False,
        "transformer_layer_config": {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "vocab_size": model.vocab_size,
            "hidden_size": shape.hidden,
            "intermediate_size": shape.inner,
            "hidden_act": "silu",
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.heads,
            "head_dim": shape.head_dim,
            "rms_norm_eps": shape.norm_eps,
            "max_position_embeddings": model.context_length,
            "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_theta},
            "tie_word_embeddings": False,
        },
    }
