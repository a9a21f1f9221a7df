"""The file of `--system-prompts`, and the prefixes that are pinned for it."""

import json

import pytest

from outrider.serve_app.deploy.pinning import pinned
from outrider.serve_app.generation.request import Messages
from outrider.serve_app.generation.served_model import ServedModel
from outrider.serve_app.settings.options import read_options
from outrider.serve_app.text.tokenizer import Tokenizer
from outrider.workers.core.errors import InvalidRequest, StartupError

TASKS = {"7": "Be brief.\nBe kind.", "no": "Café 😀"}


@pytest.fixture
def read(tmp_path, tiny_model):
    def read(text, name="tasks.yaml", encoding="utf-8", **options):
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
        return read_options({"model": tiny_model, "system_prompts": str(tmp_path / name), **options})

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "version: 1\ntasks:\n  7: |-\n    Be brief.\n    Be kind.\n  no: Café 😀\n",
        '- {task_id: 7, prompt: "Be brief.\\nBe kind."}\n- task_id: no\n  prompt: Café 😀\n',
        json.dumps({"version": 1, "tasks": TASKS}, indent="\t"),
        json.dumps([{"task_id": 7, "prompt": TASKS["7"]}, {"task_id": "no", "prompt": TASKS["no"]}]),
    ],
)
def test_every_form_of_version_1_gives_the_same_tasks(read, text, encoding):
    assert read(text, encoding=encoding).tasks == TASKS


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "holds no tasks"),
        ("tasks: {}", "has 0 tasks"),
        (json.dumps({"tasks": dict.fromkeys(range(1025), "a")}), "from 1 to 1024"),
        (" " * (5 << 20), "larger than 4 MiB"),
        ("version: 2\nprompts: {a: b}", "has version '2'"),
        ("task: {a: b}", "did you mean tasks"),
        ('[{"task_id": 1, "promt": "a"}]', r"did you mean prompt\?\) in entry 1"),
        ('[{"task_id": 1}]', "entry 1 must have"),
        ('[{"task_id": 1.5, "prompt": "a"}]', "id must be a whole number or a text"),
        ('[{"task_id": 1, "prompt": "a"}, {"task_id": "1", "prompt": "b"}]', "'1' is given twice"),
        ('{"tasks": {"a": "b", "a": "c"}}', "'a' is given twice"),
        ("tasks:\n  a: b\n  a: c", "'a' is given twice"),
        ("tasks:\n  a:", "task 'a' must be a text"),
        ("tasks:\n  a: null", "task 'a' must be a text"),
        ("tasks:\n  a: Note: be brief", "line 2"),
        ("tasks:\n  a: {{name}}", "line 2: put a text"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_file(read, text, reason):
    with pytest.raises(StartupError, match=f"tasks.yaml: .*{reason}"):
        read(text)


@pytest.mark.parametrize("form", ["tasks:\n  support: {}\n", "- task_id: support\n  prompt: {}\n"])
@pytest.mark.parametrize(
    "prompt",
    [
        "You are the #1 assistant. Be brief.",
        "You are\n    the #1 assistant.",
        "You are the\n    #1 assistant.",
        "#1 assistant,\n    that is you.",
        "#1 assistant",
        "!Important be brief.",
        "! Be brief.",
        "!!! Be brief.",
        '!include "prompt.txt"',
        "&co is our name.",
        "*Always* be brief.",
        "[Be brief]",
        "> Be brief.",
        "@user is your friend.",
    ],
)
def test_a_prompt_that_yaml_would_not_read_whole_must_be_quoted(read, form, prompt):
    with pytest.raises(StartupError, match="put the prompt in quotes"):
        read(form.format(prompt))
    assert read(form.format(json.dumps(prompt))).tasks == {"support": prompt}


def test_comments_anchors_and_wrapped_lines_that_lose_nothing(read):
    text = """
version: 1  # may be left out
tasks:  # ours
  # a comment
  quoted: "You are #1."  # a comment
  block: |-  # a comment
    # Rules
    You are #1.
  plain: Write C# & more!
    # a comment
  first: &same Be
    brief.
  #off: Be long.
  second: *same
"""
    assert read(text).tasks == {
        "quoted": "You are #1.",
        "block": "# Rules\nYou are #1.",
        "plain": "Write C# & more!",
        "first": "Be brief.",
        "second": "Be brief.",
    }
    assert read("- task_id: 7  # a comment\n  prompt: Be brief.").tasks == {"7": "Be brief."}


def test_a_missing_file_broken_json_and_a_prompt_past_the_context(read):
    with pytest.raises(StartupError, match="cannot read /no/such"):
        read_options({"model": "any", "system_prompts": "/no/such"})
    with pytest.raises(StartupError, match=r"not valid JSON: .* line 1"):
        read('{"tasks": {"a": "b"}', "tasks.json")
    with pytest.raises(StartupError, match="task 'a' has 266 tokens, and the context is 256"):
        pinned(read(f"tasks: {{a: {'x' * 250}}}"))


def test_the_text_and_the_start_of_the_template_are_pinned(read, tiny_model):
    text, decode = "Answer in one line.", Tokenizer(tiny_model, 256).decode
    prompts = pinned(read(f"tasks: {{a: {text}, b: {text}}}")).engine.pinned_prompts
    assert list(map(decode, prompts)) == [f"<s>{text}", f"<s>system: {text}\nuser: "]


@pytest.mark.parametrize("template", ["{{ messages[-1].content }}", "{{ raise_exception('no system role') }}"])
def test_a_template_with_no_system_message_never_drops_a_task_silently(read, template):
    config = pinned(read("tasks: {a: Answer in one line.}", chat_template=template))
    assert len(config.engine.pinned_prompts) == 1
    with pytest.raises(InvalidRequest, match="system"):
        ServedModel.load(config).encode_messages(Messages([{"role": "user", "content": "hi"}]), task_id="a")
