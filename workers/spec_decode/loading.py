"""Tells a drafter's kind from its files, and refuses one that does not fit the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.files import ModelFiles
from ..checkpoint.model_config import HFConfig
from ..checkpoint.opening import open_weights
from ..checkpoint.weights import Weights
from ..core.config import EngineConfig, SpeculativeConfig
from ..core.errors import StartupError
from ..layers.weight_loader import WeightLoader
from ..models.interfaces import CausalLM
from .draft_model import check_tokenizer, load_draft_model
from .drafter import Drafter
from .eagle import load_eagle
from .eagle3 import load_eagle3
from .mtp import load_mtp

Loader = Callable[[CausalLM, WeightLoader], Drafter]


def find_drafter(config: EngineConfig, checkpoint: Checkpoint) -> Callable[[CausalLM], Drafter] | None:
    """Returns what loads it once the target is loaded. A drafter that the user names goes before the model's MTP."""
    speculation = config.speculative_config
    files = checkpoint.drafter
    name = f"the drafter {speculation.model}" if files else "the model's MTP modules"
    with _blaming(name):
        found = _find_named(config, checkpoint, files) if files else _find_mtp(config, checkpoint)
    if found is None:
        if speculation.acceptance == "rejection":
            raise StartupError("rejection sampling needs a model drafter: set speculative_config.model")
        return None
    loader, weights = found

    def load(target: CausalLM) -> Drafter:
        with _blaming(name):
            drafter = loader(target, target.loader.reading(weights))
        return replace(drafter, name=speculation.model or name)

    return load


def _find_mtp(config: EngineConfig, checkpoint: Checkpoint) -> tuple[Loader, Weights] | None:
    mtp = checkpoint.model_config.mtp
    method = config.speculative_config.method
    if method in ("auto", "mtp") and mtp:
        weights = open_weights(checkpoint, config.load_format)
        # Fine-tunes drop the modules and keep the setting.
        if method == "mtp" or weights.has_module(f"{mtp.layers[0].prefix}.{mtp.projection}"):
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
    if method not in ("auto", kind):
        raise StartupError(f"its kind is {kind}, not {method}; set the method to that or to auto")
    if kind != "draft_model":
        return partial(load_eagle3 if kind == "eagle3" else load_eagle, files.config), weights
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
    check_tokenizer(drafter, checkpoint)
    return partial(load_draft_model, drafter), weights


def _kind(config: HFConfig, weights: Weights) -> str:
    if kind := config.get("speculators_model_type"):
        if kind not in ("eagle", "eagle3"):
            raise StartupError(f"the speculators type {kind!r} is not supported; these are: eagle, eagle3")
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
    except (TypeError, AttributeError) as error:
        raise StartupError(f"{name}: its config.json has a value of the wrong kind: {error}") from None
