"""Where a vLLM script looks for these names."""

from .serve_app.offline.arguments import StructuredOutputsParams
from .workers.core.params import SamplingParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
