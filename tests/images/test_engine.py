"""Images in the engine, against transformers."""

import shutil
import threading
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from outrider import LLM, SamplingParams
from outrider.serve_app.images.placing import ImagePlacer
from outrider.serve_app.text.tokenizer import Tokenizer
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.multimodal.vision_adapters import ImageProcessor
from tests.captured import Replayer
from tests.images.pictures import END, PAD, START, file_of, message, noise, save_qwen_vl
from tests.ranks import Replica
from tests.tiny import Oracle, answers, config_for, edit_json, engine_for, random_prompt, run_requests

GREEDY = SamplingParams(temperature=0, max_tokens=20, logprobs=0, ignore_eos=True)
WIDE, TALL, OTHER = noise(196, 84), noise(56, 140, 1), noise(196, 84, 2)
SCENES = [[WIDE], [TALL, WIDE, TALL], [OTHER], [], [noise(28, 28)]]


@pytest.fixture(scope="module")
def ask(qwen):
    placer = ImagePlacer(Checkpoint(config_for(qwen.folder)), Tokenizer(qwen.folder, 256))

    def ask(engine, photos, params=GREEDY):
        tokens = random_prompt(20) + [START, PAD, END, 7] * len(photos) + random_prompt(15, 1)
        tokens, images = placer.place(tokens, [file_of(photo) for photo in photos])
        return engine.input_processor.requests(tokens, params, images=images)

    return ask


def ask_all(ask, engine, params=GREEDY):
    return [request for photos in SCENES for request in ask(engine, photos, params)]


def assert_follows(logits, tokens, logprobs, tolerance):
    logits = logits[0, -len(tokens) :]
    assert tokens == logits.argmax(-1).tolist()
    assert [one.logprob for one in logprobs] == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=tolerance)


CHUNKS_AND_PREEMPTION = {"enable_prefix_caching": False, "max_num_batched_tokens": 7}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Qwen2_5_VL", {}),
        ("Qwen2_5_VL", CHUNKS_AND_PREEMPTION),
        ("Qwen3VL", CHUNKS_AND_PREEMPTION),
        ("Qwen3VLMoe", {"tensor_parallel_size": 2}),
        ("Qwen3_5", {}),
        ("Qwen3_5Moe", CHUNKS_AND_PREEMPTION),
    ],
)
def test_positions_on_three_axes(tmp_path, ask, family, settings):
    model, processor = save_qwen_vl(tmp_path, family)
    [engine] = Replica(tmp_path, **{"max_num_batched_tokens": 256} | settings).engines
    requests, preempts = ask_all(ask, engine), "enable_prefix_caching" in settings
    for photos, request, reply in zip(SCENES, requests, run_requests(engine, requests, 11 * preempts), strict=True):
        ids = torch.tensor([[*request.prompt, *reply.tokens[:-1]]])
        inputs = {**processor(photos, return_tensors="pt"), "mm_token_type_ids": (ids == PAD).int()} if photos else {}
        model.model.rope_deltas = None
        with torch.no_grad():
            assert_follows(model(ids, **inputs).logits, reply.tokens, reply.logprobs, 5e-4)
    assert bool(engine.stats().preemptions) == preempts


@pytest.mark.parametrize("drafter", ["oracle", "recycling", "draft model"])
def test_speculation_changes_nothing(qwen, ask, drafter):
    params = SamplingParams(seed=1, n=2, max_tokens=40, logprobs=1, repetition_penalty=0.7, prompt_logprobs=0)
    plain, oracle = engine_for(qwen.folder, speculation={"method": "none"}), Oracle()
    expected = run_requests(plain, requests := ask_all(ask, plain, params))
    oracle.learn([(request.prompt,) for request in requests], expected)
    settings = {
        "oracle": {"proposer": oracle, "kv_cache_tokens": 192, "max_num_batched_tokens": 24},
        "recycling": {"speculation": {"method": "recycling"}, "recorder": Replayer, "async_scheduling": True},
        "draft model": {"speculation": {"model": str(qwen.folder)}},
    }
    engine = engine_for(qwen.folder, **settings[drafter])
    replies = run_requests(engine, ask_all(ask, engine, params))
    assert answers(replies) == answers(expected) and [one.scores for one in replies] == [one.scores for one in expected]
    assert sum(one.finish.metrics.accepted_tokens for one in replies[:6]) > 0


def test_only_the_same_image_shares_a_cache_entry(qwen, ask):
    engine = engine_for(qwen.folder)
    first, other, again = (run_requests(engine, ask(engine, [photo]))[0] for photo in (WIDE, OTHER, WIDE))
    assert ask(engine, [WIDE])[0].prompt == ask(engine, [OTHER])[0].prompt
    assert [one.cached_tokens for one in (first, other, again)] == [0, 16, 48]  # the text before it is shared
    assert answers([first]) == answers([again]) != answers([other])


def test_a_slow_image_holds_up_no_one_and_a_failing_one_only_its_request(qwen, ask, monkeypatch):
    engine, go_on, seen = engine_for(qwen.folder, max_num_batched_tokens=16), threading.Event(), []
    waiting = [*ask(engine, [WIDE], SamplingParams(n=2)), *ask(engine, [OTHER])]

    def stuck(sight, data):
        seen.append(data)
        go_on.wait(60)
        raise MemoryError("no room")

    monkeypatch.setattr(ImageProcessor, "inputs_for", stuck)
    [text] = ask(engine, [])
    for request in (*waiting, text):
        engine.add(request)
    assert [update.id for _ in range(40) for update in engine.step() if update.finish] == [text.id]
    engine.abort(waiting[2].id)
    engine.step()
    go_on.set()
    ends = []
    while engine.has_work:
        ends += [update.finish.message for update in engine.step()]
    assert ends == ["an image could not be encoded: no room"] * 2 and engine.stats().kv_blocks_used == 0
    assert seen == [file_of(WIDE)]


@pytest.mark.slow
def test_smolvlm(tmp_path):
    files = ["*.json", "*.txt", "model.safetensors"]
    for file in Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=files)).iterdir():
        (tmp_path / file.name).symlink_to(file) if file.suffix == ".safetensors" else shutil.copy(file, tmp_path)
    edit_json(tmp_path / "preprocessor_config.json", size={"longest_edge": 1024})  # 3 tiles, and not 9
    photo = Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(photo).ellipse((220, 50, 420, 250), "red")
    question, processor = "What colour is the circle?", transformers.AutoProcessor.from_pretrained(tmp_path)

    llm = LLM(tmp_path, dtype="float32", max_model_len=512, kv_cache_tokens=1024, max_num_batched_tokens=100)
    [result] = llm.chat(message(photo, question), SamplingParams(temperature=0, max_tokens=12, logprobs=0))
    [output], turn = (
        result.outputs,
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]},
    )
    inputs = processor(
        text=processor.apply_chat_template([turn], add_generation_prompt=True), images=[photo], return_tensors="pt"
    )
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist() and "red" in output.text.lower()
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        ids = torch.tensor([result.prompt_token_ids + output.token_ids[:-1]])
        assert_follows(model(ids, pixel_values=inputs["pixel_values"]).logits, output.token_ids, output.logprobs, 2e-3)
