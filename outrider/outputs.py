"""Where a vLLM script looks for these names."""

from .serve_app.offline.outputs import CompletionOutput, EmbeddingRequestOutput, RequestOutput

__all__ = ["CompletionOutput", "EmbeddingRequestOutput", "RequestOutput"]
