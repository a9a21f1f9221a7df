"""Writes the files in `stored/`: tiny models through llama.cpp's own converter, and transformers' logits for each.

Run `python -m tests.workers.gguf.convert_families LLAMA_CPP_FOLDER`.
"""

import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.tiny import GEMMA4_EXPERTS, GEMMA4_SHARING, edit_json, save_model, save_tokenizer
from tests.workers.models.test_decoder import LONG_ROPE, YARN, their_logits

STORED = Path(__file__).parent / "stored"
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 40, "tie_word_embeddings": True}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0, **YARN}
MAMBA = {"head_dim": 8, "mamba_n_heads": 4, "layer_types": ["mamba", "attention", "mamba"]}
NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 8, "num_hidden_layers": 3}
# What the format has no key for is as in the published models.
MODELS = {
    "gemma3": (
        "Gemma3Text",
        {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4_shared": ("Gemma4Text", GEMMA4_SHARING | {"use_double_wide_mlp": True}),
    "gemma4_experts": ("Gemma4Text", GEMMA4_EXPERTS),
    "gpt_oss": ("GptOss", {"swiglu_limit": 7.0}),
    "phi3": ("Phi3", {"rope_parameters": LONG_ROPE}),
    "olmo3": ("Olmo3", {"rope_scaling": {"rope_type": "yarn", **YARN}}),
    "ministral3": ("Ministral3", {"rope_parameters": YARN_ROPE | {"llama_4_scaling_beta": 0.3}}),
    "granite": ("Granite", {"head_dim": 8}),
    "granite_moe": ("GraniteMoe", {}),
    "granite_hybrid": ("GraniteMoeHybrid", MAMBA),
    "granite_hybrid_dense": ("GraniteMoeHybrid", MAMBA | {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "nemotron": ("NemotronH", NEMOTRON | {"hybrid_override_pattern": "M*-"}),
    "nemotron_moe": ("NemotronH", NEMOTRON | {"hybrid_override_pattern": "M*E", "moe_latent_size": 24}),
    "lfm2": ("Lfm2", {}),
    "lfm2_moe": ("Lfm2Moe", {"routed_scaling_factor": 1.0}),
    "deepseek": ("DeepseekV3", {"num_key_value_heads": 4, "rope_parameters": YARN_ROPE}),
    "glm_flash": ("Glm4MoeLite", {"num_key_value_heads": 4}),
}


def save_as_published(folder, family, overrides):
    save_model(folder, family, torch.bfloat16, **SIZES | overrides)
    save_tokenizer(folder, special=["<a>", "<b>"])
    logits = their_logits(folder)[-4:]
    older = {key: overrides[key] for key in ("layer_types", "hybrid_override_pattern") if overrides.get(key)}
    edit_json(folder / "config.json", first_k_dense_replace=1, **older)
    if "-" in older.get("hybrid_override_pattern", ""):  # the converter would take transformers' defaults for experts
        edit_json(
            folder / "config.json", "num_experts_per_tok", "layers_block_type", model_type="", num_hidden_layers=3
        )
    return logits


def main(llama_cpp):
    sys.path[:0] = [f"{llama_cpp}/gguf-py", llama_cpp]
    import conversion
    import convert_hf_to_gguf

    conversion.load_all_models()
    for writer in conversion.ModelBase._model_classes[conversion.ModelType.TEXT].values():  # they know only real ones
        writer.set_vocab = lambda model: model.gguf_writer.add_tokenizer_model("none")
    logits = {}
    STORED.mkdir(exist_ok=True)
    for name, (family, overrides) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            logits[name] = save_as_published(Path(folder), family, overrides)
            sys.argv = ["", folder, "--outtype", "bf16", "--model-name", name, "--outfile", f"{STORED / name}.gguf"]
            convert_hf_to_gguf.main()
    save_file({name: rows.contiguous() for name, rows in logits.items()}, STORED / "logits.safetensors")


if __name__ == "__main__":
    main(sys.argv[1])
