"""A model to serve: its settings, its tokenizer and its files. Weights are fetched last, once the rest is usable."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..core.config import EngineConfig
from ..core.errors import StartupError
from ..core.input_processor import GenerationDefaults
from .files import ModelFiles, read_json
from .generation_config import generation_defaults, generation_notices
from .registry import find_family, read_model_config
from .repository import Repository
from .tokenizer_files import fetch_tokenizer, open_tokenizer
from .vision_families import UNNESTED_TOWERS, split_config
from .vocabulary import Vocabulary, read_vocabulary

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# Beside a vision tower, or in a model that was saved without its head, the decoder's tensors have other names.
_RENAMED = re.compile(
    r"^model\.(?:text|language)_model\.|^language_model\.model\.|^backbone\.|^(?=layers\.|embed_tokens\.|norm\.)"
)
_SPELLINGS = {
    "vision_tower.vision_model.": "vision_tower.",
    **{f"model.{tower}": tower for tower in UNNESTED_TOWERS},
    "block_sparse_moe.input_linear.": "block_sparse_moe.experts.gate_up_proj.",
    "block_sparse_moe.output_linear.": "block_sparse_moe.experts.down_proj.",
}
_BROKEN_PROMISES = {
    "rejection": "replies keep the model's distribution, but a seed no longer fixes their tokens",
    "threshold": "replies no longer follow the model's distribution",
    "simulated": "replies are meaningless and speeds are simulated",
}


class Checkpoint(ModelFiles):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config.model, config.revision, config.download_dir)
        try:
            hf_config, self.vision = split_config(_override(self.config, config.hf_overrides or {}))
            self.family = find_family(hf_config)
            if self._is_embedding_model_with_no_head():
                hf_config = hf_config | {"architectures": [self.family.architecture.replace("ForCausalLM", "Model")]}
            self.model_config = read_model_config(hf_config)
            self.quant_config = self._quant_config_of(hf_config)
        except (TypeError, AttributeError, KeyError, ZeroDivisionError) as error:
            raise StartupError(f"{self.folder / 'config.json'} has a value of the wrong kind: {error}") from None
        if config.quantization != config.rounding and self.quant_config is None:
            raise StartupError(
                f"quantization is {config.quantization}, but the checkpoint is not quantized; int4 can round it"
            )
        self.layout = self.model_config.fit(config.layout)
        if self.model_config.is_foreign and config.adapter_slots:
            raise StartupError("a model that runs through transformers takes no LoRA adapters")
        if config.enable_expert_parallel and not self.layout.expert_parallel:
            self.notices.append("enable_expert_parallel has no effect: the model has no experts")
        context = self.model_config.context_length
        self.max_model_len = config.max_model_len or context
        if self.max_model_len > context:
            raise StartupError(f"max_model_len is {self.max_model_len}, but the model's context is {context} tokens")

        generation_file = self._file("generation_config.json")
        generation = read_json(generation_file) if generation_file else {}
        if config.generation_config == "vllm":
            generation = {"eos_token_id": generation.get("eos_token_id")}
        self._defaults = generation_defaults(generation, hf_config, self.model_config.vocab_size)
        self.notices += generation_notices(generation, self.max_model_len)
        tokenizer = self._find_tokenizer(config)
        self.tokenizer_folder = tokenizer.folder
        self.pinned_tokenizer = config.tokenizer and tokenizer.pinned_name  # the setting, for any process
        if "vision_config" in self.config and not self.vision:
            self.notices.append("this family is served for text alone: its images are not supported")
        if self.vision:
            self._file("chat_template.json")
            processor_files = [self._file(name) for name in _PROCESSOR_FILES]
            if not any(processor_files):  # as in many fine-tunes on text
                self.notices.append(f"the checkpoint has no {_PROCESSOR_FILES[0]}, so it is served without images")
                self.vision = None

        speculation = config.speculative_config
        self.drafter = None
        if speculation.model:
            self.drafter = ModelFiles(speculation.model, speculation.revision, config.download_dir)
        if speculation.acceptance != "exact":
            self.notices.append(f"with {speculation.acceptance} acceptance, {_BROKEN_PROMISES[speculation.acceptance]}")

    def tensor_name(self, stored: str) -> str:
        if self.model_config.is_foreign:
            return self._foreign_name(stored)
        name = _RENAMED.sub("model.", stored).removeprefix("language_model.")
        for spelling, ours in _SPELLINGS.items():
            name = name.replace(spelling, ours)
        return name

    @cached_property
    def _foreign_name(self) -> Callable[[str], str]:
        return self.family.model_class().renamer_for(self.model_config)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self.tokenizer_folder, self.model_config.vocab_size)

    @property
    def token_bytes(self) -> list[bytes]:
        return self.vocabulary.token_bytes

    @cached_property
    def defaults(self) -> GenerationDefaults:
        """A chat fine-tune often names the end of its turns only in its tokenizer, and keeps its base's configs."""
        return replace(self._defaults, eos_token_ids=self._defaults.eos_token_ids | self.vocabulary.eos_token_ids)

    @property
    def undivided_tokens(self) -> int:
        """The most tokens of an image that look ahead, and so must be in one step. 0 if none do."""
        if not (self.vision and any(attention.looks_ahead for attention in self.model_config.attentions)):
            return 0
        if self.vision.model_type == "gemma3":
            return self.config.get("mm_tokens_per_image", 256)
        older, newer = (self.optional_json(name) or {} for name in _PROCESSOR_FILES)
        return (newer.get("image_processor") or older).get("max_soft_tokens", 280)

    def _is_embedding_model_with_no_head(self) -> bool:
        """Qwen3-Embedding-8B names an architecture that has one."""
        index = self.optional_json("model.safetensors.index.json") if self._file("modules.json") else None
        return index is not None and not any("lm_head" in name for name in index["weight_map"])

    def _find_tokenizer(self, config: EngineConfig) -> Repository:
        if config.tokenizer:
            tokenizer = open_tokenizer(config.tokenizer, config.download_dir)
            self.notices += tokenizer.notices
            return tokenizer
        if self.gguf and self.gguf.tokenizer_problem:
            advice = "set tokenizer to the folder or hub id of the model that it was made from"
            raise StartupError(f"cannot load {self.gguf.parts[0]}: {self.gguf.tokenizer_problem}; {advice}")
        fetch_tokenizer(self._small_files)
        return self._small_files


def _override(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Replacing the rope settings must not lose a theta that is stored among them. A text_config is merged."""
    theta = (stored.get("rope_parameters") or {}).get("rope_theta")
    if isinstance(stored.get("text_config"), dict) and "text_config" in overrides:
        overrides = overrides | {"text_config": _override(stored["text_config"], overrides["text_config"])}
    replaces_rope = theta and overrides.keys() & {"rope_scaling", "rope_parameters"}
    return stored | ({"rope_theta": theta} if replaces_rope else {}) | overrides
