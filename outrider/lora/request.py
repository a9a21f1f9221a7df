"""Where a vLLM script looks for this name."""

from ..serve_app.offline.arguments import LoRARequest

__all__ = ["LoRARequest"]
