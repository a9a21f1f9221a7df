"""LoRA in the engine, against PEFT."""

import shutil
import threading
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import SamplingParams
from outrider.workers.core.errors import AdapterError
from outrider.workers.lora import slots
from tests.adapters import base_model, describe, save_adapter, save_with_peft
from tests.captured import Replayer
from tests.ranks import Replica
from tests.tiny import answers, edit_json, engine_for, random_prompt, run_requests, save_model, save_tokenizer

GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=0, ignore_eos=True)
VARIANTS = [
    {},
    {"r": 21, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    {"r": 1, "rank_pattern": {"up_proj": 7}, "alpha_pattern": {r"1\.self_attn\.o_proj": 30}},
    {"r": 8, "layers_to_transform": [1]},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"), "Qwen2")
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def variants(model):
    """Pairs of an adapter and its reference, the base model first."""
    folders = [model / f"adapter-{seed}" for seed in range(len(VARIANTS))]
    references = [save_with_peft(model, folders[seed], seed, **options) for seed, options in enumerate(VARIANTS)]
    return [
        (None, base_model(model)),
        *((describe(model, one), ref) for one, ref in zip(folders, references, strict=True)),
    ]


def ask(engine, adapter, prompt=None, params=GREEDY):
    return engine.input_processor.requests(prompt or random_prompt(40), params, adapter=adapter)


def assert_follows(reference, request, reply):
    with torch.no_grad():
        logits = reference(torch.tensor([[*request.prompt, *reply.tokens[:-1]]])).logits[0, -len(reply.tokens) :]
    assert reply.tokens == logits.argmax(-1).tolist()
    assert [one.logprob for one in reply.logprobs] == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=2e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_loras": 1, "kv_cache_tokens": 128, "max_num_batched_tokens": 16},
        {"max_loras": 2, "recorder": Replayer, "async_scheduling": True},
        {"max_loras": 2, "tensor_parallel_size": 3},
    ],
    ids=["one batch", "one slot", "graphs", "tp"],
)
def test_adapters_of_all_ranks_and_the_base_model_share_batches_and_no_prefix(model, variants, settings):
    [engine] = Replica(model, **{"max_loras": 4, "max_lora_rank": 21} | settings).engines
    pairs = [(request, reference) for adapter, reference in variants * 2 for request in ask(engine, adapter)]
    replies = run_requests(engine, [request for request, _ in pairs])
    for (request, reference), reply in zip(pairs, replies, strict=True):
        assert_follows(reference, request, reply)
    assert len({tuple(reply.tokens) for reply in replies}) == len(variants)
    assert answers(replies[: len(variants)]) == answers(replies[len(variants) :])
    assert settings or [reply.cached_tokens for reply in replies] == [0] * 5 + [32] * 5


def test_attention_and_shared_experts_of_a_mixture(tmp_path):
    save_model(tmp_path, "Glm4Moe")
    targets = ["q_proj", "o_proj", "shared_experts.gate_proj", "shared_experts.up_proj", "shared_experts.down_proj"]
    reference, engine = (
        save_with_peft(tmp_path, tmp_path / "a", target_modules=targets),
        engine_for(tmp_path, max_loras=1),
    )
    [request] = ask(engine, describe(tmp_path, tmp_path / "a"))
    assert_follows(reference, request, *run_requests(engine, [request]))


def in_transformers(model, folder):
    reference = base_model(model)
    reference.load_adapter(str(folder))
    return reference.eval()


def in_peft(model, folder):
    return peft.PeftModel.from_pretrained(base_model(model), folder)


@pytest.mark.parametrize(
    ("spelling", "load"),
    [
        ("model.{}.weight", in_transformers),
        ("model.{}.default.weight", in_transformers),
        ("model.model.{}.weight", in_transformers),
        ("{}.weight", in_transformers),
        ("base_model.model.{}.weight", in_transformers),
        ("base_model.model.base_model.model.model.{}.weight", in_transformers),
        ("base_model.model.model.{}.default.weight", in_peft),
    ],
)
def test_tensor_names_that_transformers_or_peft_take(model, tmp_path, spelling, load):
    saved = save_with_peft(model, tmp_path, alpha_pattern={r"^model\.layers\.1\.self_attn\.o_proj": 30})
    weights = tmp_path / "adapter_model.safetensors"
    renamed = {
        spelling.format(name.removeprefix("base_model.model.model.").removesuffix(".weight")): tensor
        for name, tensor in load_file(weights).items()
    }
    save_file(renamed, weights)
    engine = engine_for(model, max_loras=1)
    [request] = ask(engine, describe(model, tmp_path))
    [reply] = run_requests(engine, [request])
    assert_follows(saved, request, reply)
    assert_follows(load(model, tmp_path), request, reply)


@pytest.mark.parametrize(
    ("prefix", "problem"),
    [("model.", "lora_A of model.layers.0.self_attn.q_proj twice"), ("model.vision_model.", "not model.vision_model")],
)
def test_another_prefix_never_replaces_a_factor(model, variants, tmp_path, prefix, problem):
    folder = shutil.copytree(variants[1][0].path, tmp_path / "copy")
    tensors = load_file(folder / "adapter_model.safetensors")
    name = "layers.0.self_attn.q_proj.lora_A.weight"
    tensors[prefix + name] = tensors[f"base_model.model.model.{name}"] * 2
    save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(AdapterError, match=problem):
        describe(model, folder)


