"""Two workers train one head."""

import random
import re
from unittest import mock

import pytest
import torch

from outrider.parallel.layout import ParallelConfig
from outrider.serve_app.jobs.prompt_formats import read_file_prompts
from outrider.training.config import TrainingConfig
from outrider.training.prompts import read_prompts
from outrider.training.store import SampleStore
from outrider.training.trainer import Trainer
from outrider.training.work_folder import WorkFolder
from outrider.training.worker import Worker
from outrider.workers.checkpoint.files import read_json
from outrider.workers.core.config import EngineConfig
from tests.clusters import local_cluster
from tests.ranks import meshes_for, together
from tests.training.runs import SMALL, untimed


def test_over_gloo_they_keep_one_head_and_bring_their_own_prompts(language, counted_time, tmp_path):
    engine, work = EngineConfig(model=str(language.target), cpu_threads=1, max_num_seqs=32), WorkFolder(tmp_path / "w")
    config = TrainingConfig(
        engine=engine, output=tmp_path / "head", work_dir=work.path, minutes=3, max_tokens=30, num_workers=2
    )
    prompts, meshes = (
        read_prompts(read_file_prompts(language.data), "data"),
        meshes_for(ParallelConfig(1, 2), nodes="ab"),
    )
    trainers, start_round = [], Trainer.start_round
    noted = mock.patch.object(Trainer, "start_round", lambda trainer: (trainers.append(trainer), start_round(trainer)))
    with work.claimed({}, {}), untimed(), noted:
        together(lambda mesh: Worker(config, prompts, mesh).run(), meshes)

    one, other = trainers
    assert one.steps == other.steps > 20
    torch.testing.assert_close(one.head.state_dict(), other.head.state_dict(), rtol=0, atol=0)
    stores = [SampleStore(work.of_worker(rank), 1 << 30) for rank in range(2)]
    first, second = ({tuple(one.tokens[:12].tolist()) for one in store.shuffled(random.Random())} for store in stores)
    assert first and second and not first & second
    steps, accepted, *_ = read_json(work.result)["reached"]
    assert accepted > steps / 2 and (tmp_path / "head" / "model.safetensors").exists()


@pytest.mark.slow
def test_under_ray_job_submit(language, tmp_path):
    pytest.importorskip("pyarrow", reason="Ray Train is an extra")
    job = ["python", "-m", "outrider", "train-draft", language.target, "--data", language.data, *SMALL]
    job += ["--output", tmp_path / "head", "--minutes", "1", "--num-workers", "2"]
    with local_cluster(nodes=1, num_cpus=2) as cluster:
        log = cluster.job("submit", "--", *job)
    assert float(re.findall(r"acceptance by depth ([\d.]+)", log)[-1]) > 0.5
    assert "--speculative-config" in log and (tmp_path / "head.work" / "worker-1" / "ledger.json").exists()
