"""Checkpoints in the compressed-tensors format, of which only symmetric FP8 weights are supported."""

from ...checkpoint.model_config import HFConfig
from ...checkpoint.registry import unsupported_quantization
from .fp8 import Block, Fp8Config, checked_block


class CompressedTensorsConfig(Fp8Config):
    def read_block(self, settings: HFConfig) -> Block | None:
        sparsity = settings.get("sparsity_config") or {}
        if settings.get("transform_config") or sparsity.get("format", "dense") != "dense":
            raise unsupported_quantization("compressed-tensors with transforms or sparse storage")
        blocks = set()
        for group in (settings.get("config_groups") or {}).values():
            if scheme := group.get("weights"):
                _check_scheme(scheme)
                if scheme.get("strategy") == "block":
                    blocks.add(checked_block(scheme.get("block_structure")))
        if len(blocks) > 1:
            raise unsupported_quantization("compressed-tensors in blocks of several sizes")
        return blocks.pop() if blocks else None


def _check_scheme(scheme: HFConfig) -> None:
    kind = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}"
    if not scheme.get("symmetric", True):
        kind = f"asymmetric {kind}"
    if kind != "float8":
        raise unsupported_quantization(f"compressed-tensors {kind}")
    if (strategy := scheme.get("strategy")) not in (None, "tensor", "channel", "block"):
        raise unsupported_quantization(f"compressed-tensors' {strategy} strategy")
