import inspect
import itertools
import sys

import numpy as np
import pytest

from outrider import LLM, SamplingParams
from tests.images.pictures import message, noise, save_qwen_vl
from tests.serve_app.api.test_api import BAD_MESSAGES

PARAMS = SamplingParams(seed=1, max_tokens=10, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model, max_num_seqs=3, speculative_config={"num_speculative_tokens": 3})


def test_texts_ids_and_conversations_agree(llm):
    [chat] = llm.chat([{"role": "user", "content": [{"type": "text", "text": "hi"}]}], PARAMS)
    text, ids, other = llm.generate(["user: hi\nassistant:", np.array(chat.prompt_token_ids), "other"], PARAMS)
    assert chat.outputs[0].token_ids == text.outputs[0].token_ids == ids.outputs[0].token_ids
    assert chat.outputs[0].text == text.outputs[0].text != other.outputs[0].text
    assert (chat.num_cached_tokens, ids.num_cached_tokens) == (0, 16)


def test_each_prompt_may_have_its_own_settings(llm):
    first, second = llm.generate(["a", "a"], [PARAMS, SamplingParams(n=3, max_tokens=2, logprobs=0, ignore_eos=True)])
    assert [len(one.token_ids) for one in first.outputs + second.outputs] == [10, 2, 2, 2]
    assert first.outputs[0].logprobs is None and len(second.outputs[2].logprobs) == 2


def test_scores_and_beams(llm):
    scored = SamplingParams(
        max_tokens=4, num_beams=3, n=2, prompt_logprobs=2, return_hidden_states=True, return_logits=True
    )
    beams, plain = llm.generate(["abc"] * 2, [scored, PARAMS])
    assert (plain.prompt_logprobs, plain.hidden_state, plain.logits, plain.outputs[0].cumulative_logprob) == (None,) * 4
    assert [one and len(one.top) for one in beams.prompt_logprobs] == [None, 2, 2, 2]
    assert (len(beams.hidden_state), len(beams.logits)) == (48, 260)
    best = beams.outputs[0]
    [again] = llm.generate(
        beams.prompt_token_ids + best.token_ids, SamplingParams(max_tokens=1, prompt_logprobs=0, logprobs=0)
    )
    assert best.cumulative_logprob == pytest.approx(sum(one.logprob for one in again.prompt_logprobs[4:]), abs=1e-3)
    assert again.outputs[0].cumulative_logprob == again.outputs[0].logprobs[0].logprob


@pytest.mark.parametrize(("turn", "words"), BAD_MESSAGES)
def test_a_message_that_the_server_refuses_is_refused(llm, turn, words):
    with pytest.raises(ValueError, match=f"^messages: .*{words}"):
        llm.chat([turn])


def test_a_prompt_with_an_image_is_never_truncated(tmp_path):
    save_qwen_vl(tmp_path)
    llm = LLM(tmp_path, kv_cache_tokens=1024)
    messages = message(noise(56, 56), "?")
    length = len(llm.chat(messages, SamplingParams(max_tokens=1, truncate_prompt_tokens=-1))[0].prompt_token_ids)
    with pytest.raises(ValueError, match="truncate_prompt_tokens: cannot cut a prompt with images"):
        llm.chat(messages, SamplingParams(truncate_prompt_tokens=length - 1))


def test_mistakes_are_value_errors_that_name_the_field(llm, tiny_model):
    with pytest.raises(ValueError, match="prompt: token ids"):
        llm.generate([[1], [9999]])
    with pytest.raises(ValueError, match="sampling_params: has 1 entries for 2 prompts"):
        llm.generate(["a", "b"], [PARAMS])
    with pytest.raises(ValueError, match="unknown setting max_len"):
        LLM(tiny_model, max_len=5)
    with pytest.raises(ValueError, match="max_model_len must be a whole number"):
        LLM(tiny_model, max_model_len="64")
    with pytest.raises(ValueError, match="messages: must be"):
        llm.chat("hello")


@pytest.mark.parametrize("after_lines", range(5, 1500, 37))
def test_it_is_usable_after_ctrl_c_at_any_line_of_the_scheduler(llm, after_lines):
    lines = itertools.count()

    def interrupt(frame, *_):
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # Python drops what one raises while it is being collected
            return None
        if "scheduler" in frame.f_code.co_filename and next(lines) == after_lines:
            raise KeyboardInterrupt
        return interrupt

    expected = llm.generate("abc", PARAMS)[0].outputs[0].token_ids
    with pytest.raises(KeyboardInterrupt):
        sys.settrace(interrupt)
        try:
            llm.generate(["x", "y", "z"], PARAMS)
        finally:
            sys.settrace(None)
    assert [one.outputs[0].token_ids for one in llm.generate(["abc"] * 3, PARAMS)] == [expected] * 3
