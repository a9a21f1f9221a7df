"""Templates that lack something still show a whole conversation, and its earlier turns stay as they were."""

import pytest

from tests.serve_app.text.test_messages import rendered

TOOLS = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]
SHOWS_TOOLS = "{% for tool in tools or () %}[tool {{ tool.function.name }}]{% endfor %}"
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


def with_calls(check="", call="{{ call.function.arguments.a }}", result=""):
    return (
        f"{SHOWS_TOOLS}{{% for m in messages %}}{check}[{{{{ m.role }}}}]{result}{{{{ m.content }}}}"
        f"{{% for call in m.tool_calls %}}<{call}>{{% endfor %}}{{% endfor %}}"
    )


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


def call(id_):
    return {"id": id_, "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}


TURNS = [
    {"role": "system", "content": "Rules."},
    {"role": "user", "content": "Go."},
    {"role": "assistant", "content": "", "tool_calls": [call("first"), call("second")]},
    {"role": "tool", "tool_call_id": "first", "content": "1"},
    {"role": "tool", "tool_call_id": "second", "content": "2"},
    {"role": "system", "content": "Stop."},
]
OPENING = "[tool f][system]Rules.[user]Go."


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            with_calls(refusing("m.tool_calls and m.tool_calls | length > 1")),
            f"{OPENING}[assistant]<1>[tool]1[assistant]<1>[tool]2[system]Stop.",
        ),
        (
            with_calls(refusing("m.role == 'system' and not loop.first")),
            f"{OPENING}[assistant]<1><1>[tool]1[tool]2\n\nStop.",
        ),
        (
            "{# <|tool_calls_section_begin|> #}" + with_calls(call="{{ call.id }}", result="{{ m.tool_call_id }}"),
            f"{OPENING}[assistant]<functions.f:0><functions.f:1>[tool]functions.f:01[tool]functions.f:12[system]Stop.",
        ),
    ],
    ids=["one call a turn", "one system message", "Kimi's ids"],
)
def test_what_a_template_lacks_is_made_up_for(tiny_model, template, expected):
    assert rendered(tiny_model, template, TURNS, tools=TOOLS) == expected
    for count in (2, 5):
        assert expected.startswith(rendered(tiny_model, template, TURNS[:count], tools=TOOLS))


def test_a_template_with_no_tools_gets_them_and_their_calls_as_text(tiny_model):
    first, last = (rendered(tiny_model, PLAIN, turns, tools=TOOLS) for turns in (TURNS[:2], TURNS[:5]))
    assert first.count("[assistant]<tool_call>") == 2 and first.endswith("[user]Go.")
    assert first.startswith('[system]Rules.\n\nYou can call these tools:\n{"name": "f"')
    written = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    results = "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>"
    assert last == f"{first}[assistant]{written}\n{written}[user]{results}"
