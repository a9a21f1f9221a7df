"""Tells a model's formats from the markers that its chat template writes. Of several that fit, the first is taken."""

from .tools.calls import ToolParser
from .tools.glm45 import GLM45, GLM47
from .tools.marked_calls import DEEPSEEK_V3
from .tools.mistral import MISTRAL, OLDER_MISTRAL
from .tools.parsers import TOOL_CALL_PARSERS

_TOOL_CALL_PARSERS = {  # by what the template must all have
    ("<|channel|>",): "openai",
    ("<|tool_call>",): "gemma4",
    ("[TOOL_CALLS]",): "mistral",
    ("<|tool_calls_section_begin|>",): "kimi_k2",
    (DEEPSEEK_V3.opener, "```json"): "deepseek_v3",
    (DEEPSEEK_V3.opener,): "deepseek_v31",
    ("<|tool_call_start|>",): "lfm2",
    ("<|tool_list_start|>",): "lfm2",
    ("<TOOLCALL>",): "nemotron_json",
    ("<function_calls>",): "olmo3",
    ("<function=", "<parameter="): "qwen3_coder",
    ("<arg_key>",): "glm45",
    ("<tool_call>",): "hermes",
    ("<|python_tag|>",): "llama3_json",
    ("ipython", '"parameters"'): "llama3_json",
    ("<|tool|>",): "phi4_mini_json",
}
_REASONING_PARSERS = {"<|channel|>": "openai_gptoss", "<|channel>": "gemma4", "[THINK]": "mistral", "<think>": "qwen3"}


def tool_call_parser_for(template: str) -> str:
    """A model with no format of its own is asked for Hermes'."""
    fitting = (name for markers, name in _TOOL_CALL_PARSERS.items() if all(marker in template for marker in markers))
    return next(fitting, "hermes")


def in_dialect_of(template: str, name: str) -> ToolParser:
    """Some parsers read two spellings. A grammar must hold the model to the one that it knows."""
    parser = TOOL_CALL_PARSERS[name]
    if parser is MISTRAL and "[ARGS]" not in template:
        return OLDER_MISTRAL
    if parser is GLM45 and "</arg_key><arg_value>" in template:
        return GLM47
    return parser


def reasoning_parser_for(template: str) -> str | None:
    return next((name for marker, name in _REASONING_PARSERS.items() if marker in template), None)
