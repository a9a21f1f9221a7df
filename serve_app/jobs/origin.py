"""What a batch's answers depend on, besides its lines. The hardware and the batching are no part of it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ...workers.checkpoint.checkpoint import Checkpoint
from ...workers.checkpoint.fingerprint import digest_of, model_facts, weights_digest
from ...workers.core.config import EngineConfig, SpeculativeConfig
from ..generation.adapters import given_adapters
from ..settings.options import ServerConfig


def settings_facts(config: ServerConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    """By the names that an error shows. They take no weights, which a cluster's driver may lack."""
    engine = config.engine
    facts = model_facts(engine, checkpoint)
    if engine.kv_cache_dtype != "auto":
        facts["--kv-cache-dtype"] = engine.kv_cache_dtype
    facts["--generation-config"] = engine.generation_config
    facts["--max-model-len"] = checkpoint.max_model_len  # a reply is cut to it
    facts["--chat-template"] = config.chat_template and digest_of(config.chat_template)
    facts["--reasoning-parser"] = config.reasoning_parser
    facts["--tool-call-parser"] = config.tool_call_parser
    facts["--default-chat-template-kwargs"] = config.default_chat_template_kwargs
    facts["--system-prompts"] = digest_of(repr(sorted(config.tasks.items()))) if config.tasks else None
    for name, adapter in given_adapters(engine, checkpoint.model_config).items():
        facts[f"the adapter {name!r}"] = digest_of(adapter.digest)
    for name, value in _inexact_settings(engine.speculative_config).items():
        facts[f"speculative_config.{name}"] = value
    return facts


def weights_facts(config: EngineConfig) -> dict[str, Any]:
    """Downloads a hub model, so it is for the process that will load it."""
    if config.load_format == "dummy":
        return {"the model's weights": "dummy"}
    checkpoint = Checkpoint(config)
    facts = {"the model's weights": weights_digest(checkpoint)}
    if checkpoint.drafter and config.speculative_config.acceptance != "exact":
        facts["the drafter's weights"] = weights_digest(checkpoint.drafter, allow_pickle=True)
    return facts


def _inexact_settings(speculation: SpeculativeConfig) -> Mapping[str, Any]:
    """Under any rule but the exact one, what is drafted decides what is answered."""
    if speculation.acceptance == "exact":
        return {"acceptance": "exact"}
    return {name: value for name, value in asdict(speculation).items() if name not in ("model", "revision")}
