"""Made-up images, and a tiny random Qwen2.5-VL."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image

from tests.tiny import BOS, EOS, save_tokenizer

START, PAD, END = 258, 259, 260
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endfor %}assistant:"
)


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


def save_qwen_vl(folder):
    text = {"vocab_size": 264, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    text |= {"bos_token_id": BOS, "eos_token_id": EOS}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text,
        vision_config=vision | {"fullatt_block_indexes": [1]},
        image_token_id=PAD,
        video_token_id=263,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    torch.manual_seed(0)
    model = transformers.Qwen2_5_VLForConditionalGeneration(config).eval()
    with torch.no_grad():
        for name, parameter in model.state_dict().items():
            parameter.normal_(1.0 if "norm" in name or "ln_q" in name else 0.0, 0.2)
    model.save_pretrained(folder)
    save_tokenizer(folder, TEMPLATE, ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
    processor = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 28 * 28, "longest_edge": 28 * 28 * 64})
    processor.save_pretrained(folder)
    return model, processor
