"""Writes the reference heads with the file names, tensor names and config keys that their producers use."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.tiny import edit_json

SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
DETAILS = ("model_type", "hidden_act", "rms_norm_eps", "max_position_embeddings", "bos_token_id", "eos_token_id")
GLM_NAMES = {"token_norm": "enorm", "state_norm": "hnorm", "join": "eh_proj", "last_norm": "shared_head.norm"}
MIMO_NAMES = {
    "token_norm": "token_layernorm",
    "state_norm": "hidden_layernorm",
    "join": "input_proj",
    "last_norm": "final_layernorm",
}


def write_eagle(head, folder, layout="original", file="model.safetensors"):
    bias = head.fc.bias is not None
    if layout == "speculators":  # as of its release 0.3; later ones have no EAGLE 1
        config = _speculators_config(head, "eagle") | {
            "architectures": ["EagleSpeculator", "LlamaDecoderLayer"],
            "transformer_layer_architecture": "LlamaDecoderLayer",
            "fusion_bias": bias,
            "layernorms": False,
        }
        tensors = _renamed(head, {"fc": "fusion_fc", "block": "transformer"})
    else:
        config = _flat_config(head.config) | ({} if bias else {"bias": False})
        if head.config.model_type == "qwen2":
            config |= {"architectures": ["Qwen2ForCausalLM"], "qkv_bias": True}
        tensors = _renamed(head, {"block": "layers.0"})
        tensors["embed_tokens.weight"] = head.target.model.embed_tokens.weight
    _write(folder, file, config, tensors)


def write_eagle3(head, folder, layout="specforge", file="model.safetensors", name_taps=False):
    size, vocabulary = head.config.vocab_size, head.vocabulary
    tensors = _renamed(head, {"block": "layers.0" if layout in ("speculators", "deepspec") else "midlayer"})
    if layout == "deepspec":
        own = {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [tap - 1 for tap in head.taps]}
        _write(folder, file, head.config.to_diff_dict() | own, tensors)
        return
    if layout != "speculators" or len(vocabulary) < size:
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))
        tensors["t2d"] = torch.isin(torch.arange(size), vocabulary)
    flags = {
        "norm_before_residual": head.norm_before_residual,
        "norm_before_fc": "input_norm.weight" in tensors,
        "fc_norm": "fc_norm.0.weight" in tensors,
        "norm_output": head.norm_output,
    }
    if layout == "speculators":
        config = _speculators_config(head, "eagle3") | flags
        config["architectures"] = ["Eagle3DraftModel"]
        config["eagle_aux_hidden_state_layer_ids"] = list(head.taps) if name_taps else None
        config |= {"target_hidden_size": head.target.config.hidden_size, "embed_requires_grad": False}
    else:
        config, nested = _flat_config(head.config), {}
        if layout == "specforge":
            config["architectures"] = ["LlamaForCausalLMEagle3"]
        if name_taps:  # here an id names the layer whose output is read
            nested = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in head.taps], "use_aux_hidden_state": True}
        if flags.pop("norm_before_fc"):
            nested["norm_before_fc"] = True
        config |= {key: value for key, value in (flags | {"eagle_config": nested}).items() if value}
    _write(folder, file, config | {"draft_vocab_size": len(vocabulary)}, tensors)


def write_mtp(head, folder):
    """Adds the modules to the target's checkpoint, which must be in `folder` already."""
    target, tensors = head.target, load_file(folder / "model.safetensors")
    for index, stage in enumerate(head.stages):
        if head.mimo:
            prefix, own = f"model.mtp_layers.{index}.", _renamed(stage, MIMO_NAMES)
        else:
            prefix, own = f"model.layers.{target.config.num_hidden_layers + index}.", _renamed(stage, GLM_NAMES)
            own["embed_tokens.weight"] = target.model.embed_tokens.weight
            own["shared_head.head.weight"] = target.lm_head.weight
            fused = zip(own.pop("block.mlp.experts.gate_up_proj"), own.pop("block.mlp.experts.down_proj"), strict=True)
            for expert, (gate_up, down) in enumerate(fused):
                for name, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                    own[f"mlp.experts.{expert}.{name}_proj.weight"] = weight
        tensors |= {prefix + name.removeprefix("block."): tensor for name, tensor in own.items()}
    _write_tensors(folder / "model.safetensors", tensors)
    if head.mimo:
        config = _flat_config(target.config) | {
            "architectures": ["MiMoForCausalLM"],
            "model_type": "mimo",
            # The real folder has these modules. No loader should run them, so this one does not.
            "auto_map": {
                "AutoConfig": "configuration_mimo.MiMoConfig",
                "AutoModel": "modeling_mimo.MiMoModel",
                "AutoModelForCausalLM": "modeling_mimo.MiMoForCausalLM",
            },
            "attention_bias": True,  # though o_proj has none
            "head_dim": target.config.head_dim,
            "max_window_layers": target.config.num_hidden_layers,
            "sliding_window": target.config.max_position_embeddings,
            "use_sliding_window": False,
            "use_mrope": False,
        }
        (folder / "config.json").write_text(json.dumps(config))
    edit_json(folder / "config.json", "num_mtp_layers", num_nextn_predict_layers=head.count)


def _flat_config(config):
    """In the spelling of transformers 4, which wrote most published heads."""
    flat = {key: getattr(config, key) for key in (*SIZES, *DETAILS, "num_hidden_layers")}
    if config.head_dim * config.num_attention_heads != config.hidden_size:
        flat["head_dim"] = config.head_dim
    return flat | {
        "architectures": ["LlamaForCausalLM"],
        "rope_theta": config.rope_parameters["rope_theta"],
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        "use_cache": True,
    }


def _speculators_config(head, algorithm):
    greedy = {"proposal_type": "greedy", "speculative_tokens": 3, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    return {
        "speculators_model_type": algorithm,
        "speculators_version": "0.3.0" if algorithm == "eagle" else "0.9.0",
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [greedy],
            "verifier": {"architectures": [type(head.target).__name__], "name_or_path": "tiny/target"},
        },
        "transformer_layer_config": head.config.to_diff_dict(),
        "dtype": "float32",
    }


def _renamed(module, names):
    parts = ((name.partition("."), tensor) for name, tensor in module.state_dict().items())
    return {f"{names.get(first, first)}.{rest}": tensor for (first, _, rest), tensor in parts}


def _write(folder, file, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_tensors(folder / file, tensors)


def _write_tensors(path, tensors):
    tensors = {name: tensor.detach().clone() for name, tensor in tensors.items()}  # safetensors refuses shared memory
    if path.suffix == ".bin":
        torch.save(tensors, path)
    else:
        save_file(tensors, path, metadata={"format": "pt"})
