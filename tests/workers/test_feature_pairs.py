"""The first promise for every pair of generation controls, with each source of drafts."""

import threading
from dataclasses import replace
from functools import partial
from itertools import combinations

import pytest

from outrider import SamplingParams
from outrider.serve_app.text.grammars import grammar_for
from outrider.workers.core.request import Spelling, Thinking
from outrider.workers.structured_output.manager import StructuredOutputManager
from outrider.workers.structured_output.matcher import GrammarMatcher
from tests.adapters import save_adapter
from tests.captured import Replayer
from tests.heads.formats import save_drafter
from tests.ranks import Replica
from tests.tiny import (
    BOS,
    Oracle,
    assert_drafts_were_accepted_and_rejected,
    engine_for,
    random_prompt,
    run_requests,
    save_tokenizer,
)
from tests.workers.spec_decode.test_equivalence import TREE, twin

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "tag": {"type": "string", "maxLength": 3}},
    "required": ["ok", "tag"],
    "additionalProperties": False,
}
SPACE = 220
SPELLING = Spelling(special_tokens={BOS: b"<s>"}, strips_first_space=True)
FEATURES = {
    "sampled": {"temperature": 0.8, "top_k": 20},
    "repetition": {"repetition_penalty": 0.7},
    "frequency": {"frequency_penalty": 0.6, "presence_penalty": -1.0},
    "ngrams": {"no_repeat_ngram_size": 2},
    "bias": {"logit_bias": {65: 4.0, 70: 4.0, 90: -100}},
    "min tokens": {"min_tokens": 6, "stop_token_ids": list(range(100, 160)), "stop": ["b", "7"]},
    "samples": {"n": 2},
    "beams": {"num_beams": 2},
    "schema": {"structured_outputs": {"json": SCHEMA}},
    "regex": {"structured_outputs": {"regex": "(abc|abd|x[0-9]){2,4}"}},
    "thinking": {"thinking_token_budget": 4},
    "scores": {"prompt_logprobs": 1, "return_hidden_states": True, "return_logits": [1, 2]},
    "adapter": {"adapter": "any"},
    "spelling": {"stop": ["<s>", " "], "logit_bias": {BOS: 4.0, SPACE: 4.0}, "include_stop_str_in_output": True},
}
CLASHES = [{"sampled", "beams"}, {"schema", "regex"}]
PAIRS = [pair for pair in combinations(FEATURES, 2) if set(pair) not in CLASHES]
GPU_LIKE = {"recorder": Replayer, "async_scheduling": True}


def replies_to_all(engine, adapter, **overrides):
    requests = []
    for seed, (one, other) in enumerate(PAIRS):
        params = SamplingParams(temperature=0, seed=seed, max_tokens=24, logprobs=2)
        params = replace(params, **FEATURES[one] | FEATURES[other] | overrides)
        grammar = params.structured_outputs and grammar_for(params.structured_outputs).lark
        budget = params.thinking_token_budget
        thinking = budget and Thinking(b"<t>", b"</t>", (27, 14, 83, 29), opened=True, budget=budget)
        requests += engine.input_processor.requests(
            random_prompt(5 + seed % 20, seed),
            params,
            grammar=grammar,
            thinking=thinking,
            adapter=params.adapter and adapter,
            spelling=SPELLING if "spelling" in (one, other) else Spelling(),
        )
    return dict(zip(requests, run_requests(engine, requests), strict=True))


def assert_same_as_plain(engine, adapter, oracle=None):
    plain = replies_to_all(engine, adapter, speculation=False, cache_salt="plain")
    if oracle:
        oracle.replies = {request.prompt: reply.tokens for request, reply in plain.items()}
    replies = list(replies_to_all(engine, adapter).values())
    for reply, expected in zip(replies, plain.values(), strict=True):
        assert (reply.tokens, reply.logprobs, reply.scores) == (expected.tokens, expected.logprobs, expected.scores)
        assert reply.finish.reason == expected.finish.reason != "error"
    assert_drafts_were_accepted_and_rejected(replies)
    assert sum(reply.finish.metrics.draft_tokens > 0 for reply in replies) > len(replies) / 2
    return [reply.tokens for reply in replies]


