"""Random LoRA adapters that PEFT builds and saves."""

import json

import peft
import torch
import transformers

from outrider.workers.checkpoint.peft_format import describe_adapter
from outrider.workers.checkpoint.registry import read_model_config

EVERY_PROJECTION = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def base_model(folder):
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "mimo":  # which transformers knows only as the Qwen2 that it is without its MTP
        return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**config | {"model_type": "qwen2"}))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def save_with_peft(model, folder, seed=0, spread=0.1, **options):
    options = {"r": 4, "lora_alpha": 8, "target_modules": EVERY_PROJECTION} | options
    adapted, generator = peft.get_peft_model(base_model(model), peft.LoraConfig(**options)), torch.manual_seed(seed)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, spread, generator=generator)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def describe(model, folder, max_rank=32):
    model_config = read_model_config(json.loads((model / "config.json").read_text()))
    return describe_adapter(folder.name, folder, model_config, max_rank)


def save_adapter(model, folder, **options):
    save_with_peft(model, folder, **options)
    return describe(model, folder)
