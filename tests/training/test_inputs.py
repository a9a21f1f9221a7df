import json
import random

import pytest

from outrider.serve_app.jobs.prompt_formats import FilePrompt, read_file_prompts
from outrider.serve_app.text.tokenizer import Tokenizer
from outrider.training import prompts as prompts_module
from outrider.training.acceptance import count_steps
from outrider.training.openings import opening
from outrider.training.prompts import read_prompts
from outrider.training.questions import Questions
from outrider.workers.core.errors import StartupError
from tests.tiny import save_tokenizer
from tests.training.runs import train_draft

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
LINES = [
    {"prompt": "Why?"},
    {"messages": [USER, REPLY]},
    {"conversations": [{"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, "abcd", strict=True)]},
]


CONTENTS = [
    "Why?",
    [USER],
    [{"role": role, "content": text} for role, text in zip(["user", "assistant", "user"], "abc", strict=True)],
]


def prompts_of(records):
    contents = (record.get("prompt") or record["messages"] for record in records)
    return read_prompts((FilePrompt(f"line {number}", one) for number, one in enumerate(contents, 1)), "data")


def test_three_formats_read_the_same_from_any_editor(tmp_path):
    plain, windows, lines = tmp_path / "plain", tmp_path / "windows", [*map(json.dumps, LINES)]
    plain.write_text("\n".join(lines))
    windows.write_bytes(("\ufeff" + "\r\n\r\n".join(lines + lines[:1]) + "\r\n").encode())
    first, second = (read_prompts(read_file_prompts(path), "data") for path in (plain, windows))
    shared = [{"role": role, "content": text} for role, text in zip(["user", "assistant", "user"], "abc", strict=True)]
    assert sorted((one.content for one in first.items), key=len) == [[USER], shared, "Why?"]
    assert first.digest == second.digest
    assert [one.content for one in first.items] == [one.content for one in second.items]


def test_what_pandas_writes_for_a_missing_value_is_absent(tmp_path):
    missing = {"prompt": float("nan"), "messages": float("nan"), "conversations": None}
    (tmp_path / "data").write_text("\n".join(json.dumps(missing | line) for line in LINES))
    assert [found.content for found in read_file_prompts(tmp_path / "data")] == CONTENTS


def test_a_large_file_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(prompts_module, "MAX_CHARACTERS", 3000)
    kept = [int(one.content) for one in prompts_of({"prompt": str(number)} for number in range(1000, 5000)).items]
    assert 120 < len(kept) <= 3000 // 12 and min(kept) < 1200 and max(kept) > 4800


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("{", "line 3 is not valid JSON"),
        ('{"text": "a"}', "line 3 needs one of"),
        ('{"prompt": " "}', "line 3: prompt: must be"),
        ('{"messages": "a"}', "line 3: messages: must be a list"),
        (json.dumps({"messages": [{"role": "user", "content": [IMAGE]}]}), "line 3 has an image"),
        ('{"conversations": [{"from": "human", "value": 1}]}', "line 3: conversations: turn 1 needs texts"),
        ('{"prompt": "a"}', "at least two different prompts"),
    ],
)
def test_a_bad_line_is_named_before_anything_starts(tmp_path, line, reason):
    (tmp_path / "data").write_text(f'{{"prompt": "a"}}\n\n{line}\n')
    code, _, said = train_draft("no model", "--data", tmp_path / "data", "--output", tmp_path / "head")
    assert code == 1 and reason in said and [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--minutes", "nan"], "--minutes must be above 0"),
        (["--max-disk-gb", "0"], "--max-disk-gb must be above 0"),
        (["--work-dir", "head/work"], "outside the output folder"),
        (["--port", "1"], "takes no --port"),
        (["--num-workers", "2", "--tensor-parallel-size", "2"], "each Ray worker has one device"),
    ],
)
def test_bad_flags(tmp_path, monkeypatch, flags, reason):
    monkeypatch.chdir(tmp_path)
    code, _, said = train_draft("no model", "--output", "head", *flags)
    assert code == 1 and reason in said


def test_a_long_conversation_is_cut_and_a_long_prompt_is_skipped(tmp_path, caplog):
    save_tokenizer(tmp_path)
    tokenizer, long = Tokenizer(tmp_path, 256), {"role": "user", "content": "x" * 100}
    records = [{"prompt": "a"}, {"messages": [long]}, {"messages": [USER, REPLY, long]}]
    questions = Questions(prompts_of(records), tokenizer, 50, rank=0, workers=1)
    asked = [*questions.held_out(), *filter(None, map(questions.number, range(4)))]
    assert {tokenizer.decode(one.tokens) for one in asked} == {"<s>user: a\nassistant:", "<s>user: Hi\nassistant:"}
    assert caplog.messages == ["notice: skipping line 2: it has 118 tokens, and the limit is 50"]
    with pytest.raises(StartupError, match="too few of the prompts"):
        Questions(prompts_of(records[:2]), tokenizer, 50, rank=0, workers=1)


def test_a_model_with_no_chat_template_continues_texts(tmp_path):
    save_tokenizer(tmp_path, template=None)
    tokenizer = Tokenizer(tmp_path, 256)
    question = Questions(None, tokenizer, 200, rank=0, workers=1).number(7)
    assert (tokenizer.decode(question.tokens), question.opening) == ("<s>" + opening(random.Random("7")), None)


def test_steps_are_counted_as_a_server_takes_them():
    right = [[bool(int(digit)) for digit in level] for level in ("1100101", "0110000")]
    assert count_steps(right) == [4, 3, 1]  # the steps start at tokens 0, 3, 4 and 6
