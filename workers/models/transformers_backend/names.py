"""Gives a checkpoint's tensors the names that they have in transformers' model."""

import re
from collections.abc import Callable
from typing import Any

import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ...checkpoint.model_config import ModelConfig

UNUSED = "unused."

_STORED_MASKS = r"\.(attn|attention)\.(masked_)?bias$"


def renamer_for(model: ModelConfig) -> Callable[[str], str]:
    """What transformers would pass over gets a name that starts with UNUSED."""
    model_type = model.hf_config["model_type"]
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    changes = get_checkpoint_conversion_mapping(model_class.__name__) or get_checkpoint_conversion_mapping(model_type)
    renamings = [change for change in changes or () if isinstance(change, WeightRenaming)]
    ignored = re.compile("|".join([_STORED_MASKS, *(model_class._keys_to_ignore_on_load_unexpected or ())]))
    prefixes = f"{model_class.base_model_prefix}.", f"{model.head_name}."

    def rename(stored: str) -> str:
        name = stored
        for renaming in renamings:
            name, _ = renaming.rename_source_key(name)
        if ignored.search(name) and not name.endswith("c_attn.bias"):  # which GPT-2's own pattern takes for a mask
            return UNUSED + name
        return name if name.startswith(prefixes) else prefixes[0] + name

    return rename
