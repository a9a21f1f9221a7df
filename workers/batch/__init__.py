"""A scheduler's output as tensors on the device, and the way back."""
