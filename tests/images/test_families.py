"""Gemma's and Mistral's images, against transformers' own processors and models."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer as Backend

from outrider import SamplingParams
from outrider.serve_app.images.placing import ImagePlacer
from outrider.serve_app.text.tokenizer import Tokenizer
from outrider.workers.checkpoint.checkpoint import Checkpoint
from tests.images.pictures import file_of, noise
from tests.images.test_engine import GREEDY, assert_follows
from tests.ranks import Replica
from tests.tiny import (
    BOS,
    EOS,
    FAMILY_SIZES,
    GEMMA4_SHARING,
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    config_for,
    engine_for,
    redraw,
    run_requests,
    save_tokenizer,
)

START, IMAGE, END = 258, 259, 260
TEXT = {"vocab_size": 264, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 512}
TEXT |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 3}
TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
GEMMA4 = {"image_token_id": IMAGE, "boi_token_id": START, "eoi_token_id": END, "audio_config": None}
GEMMA4_MARKERS = ["<|image>", "<|image|>", "<image|>"]
LOOKING_AHEAD = {"use_bidirectional_attention": "vision", "sliding_window": 40}
SCENES = [[noise(60, 36)], [noise(24, 50, 1), noise(60, 36), noise(9, 9, 2)], []]


def gemma3():
    config = transformers.Gemma3Config(
        text_config=TEXT | FAMILY_SIZES["Gemma3Text"],
        vision_config=TOWER | {"image_size": 40, "vision_use_head": False},
        mm_tokens_per_image=25,
        boi_token_index=START,
        image_token_index=IMAGE,
    )
    processor = transformers.Gemma3ImageProcessorPil(size={"height": 40, "width": 40})
    return config, processor, ["<start_of_image>", "<image_soft_token>", "<end_of_image>"]


def gemma4(**text):
    text |= FAMILY_SIZES["Gemma4Text"] | GEMMA4_SHARING | text | {"vocab_size_per_layer_input": 264}
    tower = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
    config = transformers.Gemma4Config(text_config=TEXT | text, vision_config=tower, **GEMMA4)
    return config, transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70), GEMMA4_MARKERS


def gemma4_unified():
    tower = {"patch_size": 4, "mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 32}
    text = TEXT | FAMILY_SIZES["Gemma4UnifiedText"]
    config = transformers.Gemma4UnifiedConfig(text_config=text, vision_config=tower, **GEMMA4)
    return config, transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70), GEMMA4_MARKERS


def mistral3():
    config = transformers.Mistral3Config(
        text_config=TEXT | {"model_type": "mistral", "sliding_window": None},
        vision_config=TOWER | {"model_type": "pixtral", "image_size": 48, "head_dim": 16},
        image_token_index=IMAGE,
        tie_word_embeddings=False,
    )
    processor = transformers.PixtralImageProcessorPil(size={"longest_edge": 48}, patch_size=4)
    return config, processor, ["[IMG_BREAK]", "[IMG]", "[IMG_END]"]


FAMILIES = {
    "gemma3": gemma3,
    "gemma4": gemma4,
    "gemma4 that looks ahead": lambda: gemma4(**LOOKING_AHEAD),
    "gemma4 unified": gemma4_unified,
    "mistral3": mistral3,
}


def save(folder, family):
    config, processor, markers = FAMILIES[family]()
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    redraw(model)
    model.lm_head.weight.data[IMAGE] = 0  # transformers would take it in a reply for part of an image
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    save_tokenizer(folder, special=markers)
    return model, processor, markers[family != "gemma3"]


def text_for(photos, marker):
    return "A long enough opening, to be cached.\n" + marker * len(photos) + "\nWhat is it?"


def ask(folder, engine, marker, params=GREEDY):
    tokenizer = Tokenizer(folder, 512)
    placer = ImagePlacer(Checkpoint(config_for(folder)), tokenizer)
    requests = []
    for photos in SCENES:
        tokens = tokenizer.encode(text_for(photos, marker), "prompt")
        tokens, images = placer.place(tokens, [file_of(photo) for photo in photos])
        requests += engine.input_processor.requests(tokens, params, images=images)
    return requests


def their_inputs(family, processor, photos, ids):
    if family == "mistral3":
        return processor(photos, patch_size=8, return_tensors="pt")
    sizes = {"patch_size": 12, "pooling_kernel_size": 1} if family == "gemma4 unified" else {}
    inputs = processor(photos, return_tensors="pt", **sizes)
    inputs = {name: inputs[name] for name in ("pixel_values", "image_position_ids") if name in inputs}
    return inputs | {"token_type_ids" if family == "gemma3" else "mm_token_type_ids": (ids == IMAGE).int()}


@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_preemption_and_cached_parts_of_an_image_match_transformers(tmp_path, family):
    model, processor, marker = save(tmp_path, family)
    [engine] = Replica(tmp_path, tensor_parallel_size=2, max_num_batched_tokens=7, max_num_seqs=3).engines
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=0, ignore_eos=True)
    requests = ask(tmp_path, engine, marker, params)
    for photos, request, reply in zip(SCENES, requests, run_requests(engine, requests, 7), strict=True):
        ids = torch.tensor([[*request.prompt, *reply.tokens[:-1]]])
        inputs = their_inputs(family, processor, photos, ids) if photos else {}
        if family == "gemma4 unified" and photos:  # its `forward` alone would let the full layers look ahead too
            embedded, types = torch.zeros(*ids.shape, 48), inputs["mm_token_type_ids"]
            inputs["attention_mask"] = model.create_masks_for_generate(model.config, embedded, None, None, None, types)
        with torch.no_grad():
            logits = model(ids, **inputs).logits
        assert_follows(logits, reply.tokens, reply.logprobs, 1e-3)
    assert engine.stats().preemptions


def test_speculation_changes_nothing_after_an_image_that_looks_ahead(tmp_path):
    *_, marker = save(tmp_path, "gemma4 that looks ahead")
    params, oracle = SamplingParams(seed=1, n=2, max_tokens=30, logprobs=1), Oracle()
    plain = engine_for(tmp_path, speculation={"method": "none"}, enable_prefix_caching=False)
    expected = run_requests(plain, requests := ask(tmp_path, plain, marker, params))
    oracle.learn([(request.prompt,) for request in requests], expected)
    engine = engine_for(tmp_path, oracle, max_num_batched_tokens=24, async_scheduling=True)
    for _ in range(2):
        replies = run_requests(engine, ask(tmp_path, engine, marker, params))
        assert answers(replies) == answers(expected)
    assert replies[0].cached_tokens > requests[0].images[0].places[0]
    assert_drafts_were_accepted_and_rejected(replies)


def test_an_images_line_ends_join_those_around_it_as_in_gemma_3s_processor(tmp_path):
    _, image_processor, marker = save(tmp_path, "gemma3")
    backend = Backend.from_file(str(tmp_path / "tokenizer.json"))
    backend.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"])
    backend.save(str(tmp_path / "tokenizer.json"))
    names = {"boi_token": marker, "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, extra_special_tokens=names)
    theirs = transformers.Gemma3Processor(image_processor, tokenizer, image_seq_length=25)
    expected = theirs(images=[SCENES[1]], text=[text_for(SCENES[1], marker)])["input_ids"][0]
    assert list(ask(tmp_path, engine_for(tmp_path), marker)[1].prompt) == expected and {262, 263} < set(expected)


def test_mistrals_image_is_spelled_row_by_row(tmp_path):
    *_, marker = save(tmp_path, "mistral3")
    prompt = ask(tmp_path, engine_for(tmp_path), marker)[0].prompt
    row = [IMAGE] * 6  # 60 by 36 pixels shrink to 48 by 29, in tokens of 8 by 8
    assert [token for token in prompt if token >= START] == [*row, START] * 3 + [*row, END]
