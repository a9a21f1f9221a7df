"""Finds the code for what a config.json names: the model's family, and its quantization method.

Both need torch and lie above this folder, so each is named here by its path and imported when a checkpoint needs it.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from ..core.errors import StartupError
from .model_config import HFConfig, ModelConfig
from .vision_families import VISION_FAMILIES

_MODELS = "outrider.workers.models"
_QUANTIZATION = "outrider.workers.layers.quantization"


@dataclass(frozen=True)
class ModelFamily:
    architecture: str  # as in config.json's `architectures`, and the name of the class
    model_type: str
    module: str

    def model_class(self) -> Any:
        """A `CausalLM`."""
        return getattr(import_module(self.module), self.architecture)

    def matches(self, hf_config: HFConfig) -> bool:
        if hf_config.get("model_type") != self.model_type:
            return False
        names = hf_config.get("architectures")
        spellings = [self.architecture.replace("ForCausalLM", end) for end in ("ForCausalLM", "Model", "TextModel")]
        return not names or any(spelling in names for spelling in spellings)


MODEL_FAMILIES = [
    ModelFamily("LlamaForCausalLM", "llama", f"{_MODELS}.llama"),
    ModelFamily("MistralForCausalLM", "mistral", f"{_MODELS}.mistral"),
    ModelFamily("MinistralForCausalLM", "ministral", f"{_MODELS}.mistral"),
    ModelFamily("Ministral3ForCausalLM", "ministral3", f"{_MODELS}.mistral"),
    ModelFamily("MixtralForCausalLM", "mixtral", f"{_MODELS}.mixtral"),
    ModelFamily("Qwen2ForCausalLM", "qwen2", f"{_MODELS}.qwen2"),
    ModelFamily("Qwen3ForCausalLM", "qwen3", f"{_MODELS}.qwen3"),
    ModelFamily("Qwen3MoeForCausalLM", "qwen3_moe", f"{_MODELS}.qwen3_moe"),
    ModelFamily("Qwen3NextForCausalLM", "qwen3_next", f"{_MODELS}.qwen3_5"),
    ModelFamily("Qwen3_5ForCausalLM", "qwen3_5_text", f"{_MODELS}.qwen3_5"),
    ModelFamily("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", f"{_MODELS}.qwen3_5"),
    ModelFamily("SmolLM3ForCausalLM", "smollm3", f"{_MODELS}.smollm3"),
    ModelFamily("Gemma3ForCausalLM", "gemma3_text", f"{_MODELS}.gemma3"),
    ModelFamily("Gemma4ForCausalLM", "gemma4_text", f"{_MODELS}.gemma4"),
    ModelFamily("Gemma4UnifiedForCausalLM", "gemma4_unified_text", f"{_MODELS}.gemma4"),
    ModelFamily("GptOssForCausalLM", "gpt_oss", f"{_MODELS}.gpt_oss"),
    ModelFamily("Phi3ForCausalLM", "phi3", f"{_MODELS}.phi3"),
    ModelFamily("Olmo3ForCausalLM", "olmo3", f"{_MODELS}.olmo3"),
    ModelFamily("GraniteForCausalLM", "granite", f"{_MODELS}.granite"),
    ModelFamily("GraniteMoeForCausalLM", "granitemoe", f"{_MODELS}.granite"),
    ModelFamily("GraniteMoeHybridForCausalLM", "granitemoehybrid", f"{_MODELS}.granite"),
    ModelFamily("NemotronHForCausalLM", "nemotron_h", f"{_MODELS}.nemotron_h"),
    ModelFamily("Lfm2ForCausalLM", "lfm2", f"{_MODELS}.lfm2"),
    ModelFamily("Lfm2MoeForCausalLM", "lfm2_moe", f"{_MODELS}.lfm2"),
    ModelFamily("DeepseekV3ForCausalLM", "deepseek_v3", f"{_MODELS}.deepseek_v3"),
    ModelFamily("DeepseekV3ForCausalLM", "kimi_k2", f"{_MODELS}.deepseek_v3"),
    ModelFamily("Glm4MoeLiteForCausalLM", "glm4_moe_lite", f"{_MODELS}.deepseek_v3"),
    ModelFamily("Glm4MoeForCausalLM", "glm4_moe", f"{_MODELS}.glm4_moe"),
    ModelFamily("MiMoForCausalLM", "mimo", f"{_MODELS}.mimo"),
]

TRANSFORMERS_FAMILY = ModelFamily("TransformersForCausalLM", "", f"{_MODELS}.transformers_backend.model")
# Some of these differ from plain attention only in long contexts, where no probe would see it.
_NOT_ATTENTION_ONLY = (
    "qwen4",
    "qwen4_exp",
    "deepseek_v32",
    "deepseek_v4",
    "glm_moe_dsa",
    "kimi_linear",
    "olmo_hybrid",
    "lfm3",
)

# The module and the name of a `QuantConfig`, by the `quant_method` in config.json's `quantization_config`.
QUANT_CONFIGS = {
    "fp8": (f"{_QUANTIZATION}.fp8", "Fp8Config"),
    "fbgemm_fp8": (f"{_QUANTIZATION}.fp8", "Fp8Config"),
    "compressed-tensors": (f"{_QUANTIZATION}.compressed_tensors", "CompressedTensorsConfig"),
    "awq": (f"{_QUANTIZATION}.awq", "AwqConfig"),
    "gptq": (f"{_QUANTIZATION}.gptq", "GptqConfig"),
    "mxfp4": (f"{_QUANTIZATION}.mxfp4", "Mxfp4Config"),
    "modelopt": (f"{_QUANTIZATION}.modelopt", "ModelOptConfig"),
}


def find_family(hf_config: HFConfig) -> ModelFamily:
    for family in MODEL_FAMILIES:
        if family.matches(hf_config):
            return family
    if _is_decoder_of_transformers(hf_config):
        return TRANSFORMERS_FAMILY
    names = ", ".join(map(str, hf_config.get("architectures") or []))
    found = f"{names} (model_type {hf_config.get('model_type')!r})".lstrip()
    known = ", ".join(dict.fromkeys([*(family.architecture for family in MODEL_FAMILIES), *VISION_FAMILIES]))
    raise StartupError(
        f"the architecture {found} is not supported; these are: {known}, "
        "and transformers' other attention-only decoders"
    )


def _is_decoder_of_transformers(hf_config: HFConfig) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # it takes seconds

    model_type = hf_config.get("model_type", "")
    if model_type in _NOT_ATTENTION_ONLY or "text_config" in hf_config:
        return False
    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    return name is not None and name in (hf_config.get("architectures") or [name])


def read_model_config(hf_config: HFConfig) -> ModelConfig:
    return find_family(hf_config).model_class().describe(hf_config)


def read_quant_config(hf_config: HFConfig) -> Any:
    """The checkpoint's `QuantConfig`, or None if it is not quantized."""
    settings = (
        hf_config.get("quantization_config") or hf_config.get("compression_config") or hf_config.get("quantization")
    )
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise unsupported_quantization(settings)
    unnamed = "modelopt" if "quant_algo" in settings else "an unknown method"  # ModelOpt long wrote no name
    method = str(settings.get("quant_method", unnamed)).lower()
    if method not in QUANT_CONFIGS:
        raise unsupported_quantization(method)
    module, name = QUANT_CONFIGS[method]
    return getattr(import_module(module), name)(settings)


def unsupported_quantization(method: object) -> StartupError:
    return StartupError(
        f"the checkpoint is quantized with {method}, which is not supported; "
        "use a 16-bit one, or plain AWQ, GPTQ, compressed-tensors, ModelOpt, FP8 or GGUF"
    )
