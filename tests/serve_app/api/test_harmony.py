"""gpt-oss's replies: its markers as special tokens, its channels, and a grammar that waits for the final one."""

import json

import pytest

from outrider.serve_app.text.harmony import HarmonySplitter
from outrider.workers.checkpoint.vocabulary import HARMONY_MARKERS, read_vocabulary
from tests.serve_app.text.test_splitters import cuts, feed, split_calls
from tests.servers import bare_server
from tests.tiny import save_model, save_tokenizer

THOUGHT = "<|channel|>analysis<|message|>a < b <|e<|end|><|start|>assistant"
TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"


def split(pieces):
    return tuple(map("".join, feed(HarmonySplitter(), pieces)))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>Hi <3", ("a < b <|e", "Hi <3")),
        ("<|channel|>final<|message|>Hi", ("", "Hi")),
        (f"{THOUGHT}<|channel|>fin", ("a < b <|e", "")),
        ("No header at all", ("", "No header at all")),
        ("x" * 600 + "<|message|>y", ("", "x" * 600 + "<|message|>y")),
    ],
    ids=["both channels", "no analysis", "cut in a header", "plain", "too long for a header"],
)
def test_the_channels_come_out_the_same_wherever_the_text_is_cut(reply, expected):
    assert {split(pieces) for pieces in cuts(reply)} == {expected}


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        " to=functions.weather<|channel|>commentary json",
        "<|channel|>analysis to=functions.weather",
    ],
)
def test_a_message_to_a_function_is_a_call(header):
    preamble = "<|channel|>commentary<|message|>Let me see.<|end|><|start|>assistant"
    for pieces in cuts(f'{THOUGHT}{preamble}{header}<|message|>{{"days": 3}}'):
        reasoning, answer = split(pieces)
        assert (reasoning, split_calls("openai", [answer])) == (
            "a < b <|e",
            ("Let me see.", [("weather", {"days": 3})]),
        )


def test_the_end_marker_is_text_only_beside_the_others(tmp_path):
    save_tokenizer(tmp_path, special=["<|end|>"])
    assert read_vocabulary(tmp_path, 259).token_bytes[258] == b""


@pytest.mark.parametrize("opening", ["analysis", "final"])
def test_a_schema_binds_the_final_channel(tmp_path, opening):
    markers = sorted(HARMONY_MARKERS)
    save_model(tmp_path, "GptOss", vocab_size=263)
    save_tokenizer(tmp_path, TEMPLATE, markers)
    letter = read_vocabulary(tmp_path, 263).token_bytes.index(opening[:1].encode())
    body = {
        "messages": [{"role": "user", "content": "hello"}],
        "seed": 1,
        "thinking_token_budget": 5,
        "logit_bias": {str(258 + markers.index("<|channel|>")): 20, str(letter): 10},
        "structured_outputs": {"json": {"enum": [{"a": 1}, {"b": 2}]}},
    }
    with bare_server(tmp_path, tool_call_parser="openai") as server:
        [choice] = server.call("/v1/chat/completions", body)[1]["choices"]
    assert json.loads(choice["message"]["content"]) in ({"a": 1}, {"b": 2})
    assert bool(choice["message"].get("reasoning")) == (opening == "analysis")
