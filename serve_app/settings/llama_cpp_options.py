"""Flags that a `llama-server` command line may bring: each is read as one of ours, or gets a notice or a refusal."""

from .foreign_options import Foreign, for_each

_SAME_AS = {
    **dict.fromkeys(("m", "hf", "hfr", "hf_repo"), "model"),
    **dict.fromkeys(("c", "ctx_size"), "max_model_len"),
    **dict.fromkeys(("t", "threads"), "cpu_threads"),
    **dict.fromkeys(("np", "parallel"), "max_num_seqs"),
    **dict.fromkeys(("a", "alias"), "served_model_name"),
    **dict.fromkeys(("ub", "ubatch_size"), "max_num_batched_tokens"),
    "chat_template_file": "chat_template",
    "chat_template_kwargs": "default_chat_template_kwargs",
}
_GPU_LAYERS = ("ngl", "gpu_layers", "n_gpu_layers")
_AUTOMATIC = ("0", "-1")

LLAMA_CPP = {
    **for_each(
        " ".join(_GPU_LAYERS),
        Foreign("has no effect: all layers go to a GPU if there is one, and none with --device cpu"),
    ),
    **for_each("hff hf_file", Foreign("is not supported: name the model as REPO:FILE.gguf", refused=True)),
    **for_each(
        "md model_draft hfd hf_repo_draft",
        Foreign("is not supported: use --speculative-config.model", refused=True),
    ),
    **for_each(
        "draft draft_max draft_n draft_min draft_p_min ngld spec_type",
        Foreign("has no effect: speculation is on, and sizes its own drafts; see --speculative-config"),
    ),
    **for_each(
        "ctk ctv cache_type_k cache_type_v",
        Foreign("is not supported: use --kv-cache-dtype", refused=True, harmless=("f16", "bf16")),
    ),
    **for_each("sm split_mode ts tensor_split", Foreign("is not supported: use --tensor-parallel-size", refused=True)),
    **for_each(
        "temp repeat_penalty n n_predict",
        Foreign("is not supported: send it with the request", refused=True, harmless=("-1",)),
    ),
    **for_each("b batch_size", Foreign("has no effect: --max-num-batched-tokens sizes a step")),
    **for_each("tb threads_batch", Foreign("has no effect: --cpu-threads covers prompts too")),
    **for_each("fa flash_attn", Foreign("has no effect: Outrider has its own attention kernels")),
    **for_each("mlock mmap", Foreign("has no effect: the weights are repacked into memory", switch=True)),
    **for_each(
        "jinja cb cont_batching metrics embedding embeddings", Foreign("has no effect: it is always on", switch=True)
    ),
    "lora": Foreign("is not supported: give a PEFT adapter to --lora-modules", refused=True),
    "mmproj": Foreign("is not supported: for images, serve the model's safetensors", refused=True),
}


def is_alias(name: str) -> bool:
    return name in _SAME_AS or name in _GPU_LAYERS


def as_ours(name: str, value: str) -> tuple[str, str | None]:
    """The setting that an alias stands for, and its value. None leaves it at its default."""
    if name in _GPU_LAYERS:
        return ("device", "cpu") if value == "0" else (name, value)
    ours = _SAME_AS[name]
    is_count = ours.startswith(("max_", "cpu_"))
    return ours, None if is_count and value in _AUTOMATIC else value
