"""Where a vLLM script looks for `LoRARequest`."""