def test_an_oracle_lookup_and_recycling_all_agree(tiny_model, tmp_path):
    oracle, adapter = Oracle(), save_adapter(tiny_model, tmp_path)
    start = partial(engine_for, tiny_model, max_num_seqs=16, max_loras=1)
    expected = assert_same_as_plain(start(oracle), adapter, oracle)
    assert assert_same_as_plain(start(kv_cache_tokens=256, block_size=4), adapter) == expected
    recycling = {"method": "recycling", "tree_width": 3, "tree_depth": 3}
    assert assert_same_as_plain(start(speculation=recycling, **GPU_LIKE), adapter) == expected


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("draft_model", GPU_LIKE), ("eagle", {}), ("eagle3", GPU_LIKE), ("mimo", {}), ("qwen3_5", GPU_LIKE)],
)
def test_each_model_drafter(tmp_path, kind, settings):
    if kind == "draft_model":
        target, head = twin(tmp_path, 0.05, sliding_window=20)
    else:
        drafter = save_drafter(kind, tmp_path)
        target, head = drafter.target, drafter.head
        save_tokenizer(target)
    speculation = TREE | {"model": head and str(head), "num_speculative_tokens": 8}
    engine = engine_for(target, speculation=speculation, max_num_seqs=16, max_loras=1, **settings)
    assert_same_as_plain(engine, save_adapter(target, tmp_path / "adapter"))


def test_no_draft_that_a_grammar_forbids_is_scored_and_forced_tokens_come_in_runs(tmp_path, monkeypatch):
    def masks(guide, tokens, parents, out):
        scored.append((len(tokens), len(guide.permitted(tokens, parents))))
        return real_masks(guide, tokens, parents, out)

    scored, real_masks, (target, head) = [], GrammarMatcher.masks, twin(tmp_path, 0.05)
    monkeypatch.setattr(GrammarMatcher, "masks", masks)
    engine = engine_for(target, speculation=TREE | {"model": str(head)})
    params = SamplingParams(seed=0, structured_outputs={"regex": "([a-c]{2} and so on ){5}"})
    engine.add(engine.input_processor.requests([1], params, grammar=grammar_for(params.structured_outputs).lark)[0])
    updates = []
    while engine.has_work:
        updates += engine.step()
    assert all(rows == permitted for rows, permitted in scored) and min(rows for rows, _ in scored[1:]) < 12
    assert sum(len(update.tokens) for update in updates) == 66 > 4 * len(updates)


def test_a_request_whose_grammar_is_slow_to_compile_holds_up_no_other(tiny_model, monkeypatch):
    compiled, build = threading.Event(), StructuredOutputManager._build
    monkeypatch.setattr(StructuredOutputManager, "_build", lambda *arguments: compiled.wait(60) and build(*arguments))
    engine, params = engine_for(tiny_model), SamplingParams(structured_outputs={"choice": ["yes"]})
    guided, aborted, late = (
        engine.input_processor.requests([1], replace(params, timeout=timeout), grammar='start: "yes"')[0]
        for timeout in (None, None, 0.001)
    )
    [free] = engine.input_processor.requests([1], SamplingParams(max_tokens=9, ignore_eos=True))
    for request in (guided, aborted, late, free):
        engine.add(request)
    ends = {update.id: update.finish.reason for _ in range(20) for update in engine.step() if update.finish}
    assert ends == {late.id: "timeout", free.id: "length"} and engine.stats().waiting == 2
    engine.abort(aborted.id)
    compiled.set()
    replies = {}
    while engine.has_work:
        for update in engine.step():
            update.merge_into(replies)
    assert list(replies) == [guided.id] and len(replies[guided.id].tokens) == 4


def test_on_two_ranks_of_which_only_the_first_has_the_guides_and_penalties(tmp_path):
    target, head = twin(tmp_path, 0.05)
    speculation = TREE | {"model": str(head), "num_speculative_tokens": 6}
    settings = {"tensor_parallel_size": 2, "max_num_seqs": 24, "max_num_batched_tokens": 192}
    [engine] = Replica(target, speculation=speculation, max_loras=1, **settings).engines
    assert_same_as_plain(engine, save_adapter(target, tmp_path / "adapter"))
