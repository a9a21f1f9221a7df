"""Gemma 4's assistant, whose drafts are checked against transformers' model on the target's own KV."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close

from outrider import SamplingParams
from outrider.workers.core.errors import StartupError
from outrider.workers.spec_decode.assistant import AssistantModel
from tests.captured import Replayer
from tests.ranks import Replica
from tests.tiny import (
    GEMMA4,
    GEMMA4_SHARING,
    VOCAB,
    answers,
    assert_drafts_were_accepted_and_rejected,
    engine_for,
    random_prompt,
    redraw,
    run,
    save_model,
)
from tests.workers.test_equivalence import JOBS

CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 13, "centroid_intermediate_top_k": 9}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return folder, save_model(folder, "Gemma4Text", **GEMMA4_SHARING)


def save_assistant(folder, **overrides):
    text = GEMMA4 | {"vocab_size": VOCAB, "hidden_size": 20, "intermediate_size": 28, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.Gemma4AssistantConfig(text_config=text, **{"backbone_hidden_size": 48} | overrides)
    model = transformers.Gemma4AssistantForCausalLM(config).eval()
    if clusters := model.masked_embedding:
        del clusters.token_ordering
    redraw(model)
    if clusters:
        clusters.register_buffer("token_ordering", torch.randperm(VOCAB))
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def their_chain(target, assistant, tokens, depth):
    out = target.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
    kv = dict(out.shared_kv_states)
    kv["sliding_attention"] = tuple(part[:, :, 1 - GEMMA4["sliding_window"] :] for part in kv["sliding_attention"])
    token, state = torch.tensor([tokens[-1:]]), out.last_hidden_state[:, -1:]
    for _ in range(depth):
        joined = torch.cat([target.get_input_embeddings()(token), state], -1)
        out = assistant(inputs_embeds=joined, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=kv)
        token, state = torch.tensor([[7]]), out.last_hidden_state
        yield out.logits[0, 0]


@pytest.mark.parametrize("head", [{}, CLUSTERS], ids=["whole head", "clusters"])
def test_its_logits_match_transformers_also_after_accepted_drafts(target, tmp_path, monkeypatch, head):
    assistant, prompt, seen = save_assistant(tmp_path, **head), random_prompt(40), {}
    forward = AssistantModel.forward

    def noting(self, tokens, before, batch):
        logits, states = forward(self, tokens, before, batch)
        seen.setdefault(int(batch.layout.positions[0]) + 1, []).append(logits[0].clone())
        return logits, states

    speculation = {"model": str(tmp_path), "method": "mtp", "tree_width": 1, "tree_depth": 3}
    engine = engine_for(target[0], speculation=speculation, enforce_eager=True, max_num_seqs=1)
    monkeypatch.setattr(AssistantModel, "forward", noting)
    monkeypatch.setattr(engine._runner._ops, "top_drafts", drafts_of_sevens)
    [reply] = run(engine, (prompt, SamplingParams(seed=0, max_tokens=30, logit_bias={7: 7, 9: 7}, ignore_eos=True)))
    assert len(seen) > 5 and reply.finish.metrics.accepted_tokens > 0
    for length, chain in seen.items():
        expected_chain = their_chain(target[1], assistant, (prompt + reply.tokens)[:length], len(chain))
        for logits, expected in zip(chain, expected_chain, strict=True):
            assert logits.isfinite().sum() == (9 * 20 if head else VOCAB)
            assert_close(logits[logits.isfinite()], expected[logits.isfinite()], atol=1e-3, rtol=0)


def drafts_of_sevens(logits, table, req_indices, positions, token_ids, count):
    return torch.arange(7, 7 + count, dtype=torch.int32).repeat(len(logits), 1), torch.full((len(logits), count), 0.9)


@pytest.mark.parametrize(
    "settings", [{"tensor_parallel_size": 2}, {}, {"recorder": Replayer, "async_scheduling": True}]
)
def test_it_changes_no_answer(target, tmp_path, settings):
    save_assistant(tmp_path, **CLUSTERS)
    jobs = [(prompt, replace(params, max_tokens=30, temperature=3.0, top_k=0, top_p=1)) for prompt, params in JOBS[:4]]
    settings = settings | {"speculation": {"model": str(tmp_path)}, "kv_cache_tokens": 160, "block_size": 4}
    engine = Replica(target[0], **settings).engines[0] if "tensor_parallel_size" in settings else None
    engine = engine or engine_for(target[0], **settings)
    alone = [run(engine, (prompt, replace(params, speculation=False)))[0] for prompt, params in jobs]
    replies = run(engine, *jobs)
    assert answers(replies) == answers(alone)
    assert_drafts_were_accepted_and_rejected(replies)


def test_one_for_another_model_is_refused(target, tmp_path):
    save_assistant(tmp_path, backbone_hidden_size=64)
    with pytest.raises(StartupError, match="made for a Gemma 4 of hidden size 64"):
        engine_for(target[0], speculation={"model": str(tmp_path)})
