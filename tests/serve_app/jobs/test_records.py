"""The one reader of `generate`, `bench` and `train-draft`, against the standard library's."""

import json
import os
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.serve_app.jobs import records
from outrider.serve_app.jobs.prompt_formats import read_file_prompts
from outrider.workers.core.errors import CommandError

VALUES = st.recursive(
    st.none() | st.integers() | st.text('a é,]}"\\\n\u2028'), lambda inner: st.lists(inner, max_size=3)
)
USER = {"role": "user", "content": "hi"}
SYSTEM = {"role": "system", "content": "Be brief."}


def read(path):
    with records.open_records(path) as file:
        first = list(file)
        assert list(file) == first
    return [record.problem or record.fields for record in first]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.dictionaries(st.text("ab["), VALUES, max_size=3), max_size=5), st.sampled_from([None, 2]))
def test_an_array_and_its_lines_read_the_same_across_any_chunks(tmp_path_factory, objects, indent):
    path = tmp_path_factory.getbasetemp() / "records.json"
    lines = "".join(json.dumps(one, ensure_ascii=False) + "\n\n" for one in objects)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_CHUNK_LENGTH", 3)
        for text in (lines, "\n" + json.dumps(objects, indent=indent, ensure_ascii=False) + "\n"):
            path.write_text(text, "utf-8-sig", newline="\r\n")
            assert read(path) == objects


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b'[{"a": 1}, {"a"', "item 2 is not valid JSON"),
        (b'[{"a": 1}', "item 1 is followed by neither"),
        (b'[{"a": 1}]\n[{"a": 1}]', "goes on after its array"),
        (b'[{"a": "' + b"x" * 10**6 + b'"}]', "item 1 is longer than"),
        ('{"a": 1}'.encode("utf-16"), "not UTF-8"),
    ],
    ids=range(5),
)
def test_a_file_that_cannot_be_read_on_is_refused(tmp_path, monkeypatch, content, reason):
    monkeypatch.setattr(records, "MAX_RECORD_LENGTH", 20)
    (tmp_path / "in").write_bytes(content)
    with pytest.raises(CommandError, match=reason):
        read(tmp_path / "in")


def test_a_line_past_the_limit_is_one_bad_line_and_a_pipe_is_read_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_LENGTH", 20)
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=["x" * 100 + '\n{"a": 1}']).start()
    too_long, fine = read(tmp_path / "pipe")
    assert "longer than" in too_long and fine == {"a": 1}


def test_bench_and_training_find_the_prompt_in_every_format(tmp_path, capsys):
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "hi"}]}]
    bodies = [{"messages": [SYSTEM, USER]}, {"system": "Be brief.", "messages": [USER]}]
    bodies += [{"instructions": "Be brief.", "input": "hi"}, {"prompt": "hi"}, {"input": parts}]
    file = [{"custom_id": "1", "body": body} for body in bodies] + [{"conversations": []}, {"turns": ["hi", "more"]}]
    file += [{"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]}]
    (tmp_path / "in.json").write_text(json.dumps(file, indent=1))
    as_parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    found = [prompt.content for prompt in read_file_prompts(tmp_path / "in.json")]
    assert found == [*[[SYSTEM, USER]] * 3, "hi", as_parts, "hi", [USER]]
    assert "skipping 1 conversation(s)" in capsys.readouterr().err
