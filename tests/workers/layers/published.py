"""The checkpoints in stored/, which `write_checkpoints.py` made with each format's own writer."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from outrider.kernels.quantizing import dequantize
from outrider.kernels.reference import ReferenceOps
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.checkpoint.weights import StoredWeights
from outrider.workers.layers.quantization.base import Shard
from outrider.workers.layers.weight_loader import stored_method
from tests.tiny import config_for, edit_json, save_tokenizer

STORED = Path(__file__).parent / "stored"
CPU = torch.device("cpu")


def sketch(matrix):
    """A weighted sum of each row. It is far smaller than the matrix, and one wrong or misplaced code changes it."""
    weights = 1.5 + torch.arange(matrix.shape[1], dtype=torch.float64).square().sin()
    return (matrix.detach().double() @ weights).float()


def sketches_of(folder):
    """The writer's, for each quantized layer."""
    return load_file(folder / "sketches.safetensors")


def copy_of(name, root):
    folder = shutil.copytree(STORED / name, root / name)
    save_tokenizer(folder)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_settings(folder, *removed, **changes):
    settings = {key: value for key, value in config_of(folder)["quantization_config"].items() if key not in removed}
    edit_json(folder / "config.json", quantization_config=settings | changes)


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def edit_tensor(folder, name, edit):
    """`edit` gets None if there is no such tensor, and gives None to remove it."""

    def edited(tensors):
        tensor = edit(tensors.pop(name, None))
        return tensors if tensor is None else tensors | {name: tensor.contiguous()}

    edit_tensors(folder, edited)


def shape_of(folder, layer):
    config = config_of(folder)
    hidden = config["hidden_size"]
    inner = config["moe_intermediate_size" if ".experts." in layer else "intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "gate_proj": inner, "up_proj": inner}
    outputs["lm_head"] = config["vocab_size"]
    inputs = {"o_proj": queries, "down_proj": inner}
    kind = layer.rpartition(".")[2]
    return outputs.get(kind, hidden), inputs.get(kind, hidden)


def reader_of(folder):
    """Gives a function from a layer's name, and perhaps a part of it, to its `Weight`."""
    quant_config = Checkpoint(config_for(folder)).quant_config

    def read(layer, part=None, dim=0):
        weights = StoredWeights([folder / "model.safetensors"], quant_config)
        weights.leave(f"{layer}.bias")
        method = stored_method(weights, layer, ReferenceOps(CPU), torch.float32)
        return method.read(weights, Shard(layer, shape_of(folder, layer), part, dim))

    return read


def matrices_of(folder):
    read = reader_of(folder)
    return {layer: dequantize(read(layer), torch.float32) for layer in sketches_of(folder)}


def save_dequantized(folder, twin):
    """A plain checkpoint with the same values, which transformers can run."""
    shutil.copytree(folder, twin, ignore=shutil.ignore_patterns("quantize_config.json", "hf_quant_config.json"))
    matrices = matrices_of(folder)

    def dequantized(tensors):
        kept = {
            name: tensor
            for name, tensor in tensors.items()
            if name.rpartition(".")[0] not in matrices or name.endswith(".bias")
        }
        return kept | {f"{layer}.weight": matrix.contiguous() for layer, matrix in matrices.items()}

    edit_tensors(twin, dequantized)
    edit_json(twin / "config.json", "quantization_config")
    return twin
