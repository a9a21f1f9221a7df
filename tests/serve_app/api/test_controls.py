"""Penalties, beams, scores and system prompts through the openai client, against transformers."""

import json
from types import SimpleNamespace

import openai
import pytest
import torch

from outrider.serve_app.api.openai.logprobs import CompletionLogprobs
from outrider.serve_app.generation.events import TokenDelta
from outrider.workers.core.outputs import TokenLogprobs
from outrider.workers.core.request import Spelling
from tests.servers import bare_server
from tests.tiny import BOS, EOS, edit_json, random_prompt, save_model, save_tokenizer

HELLO = [{"role": "user", "content": "hello"}]
PROMPT = random_prompt(40)
TASKS = {
    "1": "Answer as a lighthouse keeper would, in one line. ",
    "poet": "Answer in verse, and never use the letter e. ",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tokenizer(folder)
    model = save_model(folder).requires_grad_(False)
    edit_json(folder / "generation_config.json", repetition_penalty=1.25)
    return folder, model


@pytest.fixture(scope="module")
def server(models):
    (file := models[0] / "tasks.json").write_text(json.dumps({"version": 1, "tasks": TASKS}))
    options = {"system_prompts": str(file), "api_key": ["one", "two"], "max_num_batched_tokens": 24}
    options |= {"kv_cache_tokens": 4096, "speculative_config": {"adaptive": False, "num_speculative_tokens": 8}}
    with bare_server(models[0], **options) as server:
        file.unlink()
        yield server
        server.wait_until_clean()


def complete(server, prompt=PROMPT, stream=False, **fields):
    fields = {"temperature": 0, "return_token_ids": True} | fields
    return server.client.completions.create(model="tiny", prompt=prompt, stream=stream, extra_body=fields)


def chat(server, messages=HELLO, stream=False, **fields):
    fields = {"temperature": 0, "max_tokens": 16, "return_token_ids": True} | fields
    return server.client.chat.completions.create(model="tiny", messages=messages, stream=stream, extra_body=fields)


def tokenize(server, **fields):
    return server.call("/tokenize", fields)[1]["tokens"]


def generated(model, prompt, **settings):
    settings = {"do_sample": False, "pad_token_id": 258, "max_new_tokens": 16, "repetition_penalty": 1.25} | settings
    return model.generate(torch.tensor([prompt]), **settings)[:, len(prompt) :].tolist()


def logprobs_of(model, tokens):
    """Of every token at each place but the first, and of the ones that are there."""
    table = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)
    return table, table[range(len(table)), tokens[1:]].tolist()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),  # generation_config.json's penalty
        ({"repetition_penalty": 0.6}, None),
        ({"repetition_penalty": 0.5, "no_repeat_ngram_size": 2}, None),
        ({"logit_bias": {"3": 4.5}}, {"sequence_bias": [[[3], 4.5]]}),
    ],
)
def test_penalties_on_both_routes_match_transformers(server, models, ours, theirs):
    prompt = tokenize(server, messages=HELLO)
    [expected] = generated(models[1], prompt, **theirs or ours)
    assert [one.choices[0].token_ids for one in (chat(server, **ours), complete(server, prompt, **ours))] == 2 * [
        expected
    ]


@pytest.mark.parametrize("penalty", [{"frequency_penalty": 0.5}, {"presence_penalty": 2}, {"repetition_penalty": 1.5}])
def test_a_loop_under_a_penalty_equals_plain_and_differs_from_none(server, penalty):
    loop = {"logit_bias": {"3": 5, "9": 5}, "repetition_penalty": 1, "max_tokens": 40, "logprobs": 1}
    free, plain = complete(server, **loop), complete(server, **loop | penalty, speculation=False)
    fast = complete(server, **loop | penalty)
    assert fast.choices == plain.choices != free.choices
    assert 0 < fast.metrics["accepted_tokens"] < fast.metrics["draft_tokens"]


def test_min_tokens_holds_back_eos_and_stop_strings(server):
    for count in range(1, 13):
        [choice] = chat(server, logit_bias={str(EOS): 100}, min_tokens=count).choices
        assert (len(choice.token_ids), choice.token_ids[-1], choice.finish_reason) == (count + 1, EOS, "stop")
    fields = {"logit_bias": {str(tokenize(server, prompt="x")[1]): 100}, "stop": "xx", "min_tokens": 3}
    assert complete(server, **fields).choices[0].text == "xxx"
    assert "".join(chunk.choices[0].text for chunk in complete(server, stream=True, **fields)) == "xxx"


