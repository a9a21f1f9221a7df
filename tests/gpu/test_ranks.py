"""Collectives on real devices."""

from dataclasses import replace

import pytest
import torch

from outrider import LLM
from outrider.parallel.mesh import lone_mesh
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.engine.startup import start_engine
from tests.gpu.test_engine import JOBS, PLAIN, SMALL
from tests.ranks import Replica, lone_nccl_group
from tests.tiny import config_for, engine_for, run, save_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def expected(model):
    return [reply.tokens for reply in run(engine_for(model, **PLAIN), *JOBS)]


@pytest.mark.parametrize("ordered", [False, True])
def test_one_rank_of_nccl_inside_the_graphs(model, expected, gpu, ordered):
    config = config_for(model, device="cuda", speculation={"method": "recycling"}, **SMALL)
    engine = start_engine(config, Checkpoint(config), replace(lone_mesh(gpu), tp=lone_nccl_group(gpu, ordered)))
    assert engine.findings[-1].name == "graphs" and all(finding.ok for finding in engine.findings)
    assert [reply.tokens for reply in run(engine, *JOBS)] == expected


def test_two_ranks_share_the_gpu_through_gloo(model, expected, gpu):
    replica = Replica(model, device=gpu.type, tensor_parallel_size=2, **SMALL)
    assert [reply.tokens for reply in replica.run(JOBS)] == expected


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")
def test_two_gpus_through_nccl(model, expected):
    llm = LLM(str(model), tensor_parallel_size=2, kv_cache_tokens=4096, **SMALL)
    assert [llm.generate([prompt], params)[0].outputs[0].token_ids for prompt, params in JOBS] == expected
