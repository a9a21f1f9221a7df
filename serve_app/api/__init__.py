"""The OpenAI-compatible HTTP API. It knows nothing of Ray."""
