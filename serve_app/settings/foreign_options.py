"""Flags that a `vllm serve` command line may bring and that do nothing here: each gets a notice or a refusal."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Foreign:
    why: str
    refused: bool = False
    harmless: tuple[str, ...] = ()  # values that ask for what happens anyway
    switch: bool = False  # takes no value on a command line

    def matters(self, value: object) -> bool:
        return str(value).lower() not in ("false", "none", *self.harmless)


def for_each(names: str, foreign: Foreign) -> dict[str, Foreign]:
    return dict.fromkeys(names.split(), foreign)


SHORT_FLAGS = {
    "h": "help",
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "pp": "pipeline_parallel_size",
    "q": "quantization",
}

FOREIGN = {
    "pipeline_parallel_size": Foreign("is not supported: use --tensor-parallel-size", refused=True, harmless=("1",)),
    **for_each(
        "data_parallel_size_local data_parallel_address data_parallel_rpc_port data_parallel_backend all2all_backend",
        Foreign("has no effect: Ray places the ranks, and they find each other"),
    ),
    "tool_parser_plugin": Foreign("is not supported: use one of --tool-call-parser's formats", refused=True),
    "override_generation_config": Foreign("is not supported: edit generation_config.json", refused=True),
    "rope_scaling": Foreign("is not supported: pass rope_scaling in --hf-overrides", refused=True),
    "enable_lora": Foreign("has no effect: --lora-modules or --lora-dir is enough", switch=True),
    "max_cpu_loras": Foreign("has no effect: an adapter that is in no slot is read from its folder"),
    **for_each("task runner convert", Foreign("has no effect: one server generates and embeds")),
    **for_each("pooler_config override_pooler_config", Foreign("is not supported: use --pooling", refused=True)),
    "mm_processor_kwargs": Foreign("is not supported: edit preprocessor_config.json", refused=True),
    "allowed_local_media_path": Foreign("is not supported: send data URLs", refused=True),
    "enable_reasoning": Foreign("has no effect: --reasoning-parser is enough", switch=True),
    **for_each(
        "guided_decoding_backend structured_outputs_config",
        Foreign("has no effect: grammars run on llguidance, with the options of each request"),
    ),
    "config_format": Foreign(
        "has no effect: Hugging Face's config.json and safetensors are read", harmless=("auto", "hf")
    ),
    "attention_backend": Foreign("has no effect: Outrider has its own attention kernels"),
    "hf_token": Foreign("would not reach a cluster's nodes: set HF_TOKEN there", refused=True, harmless=("true",)),
    **for_each("allowed_methods allowed_headers", Foreign("has no effect: --allowed-origins may use them all")),
    "limit_mm_per_prompt": Foreign("has no effect: a request may have up to 64 images"),
    "trust_remote_code": Foreign("has no effect: a model's own code is never run", switch=True),
    "seed": Foreign("has no effect: send a seed with the request"),
    **for_each(
        "enable_chunked_prefill enable_prompt_tokens_details",
        Foreign("has no effect: it is always on", switch=True),
    ),
    **for_each(
        "disable_log_requests enable_log_requests disable_log_stats disable_uvicorn_access_log",
        Foreign("has no effect: use --log-level", switch=True),
    ),
    "uvicorn_log_level": Foreign("has no effect: use --log-level"),
    "disable_custom_all_reduce": Foreign("has no effect", switch=True),
    **for_each(
        "swap_space scheduling_policy distributed_executor_backend tokenizer_mode compilation_config",
        Foreign("has no effect"),
    ),
}

FOREIGN_SPECULATION = {
    **for_each("prompt_lookup_max prompt_lookup_min", Foreign("has no effect: lookup weighs matches of every length")),
    "draft_tensor_parallel_size": Foreign("has no effect: the drafter is split as the model is"),
    "enable_adaptive_verification": Foreign("has no effect: every step verifies as many drafts as pay"),
    "disable_by_batch_size": Foreign("has no effect: drafts stop by themselves under load"),
    "max_model_len": Foreign("has no effect: a draft model drafts as far as its own context goes"),
}
