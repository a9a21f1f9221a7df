"""What a chat template gets to see, and where a prefilled answer goes on."""

import pytest
import transformers

from outrider.serve_app.api.openai.conversation import Tool
from outrider.serve_app.text.tokenizer import Tokenizer
from outrider.workers.core.errors import InvalidRequest
from tests.tiny import TEMPLATE, TOOL_TEMPLATE

HELLO = [{"role": "user", "content": "hello"}]
TRIMMING = "{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}[end]{% endfor %}"
IN_PARTS = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}[end]{% endfor %}"
RESPACING = (
    "{% for m in messages %}{% set thought, end, answer = m.content.rpartition('</think>') %}"
    "{% if end %}<think>\n{{ thought.replace('<think>', '').strip() }}\n</think>\n\n{% endif %}"
    "{{ answer.lstrip() }}|{% endfor %}"
)


def rendered(folder, template, messages, **options):
    tokenizer = Tokenizer(folder, 256, template)
    return tokenizer.decode(tokenizer.encode_chat(messages, **options))


def prefilled(text):
    return [*HELLO, {"role": "assistant", "content": text}]


@pytest.mark.parametrize("arguments", ["", " ", "null", None, "{}", {}])
def test_a_past_call_with_no_arguments_has_an_empty_object(tiny_model, arguments):
    turn = {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": arguments}}]}
    assert rendered(tiny_model, TOOL_TEMPLATE, [turn]) == "assistant: now{}\nassistant:"


def test_a_template_that_knows_no_calls_gets_them_as_text(tiny_model):
    calls = [{"function": {"name": "now", "arguments": '{"in": "Köln"}'}}, {"name": "flat"}]
    assert rendered(tiny_model, TRIMMING, [{"role": "assistant", "content": "Wait.", "tool_calls": calls}]) == (
        '[assistant] Wait.\n<tool_call>\n{"name": "now", "arguments": {"in": "Köln"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "flat", "arguments": {}}\n</tool_call>[end]'
    )


def test_mistrals_template_gets_ids_of_nine_characters_that_still_match(tiny_model):
    template = (
        "{% for m in messages %}{{ m.tool_calls[0].id if m.tool_calls else m.tool_call_id }} {% endfor %}[TOOL_CALLS]"
    )
    call = {"id": "call_0123456789abcdef", "function": {"name": "now"}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": "1"}]
    first, second, _ = rendered(tiny_model, template, turns).split()
    assert first == second and len(first) == 9


def test_a_tool_needs_only_a_name(tiny_model):
    template = "{% for t in tools %}{{ t.function.name + ':' + t.function.description }}"
    template += "{{ t.function.parameters.properties | length }}{% endfor %}"
    tool = Tool.model_validate({"function": {"name": "now"}}).to_definition().for_template()
    assert rendered(tiny_model, template, HELLO, tools=[tool]) == "now:0"


@pytest.mark.parametrize("template", [TEMPLATE, TRIMMING, IN_PARTS])
@pytest.mark.parametrize("text", ["It is", "It is ", "It is\n", "hello", ""])
def test_a_prefill_ends_where_transformers_ends_it(tiny_model, template, text):
    messages = prefilled(text)
    if template is IN_PARTS:
        messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    theirs = transformers.AutoTokenizer.from_pretrained(tiny_model).apply_chat_template
    expected = theirs(messages, chat_template=template, continue_final_message=True, tokenize=False)
    assert rendered(tiny_model, template, messages, continue_final_message=True) == expected


@pytest.mark.parametrize("answer", ["It is", ""])
def test_a_prefill_goes_on_after_a_section_that_the_template_spaces_anew(tiny_model, answer):
    text = rendered(tiny_model, RESPACING, prefilled(f"<think>hm</think>{answer}"), continue_final_message=True)
    assert text == f"hello|<think>\nhm\n</think>\n\n{answer}"


@pytest.mark.parametrize("template", ["{{ messages[0].content }}", "{{ messages[-1].content.split('</think>')[-1] }}"])
def test_a_prefill_of_which_the_template_drops_words_is_refused(tiny_model, template):
    with pytest.raises(InvalidRequest, match=r"^continue_final_message: .* does not show all"):
        rendered(tiny_model, template, prefilled("<think>hm</think>It is"), continue_final_message=True)
