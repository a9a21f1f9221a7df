"""What a rank checks before it trusts a GPU's fast path. What one rank finds holds for all."""

import logging

import torch

from ...kernels.checks.findings import CheckResult, check_kernels
from ...kernels.checks.shape import ExpertShape, KernelShape
from ...kernels.interface import Ops, Routing
from ...parallel.layout import shard, shard_heads
from ...parallel.mesh import Mesh
from ..checkpoint.checkpoint import Checkpoint
from ..core.config import EngineConfig
from ..core.errors import StartupError
from ..core.scheduler_output import SampledTokens

logger = logging.getLogger(__name__)
_LOGPROB_TOLERANCE = 0.1  # cuBLAS may pick another algorithm inside a graph


def require_sound_kernels(ops: Ops, shape: KernelShape, mesh: Mesh) -> list[CheckResult]:
    findings = check_kernels(ops, shape)
    if faults := _faults_of_all_ranks(findings, mesh):
        raise StartupError(f"the kernels ({ops.name}) failed their start-up check, so replies would be wrong: {faults}")
    return findings


def graphs_are_sound(finding: CheckResult, mesh: Mesh) -> bool:
    """If not, the eager step gives the same tokens."""
    if faults := _faults_of_all_ranks([finding], mesh):
        logger.error("A START-UP CHECK FAILED: %s. Running without CUDA graphs, which is slower.", faults)
    return not faults


def _faults_of_all_ranks(findings: list[CheckResult], mesh: Mesh) -> str:
    """All ranks call this together."""
    faults = [f"{finding.name}: {finding.detail}" for finding in findings if not finding.ok]
    everyone = [fault for own in mesh.world.all_gather_object(faults, "the start-up checks") for fault in own]
    return "; ".join(dict.fromkeys(everyone))


def kernel_shape(config: EngineConfig, checkpoint: Checkpoint, dtype: torch.dtype, mesh: Mesh) -> KernelShape:
    model = checkpoint.model_config
    fp8 = checkpoint.fp8
    tp = mesh.tp
    experts = None
    keeps_fp8 = fp8 is not None and config.quantization != "int8"
    query_heads, kv_heads = shard_heads(model.query_heads, model.kv_heads, tp.rank, tp.size)
    if mixture := model.mixture:
        routing = Routing.of(mixture)
        held = range(mixture.experts)
        inner = shard(mixture.expert_size, tp.rank, tp.size)
        if mesh.layout.expert_parallel:
            held = shard(mixture.experts, mesh.world.rank, mesh.world.size)
            inner = range(mixture.expert_size)
        experts = ExpertShape(mixture.experts, len(held), len(inner), routing)
    return KernelShape(
        dtype=dtype,
        query_heads=len(query_heads),
        kv_heads=len(kv_heads),
        head_dim=model.head_dim,
        block_size=config.block_size,
        hidden_size=model.hidden_size,
        intermediate_size=len(shard(model.intermediate_size, tp.rank, tp.size)),
        vocab_size=model.vocab_size,
        vocab_shards=tp.size,
        rotary_dim=model.rope.table(1).shape[1],
        head_norms=model.head_norms,
        window=max(model.windows),
        quantization="fp8" if keeps_fp8 else config.quantization,
        scale_group=fp8.block[1] if keeps_fp8 and fp8 and fp8.block and fp8.block[1] % 16 == 0 else 0,
        experts=experts,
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
