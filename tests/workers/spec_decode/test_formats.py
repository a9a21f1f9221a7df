"""Each drafter's logits, at every node that it reads inside a running engine, against an independent reference."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from outrider import LLM, SamplingParams
from outrider.kernels.cpu.backend import NumbaOps
from outrider.workers.core.errors import StartupError
from tests.heads.formats import BLOCK_KINDS, KINDS, save_drafter
from tests.heads.references import DraftModel
from tests.ranks import Replica
from tests.tiny import VOCAB, answers, edit_json, engine_for, random_prompt, run, save_model, save_tokenizer

PARAMS = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
TREE = {"num_speculative_tokens": 9, "tree_width": 2, "tree_depth": 5}


class Watching(NumbaOps):
    """Notes the drafter's logits as (known tokens, path, logits), for one request at a time."""

    new_graph_backend = None  # a replay would pass it by

    def __init__(self, vocab_size=VOCAB):
        super().__init__(1)
        self.seen, self._vocab_size = [], vocab_size

    def top_drafts(self, logits, table, req_indices, positions, token_ids, count):
        whole = torch.full((len(logits), self._vocab_size), -torch.inf)
        whole[:, slice(None) if token_ids is None else token_ids.long()] = logits
        self._rows = list(zip(whole, positions.tolist(), strict=True))
        return super().top_drafts(logits, table, req_indices, positions, token_ids, count)

    def grow_trees(self, candidates, frontier, *rest):
        rows = self._rows
        if len({position for _, position in rows}) > 1 or len(rows) < frontier.columns.shape[1]:  # one for each level
            rows = [rows.pop(0)] * frontier.columns.shape[1]
        for column, (logits, position) in zip(frontier.columns[0].tolist(), rows, strict=False):
            path = []
            while column >= 0:
                path.insert(0, int(candidates.tokens[0, column]))
                column = int(candidates.parents[0, column])
            self.seen.append((position - len(path), path, logits))
        return super().grow_trees(candidates, frontier, *rest)

    def check(self, reference, text):
        assert {len(path) for _, path, _ in self.seen} == {0, 1, 2, 3, 4}
        for known, path, logits in self.seen:
            expected = reference.logits(text[:known], path)[-1]
            assert_close(logits, expected, atol=1e-3 * expected.max().item(), rtol=0)
        seen, self.seen = self.seen, []
        return seen


def speculation_with(drafter, **more):
    return TREE | {"model": drafter.head and str(drafter.head)} | more


def drafter_of(name, folder):
    kind, options = (KINDS | BLOCK_KINDS)[name]
    return save_drafter(kind, folder, **options)


@pytest.mark.parametrize("name", KINDS | BLOCK_KINDS)
def test_each_format_is_found_with_no_method_named_and_matches_its_reference(name, tmp_path):
    drafter, ops, prompt = drafter_of(name, tmp_path), Watching(), random_prompt(21)
    engine = engine_for(drafter.target, ops=ops, speculation=speculation_with(drafter), max_num_batched_tokens=16)
    ops.seen.clear()
    [reply] = run(engine, (prompt, PARAMS))
    ops.check(drafter, prompt + reply.tokens)


def test_a_draft_model_matches_transformers(tmp_path):
    models = [save_model(tmp_path / "target"), save_model(tmp_path / "head", "Mistral", sliding_window=9)]
    ops, prompt = Watching(), random_prompt(21)
    engine = engine_for(tmp_path / "target", ops=ops, speculation=TREE | {"model": str(tmp_path / "head")})
    ops.seen.clear()
    [reply] = run(engine, (prompt, PARAMS))
    ops.check(DraftModel(*models), prompt + reply.tokens)


@pytest.mark.parametrize(
    "name",
    [
        "eagle-no-bias",
        "eagle3-speculators",
        "glm-3",
        "mimo-2",
        "dflash-z-lab",
        "dflash2-speculators",
        "dspark-rnn-speculators",
    ],
)
def test_the_same_logits_cold_or_behind_two_shared_blocks_and_on_two_ranks(name, tmp_path):
    drafter, ops, stem = drafter_of(name, tmp_path), Watching(), random_prompt(32)
    prompts = [[*stem, last, 5, 6] for last in (1, 2, 3)]
    speculation = speculation_with(
        drafter, method=name.split("-")[0].replace("dflash2", "dflash") if drafter.head else "mtp"
    )
    settings = {"speculation": speculation, "tensor_parallel_size": 2, "max_num_batched_tokens": 48}
    replica = Replica(drafter.target, ops_of=lambda rank: None if rank else ops, **settings)
    replica.engines[0]._controller._proposer = None  # lookup learns from one request to the next
    ops.seen.clear()
    [cold] = replica.run([(prompts[2], replace(PARAMS, cache_salt="cold"))])
    expected = ops.check(drafter, prompts[2] + cold.tokens)
    # First the blocks are cached before the drafter has read them, and then with its KV too.
    replica.run([(prompts[0], replace(PARAMS, max_tokens=1))])
    for prompt in prompts[1:]:
        [cached] = replica.run([(prompt, PARAMS)])
        seen = ops.check(drafter, prompt + cached.tokens)
        assert cached.cached_tokens == 32
    assert_close([logits for *_, logits in seen], [logits for *_, logits in expected], atol=0, rtol=0)


