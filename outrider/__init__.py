"""Outrider: an LLM inference server built around speculative decoding."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "EngineArgs",
    "LoRARequest",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]

# In a checkout the subpackages sit beside this folder, so running from one needs no install.
_root = Path(__file__).resolve().parent.parent
if (_root / "pyproject.toml").is_file() and (_root / "serve_app").is_dir():
    __path__.append(str(_root))

if TYPE_CHECKING:
    from .serve_app.offline.arguments import EngineArgs, LoRARequest, PoolingParams, StructuredOutputsParams
    from .serve_app.offline.llm import LLM
    from .serve_app.offline.outputs import RequestOutput
    from .workers.core.params import SamplingParams

_HOMES = {
    "LLM": ".serve_app.offline.llm",
    "SamplingParams": ".workers.core.params",
    "RequestOutput": ".serve_app.offline.outputs",
    **dict.fromkeys(
        ("EngineArgs", "LoRARequest", "PoolingParams", "StructuredOutputsParams"), ".serve_app.offline.arguments"
    ),
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line and Ray's own processes do not import torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