def test_beams_match_transformers_and_come_whole_in_a_stream(server, models):
    prompt, fields = tokenize(server, messages=HELLO), {"num_beams": 4, "length_penalty": 2.0}
    expected = generated(models[1], prompt, num_return_sequences=4, **fields)
    reply = chat(server, n=2, **fields)
    assert [choice.token_ids for choice in reply.choices] == expected[:2]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 32)
    for choice in reply.choices:
        taken = logprobs_of(models[1], prompt + choice.token_ids)[1][len(prompt) - 1 :]
        assert choice.logprobs is None and choice.cumulative_logprob == pytest.approx(sum(taken), abs=1e-2)
    chunks = complete(server, prompt, stream=True, use_beam_search=True, n=4, best_of=4, length_penalty=2)
    assert {one.index: one.token_ids for chunk in chunks for one in chunk.choices} == dict(enumerate(expected))


def test_what_lm_eval_sends_gets_transformers_loglikelihoods(server, models):
    greedy = PROMPT + generated(models[1], PROMPT, repetition_penalty=1.0, max_new_tokens=5)[0]
    prompts = [greedy, [*PROMPT, 7, 8, 9], random_prompt(100, 1)]
    body = {"model": "tiny", "prompt": prompts, "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234}
    for _ in ("cold", "cached"):
        choices, feedback = server.client.completions.create(**body, echo=True).choices, []
        for prompt, choice in zip(prompts, choices, strict=True):
            taken, tops = choice.logprobs.token_logprobs[40:-1], choice.logprobs.top_logprobs[40:-1]
            assert taken == pytest.approx(logprobs_of(models[1], prompt)[1][39:], abs=1e-3)
            feedback.append(all(one == max(top.values()) for one, top in zip(taken, tops, strict=True)))
        assert feedback == [True, False, False]


@pytest.mark.parametrize("max_tokens", [0, 6])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_of_a_batch_streamed_or_not(server, as_ids, max_tokens):
    texts, shown = ["aé中b", "x" * 200], "<s>" if as_ids else ""
    prompts = [tokenize(server, prompt=text) for text in texts] if as_ids else texts
    fields = {"logprobs": 20, "n": 2, "ignore_eos": True}
    whole = complete(server, prompts, echo=True, max_tokens=max_tokens, **fields)
    endings = [one.text if max_tokens else "" for one in complete(server, prompts, max_tokens=6, **fields).choices]
    assert [one.text for one in whole.choices] == [shown + texts[at // 2] + end for at, end in enumerate(endings)]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (209, 4 * max_tokens)
    first = whole.choices[0].logprobs
    assert (first.tokens[:2], first.token_logprobs[0], first.top_logprobs[0]) == (["<s>", "a"], None, None)
    offsets = [0, *(len(shown) + at for at in (0, 1, 1, 2, 2, 2, 3, 4))]
    assert first.text_offset[:9] == offsets[: 8 + max_tokens] and len(first.tokens) == 8 + max_tokens
    assert whole.choices[0].cumulative_logprob == pytest.approx(sum(first.token_logprobs[8:]))

    parts = [one.choices[0] for one in complete(server, prompts, True, echo=True, max_tokens=max_tokens, **fields)]
    for choice in whole.choices:
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        for name, column in choice.logprobs:
            assert [value for part in own for value in getattr(part.logprobs, name)] == column
        assert (own[-1].finish_reason, own[-1].cumulative_logprob) == ("length", choice.cumulative_logprob)


def test_echo_alone_needs_no_scores(server):
    [chunk] = complete(server, "as it is", stream=True, echo=True, max_tokens=0, logit_bias={str(EOS): 100})
    assert (chunk.choices[0].text, chunk.choices[0].logprobs, chunk.choices[0].finish_reason) == (
        "as it is",
        None,
        "length",
    )


@pytest.mark.parametrize("stream", [False, True])
def test_the_scores_of_a_prompt_match_transformers(server, models, stream):
    prompt = tokenize(server, messages=HELLO)
    theirs = models[1](torch.tensor([prompt]), labels=torch.tensor([prompt]), output_hidden_states=True)
    table, taken = logprobs_of(models[1], prompt)
    fields = {"prompt_logprobs": 2, "return_loss": True, "return_hidden_states": True, "stream": stream}
    chatted = chat(server, max_tokens=0, return_logits=True, **fields)
    completed = complete(server, prompt, return_logits=[7, 2], num_beams=2, **fields)
    [chatted], [completed] = (chatted, completed) if stream else ([chatted], [completed])
    [one], [other] = chatted.choices, completed.choices
    assert (one.token_ids, one.loss, one.hidden_states) == ([], other.loss, other.hidden_states)
    assert one.hidden_states == pytest.approx(theirs.hidden_states[-1][0, -1].tolist(), abs=1e-3)
    assert one.logits == pytest.approx(theirs.logits[0, -1].tolist(), abs=1e-3)
    assert other.logits == [one.logits[7], one.logits[2]]
    assert [-loss for loss in one.loss["per_token"]] == pytest.approx(taken, abs=1e-3)
    assert (one.loss["mean"], one.loss["total"]) == pytest.approx((theirs.loss.item(), -sum(taken)), abs=1e-2)

    assert chatted.prompt_logprobs == other.prompt_logprobs and chatted.prompt_logprobs[0] is None
    for token, row, entry in zip(prompt[1:], table, chatted.prompt_logprobs[1:], strict=True):
        ranks = {token: None} | dict(zip(row.topk(2).indices.tolist(), (1, 2), strict=True))
        assert [(int(key), value["rank"]) for key, value in entry.items()] == list(ranks.items())
        assert [value["logprob"] for value in entry.values()] == pytest.approx(row[list(ranks)].tolist(), abs=1e-3)
    assert chatted.prompt_logprobs[1][str(prompt[1])]["decoded_token"] == "u"


def test_a_prompt_of_one_token_has_no_mean_loss(server):
    [choice] = complete(server, [BOS], max_tokens=0, return_loss=True).choices
    assert choice.loss == {"total": 0, "mean": None, "per_token": []}


def test_the_better_of_two_tokens_that_are_spelt_alike_stays_and_logprobs_are_finite():
    model = SimpleNamespace(token_bytes=[b"a", b"a", b"b", b"c"], bytes_of=[b"a", b"a", b"b", b"c"].__getitem__)
    scores = TokenLogprobs(-2.0, [(0, -1.0), (1, -2.0), (2, float("-inf")), (3, float("nan"))])
    columns = CompletionLogprobs(model, Spelling(), 4).render(TokenDelta(0, [1], [scores], []), None)
    assert (columns["token_logprobs"], columns["top_logprobs"]) == ([-2], [{"a": -1, "b": -9999, "c": -9999}])


@pytest.mark.parametrize(("key", "task_id"), [("one", 1), ("two", "1"), ("two", "poet")])
def test_a_task_is_its_text_and_is_cached_from_the_first_request_under_any_key(server, key, task_id):
    text, caller = TASKS[str(task_id)], SimpleNamespace(client=server.client.with_options(api_key=key))
    own = [{"role": "system", "content": "Be brief."}, *HELLO]
    for messages in (HELLO, own):
        spelt_out = [{"role": "system", "content": text}, *messages]
        reply = chat(caller, messages, task_id=task_id, cache_salt=str(messages))
        assert reply.usage.prompt_tokens_details.cached_tokens >= len(text) // 16 * 16 > 0
        assert reply.choices == chat(server, spelt_out).choices
        assert tokenize(server, messages=messages, task_id=task_id) == tokenize(server, messages=spelt_out)
    tokens = tokenize(server, prompt=text + "go")
    assert tokenize(server, prompt="go", task_id=task_id) == tokens
    for prompt in ("go", tokens[-2:]):
        reply = complete(caller, prompt, task_id=task_id, cache_salt=str(prompt))
        assert reply.usage.prompt_tokens_details.cached_tokens == (1 + len(text)) // 16 * 16
        assert reply.choices == complete(server, tokens).choices
    assert complete(caller, "go", task_id=task_id, echo=True, max_tokens=0).choices[0].text == text + "go"


@pytest.mark.parametrize("task_id", [2, "", "Poet", True, 1.5])
def test_an_unknown_task_is_a_400(server, task_id):
    for ask in (chat, complete):
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(server, task_id=task_id)
        assert refusal.value.param == "task_id"
