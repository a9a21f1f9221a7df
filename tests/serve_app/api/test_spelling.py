"""The text of a reply, against what `tokenizers` decodes, on a model with a SentencePiece tokenizer."""

import json

import pytest
import tokenizers

from outrider import LLM, SamplingParams
from tests.servers import bare_server
from tests.tiny import save_model, save_sentencepiece

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    size = save_sentencepiece(folder)
    save_model(folder, vocab_size=size, bos_token_id=0, eos_token_id=1)
    return folder


@pytest.fixture(scope="module")
def theirs(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def server(folder):
    with bare_server(folder, kv_cache_tokens=1024, cpu_threads=1) as server:
        yield server


@pytest.fixture(scope="module")
def saying(theirs):
    """Fields that make the model say these pieces, once each and in this order."""

    def fields(*pieces):
        biases = {theirs.token_to_id(piece): 100 - 20 * place for place, piece in enumerate(pieces)}
        return {"logit_bias": biases, "no_repeat_ngram_size": 1, "max_tokens": len(pieces), "temperature": 0}

    return fields


def chat(server, **fields):
    """The content, which must be the same streamed and whole, the ids and the finish reason."""
    request = {"model": "tiny", "messages": HELLO, "extra_body": fields | {"return_token_ids": True}}
    [whole] = server.client.chat.completions.create(**request).choices
    chunks = server.client.chat.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.message.content
    return whole.message.content, whole.token_ids, whole.finish_reason


def test_a_new_turn_loses_its_first_space_and_a_text_that_goes_on_keeps_it(server, folder, theirs, saying):
    fields = saying("▁yes", "▁no")
    content, ids, _ = chat(server, **fields)
    assert content == theirs.decode(ids) == "yes no"
    prefilled = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert chat(server, **fields, messages=prefilled, continue_final_message=True)[0] == " yes no"
    assert server.call("/v1/completions", fields | {"prompt": "Hi"})[1]["choices"][0]["text"] == " yes no"
    llm = LLM(folder, kv_cache_tokens=1024, cpu_threads=1)
    assert llm.chat(HELLO, SamplingParams(**fields))[0].outputs[0].text == "yes no"
    assert llm.generate("Hi", SamplingParams(**fields))[0].outputs[0].text == " yes no"


def test_a_stop_string_does_not_see_the_space_that_is_lost(server, saying):
    assert chat(server, **saying("▁yes", "▁no"), stop=" ")[::2] == ("yes", "stop")


@pytest.mark.parametrize(
    ("structure", "expected"),
    [({"choice": ["yes", "no"]}, "yes"), ({"regex": " yes"}, " yes"), ({"json": {"const": "a"}}, json.dumps("a"))],
)
def test_a_grammar_binds_the_text_without_that_space(server, theirs, structure, expected):
    biases = {theirs.token_to_id("▁yes"): 100, theirs.token_to_id("▁"): 50}
    content, ids, reason = chat(server, structured_outputs=structure, logit_bias=biases, temperature=0)
    assert (content, reason) == (expected, "stop")
    assert theirs.decode(ids) == expected and theirs.id_to_token(ids[0]).startswith("▁")


@pytest.mark.parametrize(
    ("fields", "content", "tokens"),
    [
        ({}, "yes no", 4),
        ({"stop": "<|turn|>"}, "yes", 2),
        ({"stop": "s<|turn|> n"}, "ye", 3),
        ({"stop": "<|turn|> never"}, "yes no", 4),
        ({"stop": "<|turn|>", "min_tokens": 2}, "yes no", 4),
        ({"stop": "<|turn|>", "include_stop_str_in_output": True}, "yes<|turn|>", 2),
        ({"stop": " n", "no_stop_trim": True}, "yes n", 3),
        ({"stop": "|turn", "skip_special_tokens": False}, "yes<", 2),
        ({"skip_special_tokens": False}, "yes<|turn|> no", 4),
    ],
)
def test_special_tokens_and_stops(server, saying, fields, content, tokens):
    text, ids, reason = chat(server, **saying("▁yes", "<|turn|>", "▁no", "</s>"), **fields)
    assert (text, len(ids), reason) == (content, tokens, "stop")


def test_with_special_tokens_and_the_stop_the_text_is_all_the_tokens(server, theirs, saying):
    fields = saying("▁yes", "<|turn|>", "▁no", "</s>") | {"skip_special_tokens": False}
    content, ids, _ = chat(server, **fields, include_stop_str_in_output=True)
    assert content == theirs.decode(ids, skip_special_tokens=False) == "yes<|turn|> no</s>"
    [choice] = server.call("/v1/completions", fields | {"prompt": "Hi", "logprobs": 0})[1]["choices"]
    assert choice["logprobs"]["text_offset"][:3] == [choice["text"].index(text) for text in (" yes", "<|", " no")]
