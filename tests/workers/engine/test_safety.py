import pytest
import torch

from outrider.kernels.cpu.backend import NumbaOps
from outrider.kernels.reference import ReferenceOps
from outrider.parallel.mesh import lone_mesh
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.core.errors import StartupError
from outrider.workers.engine.safety import kernel_shapes, require_sound_kernels
from outrider.workers.engine.startup import pick_device, start_engine
from tests.ranks import meshes_for, together
from tests.tiny import config_for, engine_for, save_model


class Broken(NumbaOps):
    def silu_mul(self, gate_up):
        return -super().silu_mul(gate_up)


def test_one_ranks_wrong_kernel_stops_the_start_of_every_rank(tmp_path):
    save_model(tmp_path, "Glm4Moe")
    checkpoint = Checkpoint(config := config_for(tmp_path, tensor_parallel_size=2))
    meshes = meshes_for(checkpoint.layout)

    def refusals(*kinds):
        def check(mesh):
            shape = kernel_shapes(config, checkpoint, torch.float32, mesh)
            try:
                require_sound_kernels(kinds[mesh.tp.rank](1), shape, mesh)
            except StartupError as error:
                return str(error)

        return together(check, meshes)

    assert refusals(NumbaOps, NumbaOps) == [None, None]
    first, second = refusals(NumbaOps, Broken)
    assert first == second and "replies would be wrong: silu_mul" in first


def test_the_default_is_deterministic_and_a_gpu_needs_the_tuned_kernels(tiny_model, monkeypatch):
    monkeypatch.setattr("outrider.kernels.ops.find_spec", lambda name: None)
    config = config_for(tiny_model)
    with pytest.raises(StartupError, match="the kernels need triton"):
        start_engine(config, Checkpoint(config), lone_mesh(torch.device("cuda", 0)))


def test_the_fingerprint_tells_back_ends_apart(tiny_model):
    first, second = (engine_for(tiny_model).fingerprint for _ in range(2))
    assert first == second != engine_for(tiny_model, ops=ReferenceOps(torch.device("cpu"))).fingerprint


def test_the_summary_says_what_runs(tiny_model):
    engine = engine_for(tiny_model, quantization="int8", speculation={"model": str(tiny_model)})
    assert engine.summary == (
        f"device: CPU; dtype: bfloat16, with int8 weights; kernels: {NumbaOps(1).name}, in graphs; "
        f"KV cache: 4,096 tokens; drafters: lookup, {tiny_model}"
    )
    assert engine_for(tiny_model, speculation={"method": "none"}).summary.endswith("drafters: none")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_gpu_that_torch_cannot_use_is_an_error_with_its_remedy(tiny_model):
    with pytest.raises(StartupError, match=r"finds none: .* or set device to cpu"):
        pick_device(config_for(tiny_model, device="cuda"), gpu=0)


def test_vllm_s_name_for_a_stored_format_needs_a_quantized_checkpoint(tiny_model):
    with pytest.raises(StartupError, match="awq, but the checkpoint is not quantized"):
        engine_for(tiny_model, quantization="awq")
