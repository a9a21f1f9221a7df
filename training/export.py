"""Writes a trained head in the layout of the `speculators` package."""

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
from .block_head import BlockHead
from .head import Head
from .recipe import HeadShape


def require_free(output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise StartupError(f"{output} exists; remove it or pick another --output")


def export_head(
    head: Head | BlockHead, output_table: Tensor, vocabulary: Tensor, target: Checkpoint, output: Path
) -> None:
    """The folder appears whole. A rename cannot replace one that has come to hold files in the meantime."""
    dtype = output_table.dtype
    ids = vocabulary.cpu()
    output_rows = output_table[vocabulary]
    taps = list(head.shape.taps)
    if isinstance(head, BlockHead):
        folded = _folded_block(head, output_rows)
        block = {"block_size": head.shape.block_size, "mask_token_id": head.mask_token_id}
        config = _config("dflash", head.shape, len(ids), target) | block | {"aux_hidden_state_layer_ids": taps}
    else:
        folded = _folded(head, output_rows)
        norms = {"fc_norm": True, "norm_before_residual": False, "norm_output": True}
        config = _config("eagle3", head.shape, len(ids), target) | norms | {"eagle_aux_hidden_state_layer_ids": taps}
    tensors = {name: tensor.to("cpu", dtype).contiguous() for name, tensor in folded}
    if len(ids) < len(output_table):
        tensors |= {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(len(output_table)), ids)}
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


@torch.no_grad()
def _folded_block(head: BlockHead, output_rows: Tensor) -> list[tuple[str, Tensor]]:
    tensors = {name: parameter.detach() for name, parameter in head.named_parameters()}
    tensors["fc.weight"] = head.fc.weight / head.tap_sizes
    tensors["norm.weight"] = head.norm.weight * head.final_colouring.diag()
    return [*tensors.items(), ("lm_head.weight", output_rows)]


def _config(method: str, shape: HeadShape, draft_tokens: int, target: Checkpoint) -> dict[str, Any]:
    model = target.model_config
    depth = shape.block_size - 1 if shape.block_size else DEPTH
    greedy = {"proposal_type": "greedy", "speculative_tokens": depth, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    return {
        "architectures": ["DFlashDraftModel" if shape.block_size else "Eagle3DraftModel"],
        "speculators_model_type": method,
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": method,
            "default_proposal_method": "greedy",
            "proposal_methods": [greedy],
            "verifier": {"architectures": target.config.get("architectures") or [], "name_or_path": target.pinned_name},
        },
        "draft_vocab_size": draft_tokens,
        "dtype": model.dtype,
        "tie_word_embeddings": False,
        "transformer_layer_config": {
            "model_type": "qwen3" if shape.block_size else "llama",
            "num_hidden_layers": shape.layers,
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
