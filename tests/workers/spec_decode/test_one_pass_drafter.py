"""A second kind of device proposer, from this file alone: it fills every level of its trees from one pass."""

import pytest
import torch

from outrider import SamplingParams
from outrider.parallel.mesh import lone_mesh
from outrider.workers.batch.hidden_states import HiddenStateTap
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.engine.startup import start_engine
from outrider.workers.layers.kv_cache import Pool
from outrider.workers.runner.model_runner import ModelRunner
from outrider.workers.spec_decode.device_proposer import ProposerFactory
from outrider.workers.spec_decode.proposer_spec import ProposerSpec
from tests.captured import Replayer
from tests.tiny import answers, assert_drafts_were_accepted_and_rejected, config_for, engine_for, random_prompt, run

LEVELS = 3
# Few tokens are left to choose from, so that even this drafter is often right.
FIELDS = {"max_tokens": 40, "logprobs": 1, "logit_bias": dict.fromkeys(range(4), 100)}
JOBS = [
    (random_prompt(5 + 20 * seed, seed), SamplingParams(seed=seed, temperature=seed, **FIELDS)) for seed in range(3)
]


class ParallelHeads:
    """As in Medusa, each level has a head of its own over the target's last state. These are random."""

    def __init__(self, target, req_states, target_cache):
        num_blocks = target_cache.num_blocks
        self._ops = target.loader.ops
        self._table = req_states.sampling
        hidden_size = target.model_config.hidden_size
        self._heads = torch.randn(LEVELS, hidden_size, 4, generator=torch.Generator().manual_seed(0))
        self._states = torch.zeros(num_blocks * req_states.block_size, hidden_size)
        self.pools = [Pool(self._states.view(1, num_blocks, 1, -1))]

    def add_request(self, new_req):
        pass

    def propose(self, batch, tree):
        states = self._states[batch.slots_before()[batch.last_rows]]
        logits = states @ self._heads  # the one pass
        roots = batch.first_level()
        for level in range(batch.form.depth):
            places = tree.frontier.tokens.shape[1]
            rows = [x.repeat_interleave(places, 0) for x in (logits[level], roots.req_indices, roots.positions + level)]
            tree.add(*self._ops.top_drafts(rows[0], self._table, rows[1], rows[2], None, batch.form.choices))
        return []

    def observe(self, verified):
        if verified.hidden_states is not None:
            self._states[verified.slots.long()] = verified.hidden_states


def load_parallel_heads(target, block_size, max_num_tokens):
    spec = ProposerSpec(
        max_length=target.max_length,
        block_size=block_size,
        max_num_tokens=max_num_tokens,
        max_depth=LEVELS,
        max_width=2,
        block_rows=1,
        reads_context=False,
    )
    tap = HiddenStateTap(target.model_config.hidden_size)
    return ProposerFactory("parallel heads", spec, lambda *sizes: ParallelHeads(target, *sizes), tap)


@pytest.mark.parametrize("graphs", [None, Replayer], ids=["eager", "graphs and overlap"])
def test_it_drafts_deep_trees_in_one_pass_and_changes_no_token(tiny_model, monkeypatch, graphs):
    expected = run(engine_for(tiny_model, speculation={"method": "none"}), *JOBS)
    speculation = {"method": "recycling", "tree_width": 4, "tree_depth": 9}  # which turns lookup off, and asks too much
    config = config_for(tiny_model, speculation, async_scheduling=bool(graphs))
    mesh = lone_mesh(torch.device("cpu"))
    engine = start_engine(config, Checkpoint(config), mesh, new_graph_backend=graphs, load_proposer=load_parallel_heads)
    steps = set()
    launch = ModelRunner.launch

    def watch(runner, scheduled, passes):
        steps.update((len(passes.drafts), plan.depth, plan.width) for _, plan in scheduled.drafter_plans)
        return launch(runner, scheduled, passes)

    monkeypatch.setattr(ModelRunner, "launch", watch)
    replies = run(engine, *JOBS)
    assert answers(replies) == answers(expected)
    assert_drafts_were_accepted_and_rejected(replies)
    assert engine.summary.endswith("drafters: parallel heads")
    assert max(steps) == (1, LEVELS, 2)
