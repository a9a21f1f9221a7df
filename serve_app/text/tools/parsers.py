"""The formats of tool calls, under vLLM's names."""

from .gemma4 import GEMMA4
from .glm45 import GLM45, GLM47
from .json_calls import HARMONY, HERMES, NEMOTRON, PHI4_MINI
from .llama3 import LLAMA3_JSON
from .marked_calls import DEEPSEEK_V3, DEEPSEEK_V31, KIMI_K2
from .mistral import MISTRAL
from .pythonic import LFM2, OLMO3
from .qwen3_coder import QWEN3_CODER

TOOL_CALL_PARSERS = {
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "gemma4": GEMMA4,
    "glm45": GLM45,
    "glm47": GLM47,
    "granite4": HERMES,
    "hermes": HERMES,
    "kimi_k2": KIMI_K2,
    "lfm2": LFM2,
    "llama3_json": LLAMA3_JSON,
    "mistral": MISTRAL,
    "nemotron_json": NEMOTRON,
    "olmo3": OLMO3,
    "openai": HARMONY,
    "phi4_mini_json": PHI4_MINI,
    "qwen3_coder": QWEN3_CODER,
    "qwen3_xml": QWEN3_CODER,
}
