"""What a rank checks before it trusts a GPU's fast path. What one rank finds holds for all."""

import logging
from dataclasses import replace

import torch

from ...kernels.checks.findings import CheckResult, check_block_kernels, check_kernels
from ...kernels.checks.shape import ExpertShape, KernelShape
from ...kernels.interface import Ops, Routing
from ...kernels.inventory import KeepsInventory
from ...parallel.layout import shard, shard_heads
from ...parallel.mesh import Mesh
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.model_config import (
    AttentionConfig,
    LatentAttentionConfig,
    LayerConfig,
    MLPConfig,
    ModelConfig,
    MoEConfig,
)
from ..checkpoint.recurrent_config import Mamba2Config, RecurrentConfig
from ..core.config import EngineConfig
from ..core.errors import StartupError
from ..core.scheduler_output import SampledTokens
from ..layers.kv_cache import local_heads, state_shape
from ..layers.moe import local_experts

logger = logging.getLogger(__name__)
_LOGPROB_TOLERANCE = 0.1  # cuBLAS may pick another algorithm inside a graph


def require_sound_kernels(ops: Ops, shapes: list[KernelShape], mesh: Mesh) -> list[CheckResult]:
    return _require_sound(check_kernels(ops, *shapes), ops, mesh)


def require_sound_block_kernels(ops: Ops, shapes: list[KernelShape], mesh: Mesh) -> list[CheckResult]:
    """For the block-quantized weights that have been loaded, a drafter's included."""
    shape = next((shape for shape in shapes if shape.experts), shapes[0])
    findings = check_block_kernels(ops, ops.inventory, shape) if isinstance(ops, KeepsInventory) else []
    return _require_sound(findings, ops, mesh)


def _require_sound(findings: list[CheckResult], ops: Ops, mesh: Mesh) -> list[CheckResult]:
    if faults := _faults_of_all_ranks(findings, mesh):
        raise StartupError(f"the kernels ({ops.name}) failed their start-up check, so replies would be wrong: {faults}")
    return findings


def graphs_are_sound(finding: CheckResult, mesh: Mesh) -> bool:
    """If not, the eager step gives the same tokens."""
    if faults := _faults_of_all_ranks([finding], mesh):
        logger.error("A START-UP CHECK FAILED: %s. Running without graphs, which is slower.", faults)
    return not faults


def _faults_of_all_ranks(findings: list[CheckResult], mesh: Mesh) -> str:
    """All ranks call this together."""
    faults = [f"{finding.name}: {finding.detail}" for finding in findings if not finding.ok]
    everyone = [
        fault for rank_faults in mesh.world.all_gather_object(faults, "the start-up checks") for fault in rank_faults
    ]
    return "; ".join(dict.fromkeys(everyone))


def kernel_shapes(
    config: EngineConfig, checkpoint: Checkpoint, dtype: torch.dtype, mesh: Mesh, kv_dtype: torch.dtype | None = None
) -> list[KernelShape]:
    """One for each kind of layer that the model has."""
    model = checkpoint.model_config
    quantization = config.rounding
    scale_group = 0
    stored = checkpoint.quant_config
    if stored and quantization in ("none", stored.kept_as):
        quantization = stored.kept_as
        scale_group = stored.scale_group
    shapes = dict.fromkeys(layer_shape(model, layer, dtype, config.block_size, mesh) for layer in model.layers)
    return [replace(shape, quantization=quantization, scale_group=scale_group, kv_dtype=kv_dtype) for shape in shapes]


def layer_shape(model: ModelConfig, layer: LayerConfig, dtype: torch.dtype, block_size: int, mesh: Mesh) -> KernelShape:
    """This rank's share of an unquantized layer."""
    tp = mesh.tp
    # A layer's kernels are checked beside the model's attention and MLP, if it has none of its own.
    attention = layer.attention if isinstance(layer.attention, AttentionConfig) else model.attentions[0]
    heads, kv_heads = shard_heads(attention.num_heads, attention.num_kv_heads, tp.rank, tp.size)
    mlp = layer.mlp or next(
        (other.mlp for other in model.layers if other.mlp), MLPConfig(intermediate_size=model.hidden_size)
    )
    states = None
    if isinstance(layer.attention, RecurrentConfig):
        spec = layer.attention.state_spec
        states = state_shape(spec, layers=2, heads=len(local_heads(spec, tp)))
    experts = None
    if isinstance(mlp, MoEConfig):
        local_ids, inner = local_experts(mlp, mesh, shard(mlp.intermediate_size, tp.rank, tp.size))
        experts = ExpertShape(
            mlp.num_experts,
            len(local_ids),
            len(inner),
            Routing.of(mlp),
            mlp.activation,
            mlp.bias,
            bool(mlp.expert_scales_name),
            mlp.latent_size,
        )
        mlp = mlp.shared_expert or MLPConfig(intermediate_size=mlp.intermediate_size)
    return KernelShape(
        dtype=dtype,
        query_heads=len(heads),
        kv_heads=len(kv_heads),
        head_dim=attention.head_dim,
        block_size=block_size,
        hidden_size=model.hidden_size,
        intermediate_size=len(shard(mlp.intermediate_size, tp.rank, tp.size)),
        vocab_size=model.vocab_size,
        vocab_shards=tp.size,
        rotary_dim=2 * len(attention.rope.frequencies),
        head_norms=attention.qk_norm,
        window=attention.window,
        scale=attention.scale,
        activation=mlp.activation,
        experts=experts,
        output_gate=attention.output_gate,
        value_norm=attention.value_norm,
        shares_kv=bool(attention.kv_source),
        sinks=attention.sinks,
        looks_ahead=attention.looks_ahead,
        latent_dim=attention.latent_dim if isinstance(attention, LatentAttentionConfig) else 0,
        states=states,
        selective_scan=isinstance(layer.attention, Mamba2Config),
    )


def compare_replay(eager: SampledTokens, replayed: SampledTokens) -> CheckResult:
    """Of one step that asked for logprobs."""
    if not (eager.logprobs and replayed.logprobs):
        return CheckResult("graphs", eager.failed and replayed.failed, "the logits are not finite")
    ours = dict(replayed.logprobs[0].top)
    theirs = dict(eager.logprobs[0].top)
    gaps = [abs(ours[token] - theirs[token]) for token in ours.keys() & theirs.keys()]
    if 4 * len(gaps) < 3 * len(theirs) or max(gaps) > _LOGPROB_TOLERANCE:
        return CheckResult("graphs", False, "a replayed step gives other logits than the same step run eagerly")
    return CheckResult("graphs", True, "a replay matches the eager step")
