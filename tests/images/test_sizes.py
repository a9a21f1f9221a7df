"""The placeholders that an ingress works out from an image's size, against what the processor makes of its pixels."""

import random

import pytest
import torch
import transformers

from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.multimodal.vision_adapters import ImageProcessor
from tests.images.pictures import file_of, message, noise, save_qwen_vl
from tests.images.test_families import FAMILIES, TEXT, TOWER, save
from tests.servers import bare_server
from tests.tiny import config_for

SIZES = [(1, 1), (3, 400), (400, 2), (32, 32), (33, 17), (64, 33)]
SIZES += [(rng.randint(4, 200), rng.randint(4, 200)) for rng in map(random.Random, range(30))]


def save_idefics(folder, **options):
    vision = TOWER | {"image_size": 16}
    config = transformers.Idefics3Config(
        vision_config=vision, text_config=TEXT | {"model_type": "llama"}, image_token_id=258
    )
    config.architectures = ["Idefics3ForConditionalGeneration"]
    config.save_pretrained(folder)
    sizes = {"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 16}}
    transformers.Idefics3ImageProcessorPil(**sizes | options).save_pretrained(folder)


SAVERS = {name: lambda folder, name=name: save(folder, name) for name in FAMILIES} | {
    "qwen2.5": save_qwen_vl,
    "qwen3": lambda folder: save_qwen_vl(folder, "Qwen3VL"),
    "idefics": save_idefics,
    "idefics in one tile": lambda folder: save_idefics(folder, do_image_splitting=False),
    "idefics at its own size": lambda folder: save_idefics(folder, do_resize=False),
}


@pytest.mark.parametrize("family", SAVERS)
@torch.no_grad()
def test_each_state_of_the_tower_has_a_placeholder(tmp_path, family):
    SAVERS[family](tmp_path)
    processor = ImageProcessor(Checkpoint(config_for(tmp_path, load_format="dummy")))
    tower = processor.adapter.new_tower().values()
    for size in SIZES:
        file = file_of(noise(*size))
        try:
            inputs = processor.inputs_for(file)
        except ValueError:
            with pytest.raises(ValueError, match="does not suit this model"):
                processor.placeholders_for(file, "@")
            continue
        text, grid = processor.placeholders_for(file, "@")
        counts = inputs.get("num_soft_tokens_per_image")  # Gemma 4's tiny tower has no positions for a long strip
        assert text.count("@") == sum(
            map(len, processor.adapter.encode(inputs, *tower)) if counts is None else counts
        ), size
        assert grid is None or [2 * count for count in grid] == inputs["image_grid_thw"][0, 1:].tolist()
        if family.startswith("idefics"):
            shape = processor._processor(images=[noise(*size)], return_row_col_info=True)
            assert (text.count("_col_1>"), text.count("<row_1_")) == (shape["rows"][0][0], shape["cols"][0][0])


def test_an_image_is_preprocessed_once_in_a_whole_conversation(qwen, monkeypatch):
    seen, inputs_for = [], ImageProcessor.inputs_for
    monkeypatch.setattr(ImageProcessor, "inputs_for", lambda *given: seen.append(1) or inputs_for(*given))
    with bare_server(qwen.folder, kv_cache_tokens=1024) as server:
        for question in ("what?", "why?"):
            body = {"messages": message(noise(56, 56), question), "max_tokens": 1}
            assert server.call("/v1/chat/completions", body)[0] == 200
    assert len(seen) == 1
