"""transformers' model with no large weights, and the places where ours go."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations import moe
from transformers.pytorch_utils import Conv1D

from ...checkpoint.model_config import HFConfig
from ...core.errors import StartupError

ATTENTION = "outrider"
TRIAL_ATTENTION = "outrider_trial"  # the same, but it gets masks

_MAX_LAYERS = 1024
_MAX_OTHER_PARAMETERS = 1 << 28  # outside the parts that are replaced


class _StandIn(nn.Module):
    """Stands for a module. Some models ask their layers' weights for a dtype or a device."""

    def __init__(self, function: Callable[..., Tensor], like: Tensor) -> None:
        super().__init__()
        self.forward = function
        self.weight = like


class Skeleton:
    """The embedding, the head, the linear layers and the experts are left on the meta device, for `put` to replace."""

    def __init__(self, hf_config: HFConfig, dtype: torch.dtype, device: torch.device) -> None:
        if not 0 < (hf_config.get("num_hidden_layers") or hf_config.get("n_layer") or 1) <= _MAX_LAYERS:
            raise StartupError(f"config.json needs a whole number up to {_MAX_LAYERS} for num_hidden_layers")
        settings = {key: value for key, value in hf_config.items() if key not in ("quantization_config", "auto_map")}
        self.config: Any = transformers.AutoConfig.for_model(**settings)
        with torch.device("meta"):
            self.model: Any = transformers.AutoModelForCausalLM.from_config(self.config, dtype=dtype).eval()
        self.config = self.model.config
        self.num_parameters = sum(parameter.numel() for parameter in self.model.parameters())
        self._like = torch.empty(0, dtype=dtype, device=device)

        names = {module: name for name, module in self.model.named_modules()}
        self.embedding = self.model.get_input_embeddings()
        self.head = self.model.get_output_embeddings()
        self.embedding_name = names[self.embedding]
        self.head_name = names[self.head]
        self.linears = {names[one]: one for one in names if type(one) in (nn.Linear, Conv1D) and one is not self.head}
        self.experts = {names[module]: module for module in names if hasattr(module, "is_concatenated")}
        replaced = {self.embedding, self.head, *self.linears.values(), *self.experts.values()}
        self.others = {name: module for module, name in names.items() if module not in replaced}
        self._check_parts()
        for module in self.others.values():
            module.to_empty(device=device, recurse=False)
            if next(module.buffers(recurse=False), None) is not None:  # such as a rope's frequencies
                self.model._init_weights(module)

    @property
    def embedding_scale(self) -> float:
        return getattr(self.embedding, "scalar_embed_scale", 1.0)

    def put(self, name: str, function: Callable[..., Tensor]) -> None:
        self.model.set_submodule(name, _StandIn(function, self._like))

    def attend_with(self, function: Callable[..., Tensor]) -> None:
        """It gets the queries, the keys, the values and the mask, and the model's further arguments."""
        for module in self.others.values():
            module.outrider_attention = function

    def run(self, tokens: Tensor, positions: Tensor, attention: str) -> Tensor:
        """Of the flat rows, as one sequence: what becomes of the head's result."""
        self.config._attn_implementation = attention
        with torch.no_grad():
            return self.model(
                input_ids=tokens.long()[None], position_ids=positions.long()[None], use_cache=False
            ).logits

    def _check_parts(self) -> None:
        if type(self.embedding) is not nn.Embedding and not hasattr(self.embedding, "scalar_embed_scale"):
            raise StartupError(f"its embedding is a {type(self.embedding).__name__}")
        if type(self.head) is not nn.Linear or self.head.weight.shape != self.embedding.weight.shape:
            raise StartupError("its head is not a linear layer of its embedding's shape")
        for name, module in self.others.items():
            if isinstance(module, nn.Conv1d):
                raise StartupError(f"its {name} is a convolution")
        for name, experts in self.experts.items():
            is_plain = experts.has_gate and not (experts.has_bias or getattr(experts, "has_post_expert_norm", False))
            is_swiglu = type(experts)._apply_gate is moe._default_apply_gate and "SiLU" in repr(experts.act_fn)
            if not (is_plain and is_swiglu):
                raise StartupError(f"its {name} are not plain SwiGLU")
        size = sum(tensor.numel() for module in self.others.values() for tensor in module.parameters(recurse=False))
        if size > _MAX_OTHER_PARAMETERS:
            raise StartupError(f"{size:,} of its parameters are in layers of unknown kinds")


def sizes_of(linear: Any) -> tuple[int, int]:
    """Its outputs and inputs."""
    return (linear.nf, linear.nx) if isinstance(linear, Conv1D) else (linear.out_features, linear.in_features)


def _attention(module: Any, *arguments: Any, **keywords: Any) -> tuple[Tensor, None]:
    return module.outrider_attention(*arguments, **keywords), None


for _name in (ATTENTION, TRIAL_ATTENTION):
    transformers.AttentionInterface.register(_name, _attention)
