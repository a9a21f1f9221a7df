"""`LLM` as scripts for vLLM use it, against transformers and PEFT."""

import argparse
import json

import pytest
import torch
import transformers

from outrider import LLM, EngineArgs, PoolingParams, RequestOutput, SamplingParams
from outrider.lora.request import LoRARequest
from outrider.sampling_params import StructuredOutputsParams
from tests.adapters import save_with_peft

HI = [{"role": "user", "content": "hi"}]
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
SMALL = {"kv_cache_tokens": 512, "max_num_batched_tokens": 16}


@pytest.fixture(scope="module")
def llm(tiny_model):
    theirs = {"trust_remote_code": True, "enable_lora": True, "quantization": None, "runner": "pooling"}
    return LLM(model=tiny_model, dtype=torch.float32, **theirs, **SMALL)


def ids_of(results):
    return [result.outputs[0].token_ids for result in results]


def test_prompts_come_as_dicts_and_back_as_text(llm, capsys):
    ids = llm.get_tokenizer().encode("abc")
    results = llm.generate(["abc", {"prompt": "abc"}, {"prompt_token_ids": ids}], GREEDY, use_tqdm=True)
    assert "3/3" in capsys.readouterr().err
    assert [result.prompt for result in results] == ["abc", "abc", None] and isinstance(results[0], RequestOutput)
    assert ids_of(results) == ids_of(llm.generate({"prompt": "abc"}, GREEDY, use_tqdm=False)) * 3
    assert not capsys.readouterr().err
    with pytest.raises(ValueError, match="multi_modal_data is not supported"):
        llm.generate({"prompt": "a", "multi_modal_data": {}})


def test_logprobs_are_found_by_token_id(llm, tiny_model):
    params = SamplingParams(temperature=2, seed=1, max_tokens=8, logprobs=2, prompt_logprobs=1, ignore_eos=True)
    [result] = llm.generate("abc", params)
    [output] = result.outputs
    ids = result.prompt_token_ids + output.token_ids
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    rows = reference(torch.tensor([ids])).logits[0].log_softmax(-1).detach()
    for token, position, row in zip(ids[1:], result.prompt_logprobs[1:] + output.logprobs, rows, strict=False):
        assert position[token].logprob == position.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert position[row.argmax().item()].rank == 1 and position.top[0][0] == row.argmax()
    assert result.prompt_logprobs[1][ids[1]].decoded_token == "a"
    assert any(position[token].rank is None for token, position in zip(output.token_ids, output.logprobs, strict=True))


def test_chat_renders_as_transformers_does(llm):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}.{% endfor %}{{ '>' if add_generation_prompt }}"
    )
    tools = [{"type": "function", "function": {"name": "look", "description": "Sees.", "parameters": {"a": 1}}}]
    for options in (
        {},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
    ):
        options |= {"tools": tools, "chat_template": template}
        [result] = llm.chat([HI], GREEDY, use_tqdm=False, **options)
        rendered = llm.get_tokenizer().apply_chat_template(
            HI, tokenize=False, **{"add_generation_prompt": True} | options
        )
        assert result.prompt == rendered
    assert "look" not in llm.chat(HI, GREEDY)[0].prompt


def test_default_params_may_be_changed_and_are_checked_again(llm):
    params = llm.get_default_sampling_params()
    params.max_tokens, params.ignore_eos = 3, True
    assert params.temperature == 1 and len(ids_of(llm.generate("a", params))[0]) == 3
    params.top_p = 2
    with pytest.raises(ValueError, match="top_p: must be"):
        llm.generate("a", params)


def test_structured_outputs_params(llm):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json={"const": [7]}))
    assert json.loads(llm.generate("a", sampling_params=params)[0].outputs[0].text) == [7]


def test_a_lora_request_is_the_adapter_of_its_folder(llm, tiny_model, tmp_path):
    save_with_peft(tiny_model, tmp_path, spread=1)
    adapted, plain = ids_of(llm.generate(["abc"] * 2, GREEDY, lora_request=[LoRARequest("sql", 1, tmp_path), None]))
    named = LLM(tiny_model, dtype="float32", lora_modules=[f"sql={tmp_path}"], **SMALL)
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, adapter="sql")
    assert ids_of(named.generate("abc", params)) == [adapted] != [plain]
    with pytest.raises(ValueError, match="lora_request: "):
        llm.generate("abc", lora_request=LoRARequest("sql", 1, tmp_path / "missing"))


def test_an_embedding_is_a_list_and_has_outputs(llm):
    [output] = llm.embed("abc", pooling_params=PoolingParams(dimensions=8), use_tqdm=False)
    assert output.outputs.embedding == json.loads(json.dumps(output)) == llm.embed(["abc"], dimensions=8)[0]
    assert (len(output), len(output.prompt_token_ids)) == (8, 4)


def test_a_seed_repeats_a_scripts_run_and_flags_come_from_a_parser(tiny_model):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.set_defaults(model=str(tiny_model), enforce_eager=True, **SMALL)
    settings = vars(parser.parse_args(["--max-model-len", "12", "--no-enable-prefix-caching", "--device", "cpu"]))
    first, again = (LLM(seed=3, **settings).generate(["a", "a"], SamplingParams(ignore_eos=True)) for _ in range(2))
    assert ids_of(first) == ids_of(again) and ids_of(first)[0] != ids_of(first)[1] and len(ids_of(first)[0]) == 10
    with pytest.raises(ValueError, match="enable_lora=True"):
        LLM(**settings).generate("a", lora_request=LoRARequest("sql", 1, "folder"))
    with pytest.raises(ValueError, match="pipeline_parallel_size is not supported"):
        LLM(tiny_model, pipeline_parallel_size=2)
