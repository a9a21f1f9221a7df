"""Made-up images, and tiny random Qwens that see them."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image

from tests.tiny import BOS, DELTA_NET, EOS, EXPERTS, SHARED_EXPERT, redraw, save_tokenizer

START, PAD, END = 258, 259, 260
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endfor %}assistant:"
)
_TOWER = {"patch_size": 14, "num_position_embeddings": 25}
_DEEP_STACK = _TOWER | {"deepstack_visual_indexes": [0, 1]}
FAMILIES = {  # the settings of each one's decoder, and of its tower
    "Qwen2_5_VL": ({}, {"fullatt_block_indexes": [1]}),
    "Qwen3VL": ({"head_dim": 16, "num_hidden_layers": 3}, _DEEP_STACK),
    "Qwen3VLMoe": ({"head_dim": 16} | EXPERTS["Qwen3Moe"], _DEEP_STACK),
    "Qwen3_5": ({"head_dim": 64} | DELTA_NET, _TOWER),
    "Qwen3_5Moe": ({"head_dim": 64} | DELTA_NET | SHARED_EXPERT, _TOWER),
}


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def part_of(source):
    data = file_of(source) if isinstance(source, Image.Image) else source
    url = data if isinstance(data, str) else "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def message(*pieces):
    """Of texts, images, and parts."""
    parts = [{"type": "text", "text": one} if isinstance(one, str) else one for one in pieces]
    return [{"role": "user", "content": [one if isinstance(one, dict) else part_of(one) for one in parts]}]


def save_qwen_vl(folder, family="Qwen2_5_VL"):
    text = {"vocab_size": 264, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    text |= {"bos_token_id": BOS, "eos_token_id": EOS}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 64}
    own_text, own_vision = FAMILIES[family]
    config = getattr(transformers, f"{family}Config")(
        text_config=text | own_text,
        vision_config=vision | own_vision,
        image_token_id=PAD,
        video_token_id=263,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval()
    redraw(model)
    model.lm_head.weight.data[PAD] = 0  # transformers would take it in a reply for part of an image
    model.save_pretrained(folder)
    save_tokenizer(folder, TEMPLATE, ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
    processor = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 28 * 28, "longest_edge": 28 * 28 * 64})
    processor.save_pretrained(folder)
    return model, processor