def test_a_pinned_prompt_is_the_base_models_alone(model, variants):
    engine = engine_for(model, max_loras=1, pinned_prompts=(tuple(random_prompt(32)),))
    requests = ask(engine, None) + ask(engine, variants[1][0])
    replies = run_requests(engine, requests)
    assert [reply.cached_tokens for reply in replies] == [32, 0]
    assert_follows(variants[1][1], requests[1], replies[1])


def test_one_that_waits_for_a_slot_is_passed_only_by_the_base_model(model, variants):
    engine, (base, first, second) = engine_for(model, max_loras=1, max_lora_rank=21), [one for one, _ in variants[:3]]
    requests = [*ask(engine, first), *ask(engine, second), *ask(engine, first), *ask(engine, base)]
    for request in requests:
        engine.add(request)
    assert sorted(engine.stats().adapters) == [first.name, second.name]
    started = {}
    while engine.has_work:
        started |= dict.fromkeys(update.id for update in engine.step())
    assert list(started) == [requests[at].id for at in (0, 3, 1, 2)] and engine.stats().adapters == ()


@pytest.mark.parametrize("tp", [1, 2])
def test_a_slow_disk_holds_up_no_stream(model, variants, monkeypatch, tp):
    (adapter, reference), [engine] = variants[1], Replica(model, max_loras=1, tensor_parallel_size=tp).engines
    go_on, readers, read = threading.Event(), [], slots.read_adapter
    monkeypatch.setattr(slots, "read_adapter", lambda *given: readers.append(1) or (go_on.wait(60) and read(*given)))
    [stream], [adapted] = (
        ask(engine, None, params=replace(GREEDY, max_tokens=150, speculation=False)),
        ask(engine, adapter),
    )
    engine.add(stream)
    while not engine.step():
        pass
    engine.add(adapted)
    assert [update.id for _ in range(30) for update in engine.step()] == [stream.id] * 30
    go_on.set()
    assert_follows(reference, adapted, replies_until_idle(engine)[adapted.id])
    assert len(readers) == tp


def replies_until_idle(engine):
    replies = {}
    while engine.has_work:
        for update in engine.step():
            update.merge_into(replies)
    return replies


@pytest.mark.parametrize("settings", [{"async_scheduling": True}, {"tensor_parallel_size": 2}])
def test_files_that_have_changed_fail_their_requests_alone_and_leave_no_kv(model, variants, tmp_path, settings):
    (good, reference), [engine] = variants[1], Replica(model, max_loras=1, **settings).engines
    adapter = describe(model, folder := shutil.copytree(good.path, tmp_path / "copy"))
    edit_json(folder / "adapter_config.json", lora_alpha=1)
    beams = replace(GREEDY, num_beams=2, n=2)
    base, *failed = run_requests(engine, ask(engine, None) + ask(engine, adapter) + ask(engine, adapter, params=beams))
    assert base.finish.reason == "length" and all("files have changed" in one.finish.message for one in failed)
    [request] = ask(engine, good)  # which has the same digest
    assert_follows(reference, request, *run_requests(engine, [request]))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"use_dora": True}, "not supported: use_dora"),
        ({"bias": "all"}, "not supported: bias all"),
        ({"modules_to_save": ["lm_head"]}, "not supported: modules_to_save"),
        ({"init_lora_weights": "pissa"}, "not supported: init_lora_weights pissa"),
        ({"target_modules": ["lm_head"]}, "can be adapted, not base_model.model.lm_head"),
        ({"r": 33}, "its rank is 33, and max_lora_rank is 32"),
    ],
)
def test_what_would_not_run_as_in_peft_is_refused_by_name(model, tmp_path, options, problem):
    with pytest.raises(AdapterError, match=f"the adapter 'mine' cannot be used: .*{problem}"):
        save_adapter(model, tmp_path / "mine", **options)


@pytest.mark.parametrize(
    ("other", "problem"), [({"intermediate_size": 64}, "is for another model"), ({"num_hidden_layers": 3}, "layers.2")]
)
def test_an_adapter_for_another_model_is_refused(model, tmp_path, other, problem):
    save_model(tmp_path / "other", "Qwen2", **other)
    save_with_peft(tmp_path / "other", tmp_path / "adapter")
    with pytest.raises(AdapterError, match=f"{problem}.*it was made for .*other"):
        describe(model, tmp_path / "adapter")


def test_broken_files_are_named(model, variants, tmp_path):
    folder = shutil.copytree(variants[1][0].path, tmp_path / "copy")
    weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    tensors = load_file(weights)
    for damage, problem in (
        (lambda: save_file({name: one / 0 for name, one in tensors.items()}, weights), "finite"),
        (lambda: save_file(dict(list(tensors.items())[1:]), weights), "lacks one of lora_A and lora_B"),
        (lambda: weights.write_bytes(b"cut"), "adapter_model.safetensors is broken"),
        (lambda: config.write_text("[]"), "adapter_config.json is broken"),
        (weights.unlink, "not a folder with adapter_model.safetensors"),
    ):
        damage()
        with pytest.raises(AdapterError, match=problem):
            describe(model, folder)
