"""Tells a drafter's kind from its files, and refuses one that does not fit the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.files import ModelFiles
from ..checkpoint.footprint import bits_of_a_weight
from ..checkpoint.model_config import HFConfig
from ..checkpoint.opening import open_weights
from ..checkpoint.weights import Weights
from ..core.config import EngineConfig, Quantization, SpeculativeConfig
from ..core.errors import StartupError
from ..layers.weight_loader import WeightLoader
from ..models.interfaces import CausalLM
from .assistant import MODEL_TYPES, Assistant, load_assistant
from .block.config import BLOCK_KINDS, block_kind
from .block.model import BlockDrafter, load_block_drafter
from .draft_model import check_tokenizer, load_draft_model
from .drafter import Drafter, refuse_recurrent
from .eagle import load_eagle
from .eagle3 import load_eagle3
from .mtp import load_mtp
from .self_draft import load_copy, why_no_copy

AnyDrafter = Drafter | Assistant | BlockDrafter
Loader = Callable[[CausalLM, WeightLoader], AnyDrafter]
_HEAD_LOADERS: dict[str, Callable[..., AnyDrafter]] = {
    "dflash": load_block_drafter,
    "dspark": load_block_drafter,
    "eagle": load_eagle,
    "eagle3": load_eagle3,
    "mtp": load_assistant,
}
_SPECULATORS_KINDS = {"eagle": "eagle", "eagle3": "eagle3", **BLOCK_KINDS}


def find_drafter(config: EngineConfig, checkpoint: Checkpoint) -> Callable[[CausalLM], AnyDrafter] | None:
    """Returns what loads it once the target is loaded. A drafter that the user names goes before the model's MTP."""
    speculation = config.speculative_config
    if speculation.method == "self_draft":
        if reason := why_no_copy(config, checkpoint):
            raise StartupError(f"the model cannot draft for itself: {reason}")
        return partial(load_copy, config, checkpoint)
    files = checkpoint.drafter
    name = f"the drafter {speculation.model}" if files else "the model's MTP modules"
    with _blaming(name):
        found = _find_named(config, checkpoint, files) if files else _find_mtp(config, checkpoint)
    if found is None:
        if speculation.acceptance == "rejection":
            raise StartupError("rejection sampling needs a model drafter: set speculative_config.model")
        return None
    loader, weights = found

    def load(target: CausalLM) -> AnyDrafter:
        reader = target.loader.reading(weights)
        if (
            files
            and checkpoint.quant_config
            and not weights.quant_config
            and _kind(files.config, weights) in _HEAD_LOADERS
        ):
            reader = replace(reader, quantization=_rounding_beside(config, checkpoint, target))
        with _blaming(name):
            drafter = loader(target, reader)
        return replace(drafter, name=speculation.model or name)

    return load


def _rounding_beside(config: EngineConfig, checkpoint: Checkpoint, target: CausalLM) -> Quantization:
    """For a head. In 16 bits it would cost too large a share of a quantized target's step."""
    num_bits = bits_of_a_weight(config, checkpoint)
    if config.rounding != "none" or num_bits > 12:
        return config.rounding
    if num_bits < 7:
        return "int4"
    return "int8" if target.loader.ops.device.type == "cpu" else "none"


def _find_mtp(config: EngineConfig, checkpoint: Checkpoint) -> tuple[Loader, Weights] | None:
    mtp = checkpoint.model_config.mtp
    method = config.speculative_config.method
    if method in ("auto", "mtp") and mtp:
        weights = open_weights(checkpoint, config.load_format)
        # Fine-tunes drop the modules and keep the setting.
        if method == "mtp" or weights.has_module(f"{mtp.prefixes[0]}.{mtp.projection}"):
            return partial(load_mtp, mtp), weights
    if method == "mtp":
        raise StartupError("it has none; leave the method at auto")
    return None


def _find_named(config: EngineConfig, checkpoint: Checkpoint, files: ModelFiles) -> tuple[Loader, Weights]:
    weights = open_weights(files, config.load_format, allow_pickle=True)
    method = config.speculative_config.method
    kind = _kind(files.config, weights)
    if config.load_format == "dummy" and method != "auto":  # only its tensors tell an original EAGLE head from a model
        kind = method
    is_block = {method, kind} <= {"dflash", "dspark"}  # DeepSpec saves both under one name
    if method not in ("auto", kind) and not is_block:
        raise StartupError(f"its kind is {kind}, not {method}; set the method to that or to auto")
    if kind in _HEAD_LOADERS:
        return partial(_HEAD_LOADERS[kind], files.config), weights
    drafter_config = replace(
        config,
        model=files.pinned_name,
        revision=files.revision,
        tokenizer=config.tokenizer if files.gguf and files.gguf.tokenizer_problem else None,
        hf_overrides=None,
        max_model_len=None,
        generation_config="vllm",
        speculative_config=SpeculativeConfig(),
    )
    drafter = Checkpoint(drafter_config)
    refuse_recurrent(drafter.model_config)
    if drafter.model_config.is_foreign and not checkpoint.model_config.is_foreign:  # whose passes are captured
        raise StartupError("a model that runs through transformers can draft only for another such")
    check_tokenizer(drafter, checkpoint)
    return partial(load_draft_model, drafter), weights


def _kind(config: HFConfig, weights: Weights) -> str:
    if config.get("model_type") in MODEL_TYPES:
        return "mtp"  # as vLLM calls it
    if kind := config.get("speculators_model_type"):
        if kind not in _SPECULATORS_KINDS:
            known = ", ".join(_SPECULATORS_KINDS)
            raise StartupError(f"the speculators type {kind!r} is not supported; these are: {known}")
        return _SPECULATORS_KINDS[kind]
    if kind := block_kind(config):
        return kind
    named_so = any("eagle3" in name.lower() for name in config.get("architectures") or ())
    if named_so or "draft_vocab_size" in config or "midlayer.hidden_norm.weight" in weights:
        return "eagle3"
    return "eagle" if "fc.weight" in weights else "draft_model"


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{name}: {error}") from None
    except KeyError as error:
        raise StartupError(f"{name}: its config.json lacks {error}") from None
    except (TypeError, AttributeError) as error:
        raise StartupError(f"{name}: its config.json has a value of the wrong kind: {error}") from None