@pytest.mark.parametrize("vocab_size", [258, 320])
def test_a_draft_model_padded_to_another_size_never_drafts_its_padding(tiny_model, tmp_path, vocab_size):
    save_model(tmp_path, vocab_size=vocab_size)
    save_tokenizer(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"][VOCAB:] *= 100
    save_file(tensors, tmp_path / "model.safetensors")
    drafts = []

    class Noting(NumbaOps):
        def accept(self, trees, sampled):
            drafts.extend(trees.tokens.tolist())
            return super().accept(trees, sampled)

    job = ([259, *random_prompt(9)], replace(PARAMS, max_tokens=30))
    replies = run(engine_for(tiny_model, ops=Noting(1), speculation=TREE | {"model": str(tmp_path)}), job)
    assert answers(replies) == answers(run(engine_for(tiny_model), job))
    assert replies[0].finish.metrics.draft_tokens > 100 and max(drafts) < VOCAB


def test_a_draft_model_with_another_tokenizer_is_refused(tiny_model, tmp_path):
    save_model(tmp_path)
    save_tokenizer(tmp_path)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(StartupError, match="another tokenizer"):
        engine_for(tiny_model, speculation={"model": str(tmp_path)})


@pytest.mark.parametrize(
    ("changes", "method", "message"),
    [
        ({}, "eagle", "its kind is eagle3, not eagle"),
        ({"hidden_size": 96}, "auto", "made for another model: its hidden_size is 96"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "auto", "use_aux_hidden_state False .* not supported"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 30]}, "auto", r"layers \[1, 2, 30\], and the model has 8"),
        ({"eagle_aux_hidden_state_layer_ids": 3}, "auto", "value of the wrong kind"),
        ({"fc_norm": True}, "auto", "no tensor fc_norm.0.weight"),
        ({"speculators_model_type": "peagle"}, "auto", "'peagle' is not supported"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(tmp_path, changes, method, message):
    drafter = drafter_of("eagle3-original-bin", tmp_path)
    edit_json(drafter.head / "config.json", **changes)
    with pytest.raises(StartupError, match=f"the drafter .*head: .*{message}"):
        engine_for(drafter.target, speculation=speculation_with(drafter, method=method))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["DFlyDraftModel"]}, "the block drafter DFlyDraftModel is not supported"),
        ({"block_size": 64}, "block_size must be a whole number from 2 to 63"),
        ({"dflash_config": {"target_layer_ids": [0, 1]}}, "mask_token_id must be"),
        ({"is_neox_style": False}, "is_neox_style False .* not supported"),
    ],
)
def test_a_block_drafter_that_does_not_fit_is_refused_by_name(tmp_path, changes, message):
    drafter = drafter_of("dflash-z-lab", tmp_path)
    edit_json(drafter.head / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        engine_for(drafter.target, speculation=speculation_with(drafter))


def test_a_pickle_that_holds_more_than_tensors_is_not_run(tmp_path):
    drafter = drafter_of("eagle-bias-bin", tmp_path)
    torch.save({"fc.weight": replace}, drafter.head / "pytorch_model.bin")
    with pytest.raises(StartupError, match="as plain tensors"):
        engine_for(drafter.target, speculation=speculation_with(drafter))


def test_mtp_that_is_announced_but_not_stored_is_an_error_only_when_asked_for(tiny_model, tmp_path):
    save_model(tmp_path, "Glm4Moe")
    assert len(run(engine_for(tmp_path), ([1], PARAMS))[0].tokens) == 10
    for model, message in ((tmp_path, "no tensor model.layers.2.enorm"), (tiny_model, "it has none")):
        with pytest.raises(StartupError, match=message):
            engine_for(model, speculation={"method": "mtp"})


def test_mimo_takes_text_though_transformers_does_not_know_it(tmp_path):
    llm = LLM(drafter_of("mimo-1", tmp_path).target, speculative_config={"adaptive": False, "method": "mtp"})
    [result] = llm.chat([{"role": "user", "content": "hello"}], PARAMS)
    assert result.outputs[0].metrics.draft_tokens > 8
