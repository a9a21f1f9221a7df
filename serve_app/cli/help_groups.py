"""How `--help` shows the settings: in which group, and what it calls each one's value."""

from typing import Literal, get_args, get_origin

from ..settings.options import SETTINGS

# A value that has no name here is a switch, a choice or a count.
_GROUPS = {
    "Model": "revision:REF tokenizer:MODEL download_dir:FOLDER load_format hf_overrides:JSON generation_config "
    "max_model_len:TOKENS dtype quantization:FORMAT pooling",
    "Speculation": "speculative_config:JSON deterministic",
    "Network and keys": "host:ADDRESS port:PORT api_key:KEY admin_key:KEY allow_unauthenticated allowed_origins:ORIGIN "
    "allowed_media_domains:HOST ssl_keyfile:FILE ssl_certfile:FILE ssl_ca_certs:FILE root_path:PATH",
    "Chat and tools": "served_model_name:NAME chat_template:TEMPLATE default_chat_template_kwargs:JSON "
    "system_prompts:FILE reasoning_parser:NAME tool_call_parser:NAME enable_auto_tool_choice",
    "Memory and batching": "gpu_memory_utilization:FRACTION kv_cache_tokens:TOKENS kv_cache_dtype:TYPE "
    "block_size:TOKENS enable_prefix_caching max_num_seqs max_num_batched_tokens:TOKENS max_num_queued_reqs",
    "Devices": "device cpu_threads tensor_parallel_size data_parallel_size enable_expert_parallel enforce_eager "
    "async_scheduling",
    "LoRA adapters": "lora_modules:NAME=FOLDER lora_dir:FOLDER max_loras max_lora_rank",
    "Cluster and scaling": "ray_address:ADDRESS num_replicas min_replicas max_replicas target_ongoing_requests "
    "upscale_delay:SECONDS downscale_delay:SECONDS num_ingress_replicas",
    "Prefill replicas": "prefill_replicas max_prefill_replicas prefill_tensor_parallel_size pd_entrance "
    "pd_min_prompt_tokens:TOKENS pd_timeout:SECONDS",
    "Logs and timeouts": "log_level drain_timeout:SECONDS stall_timeout:SECONDS resume_timeout:SECONDS "
    "placement_timeout:SECONDS",
}
GROUPS = {title: [entry.partition(":")[0] for entry in entries.split()] for title, entries in _GROUPS.items()}
_VALUE_NAMES = dict(entry.split(":") for entries in _GROUPS.values() for entry in entries.split() if ":" in entry)


def value_name(name: str) -> str:
    kind = SETTINGS[name].type
    if name not in _VALUE_NAMES:
        return f"{{{','.join(get_args(kind))}}}" if get_origin(kind) is Literal else "N"
    return _VALUE_NAMES[name] + ("..." if kind == tuple[str, ...] else "")
