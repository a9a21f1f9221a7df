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
        headless = self.architecture.replace("ForCausalLM", "Model")
        return not names or self.architecture in names or headless in names


MODEL_FAMILIES = [
    ModelFamily("LlamaForCausalLM", "llama", f"{_MODELS}.llama"),
    ModelFamily("MistralForCausalLM", "mistral", f"{_MODELS}.mistral"),
    ModelFamily("MixtralForCausalLM", "mixtral", f"{_MODELS}.mixtral"),
    ModelFamily("Qwen2ForCausalLM", "qwen2", f"{_MODELS}.qwen2"),
    ModelFamily("Qwen3ForCausalLM", "qwen3", f"{_MODELS}.qwen3"),
    ModelFamily("Qwen3MoeForCausalLM", "qwen3_moe", f"{_MODELS}.qwen3_moe"),
    ModelFamily("Glm4MoeForCausalLM", "glm4_moe", f"{_MODELS}.glm4_moe"),
    ModelFamily("MiMoForCausalLM", "mimo", f"{_MODELS}.mimo"),
]

# The module and the name of a `QuantConfig`, by the `quant_method` in config.json's `quantization_config`.
QUANT_CONFIGS = {
    "fp8": (f"{_QUANTIZATION}.fp8", "Fp8Config"),
    "fbgemm_fp8": (f"{_QUANTIZATION}.fp8", "Fp8Config"),
    "compressed-tensors": (f"{_QUANTIZATION}.compressed_tensors", "CompressedTensorsConfig"),
    "awq": (f"{_QUANTIZATION}.awq", "AwqConfig"),
    "gptq": (f"{_QUANTIZATION}.gptq", "GptqConfig"),
    "modelopt": (f"{_QUANTIZATION}.modelopt", "ModelOptConfig"),
}


def find_family(hf_config: HFConfig) -> ModelFamily:
    for family in MODEL_FAMILIES:
        if family.matches(hf_config):
            return family
    names = ", ".join(map(str, hf_config.get("architectures") or []))
    found = f"{names} (model_type {hf_config.get('model_type')!r})".lstrip()
    known = ", ".join([*(family.architecture for family in MODEL_FAMILIES), *VISION_FAMILIES])
    raise StartupError(f"the architecture {found} is not supported; these are: {known}")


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
