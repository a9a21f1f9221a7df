"""LoRA adapters on the device."""
