"""Gives a file's tensors the names that the families load them by, and parts those that the converter joined."""

import math
import re
from collections.abc import Iterator, Mapping

from ...core.errors import StartupError
from ..model_config import HFConfig
from .architectures import LAYER_NAMES, MODEL_NAMES, GGUFArchitecture, find_architecture
from .delta_net import as_trained, joined_rows
from .header import MAX_EXPERTS, GGUFHeader, TensorEntry
from .hybrids import as_shaped_in_training

# These go into the rope's settings, under the names given.
ROPE_TENSORS = {
    "rope_freqs.weight": "frequency_divisors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
_NAME = re.compile(r"(?:blk\.(?P<layer>\d{1,9})\.)?(?P<module>.+?)(?:\.(?P<suffix>weight|bias|scale))?")
_MAX_ENTRIES = 1 << 20

Entries = Iterator[tuple[str, TensorEntry]]


def rename_tensors(header: GGUFHeader, config: HFConfig) -> dict[str, TensorEntry]:
    architecture, _ = find_architecture(header.keys)
    renamed = {}
    for stored_name, stored in header.tensors.items():
        if stored_name in ROPE_TENSORS:
            continue
        for name, entry in _entries_of(stored_name, stored, architecture, config):
            if name in renamed:
                raise StartupError(f"{stored_name} repeats what another tensor holds")
            renamed[name] = entry
        if len(renamed) > _MAX_ENTRIES:
            raise StartupError(f"it has more than {_MAX_ENTRIES:,} matrices")
    return renamed


def _entries_of(name: str, stored: TensorEntry, architecture: GGUFArchitecture, config: HFConfig) -> Entries:
    unknown = StartupError(
        f"a {config['model_type']} model has no place for {name:.100}, of shape {list(stored.shape)}"
    )
    if (parsed := _NAME.fullmatch(name)) is None:
        raise unknown
    layer, stored_module, suffix = parsed.groups("")
    names = _names_in(layer, architecture, config)
    is_recurrent = bool(layer) and config.get("layer_types", [])[int(layer) :][:1] == ["linear_attention"]
    is_stack = stored_module.endswith("_exps") and suffix != "scale"
    if is_stack and (len(stored.shape) < 2 or stored.shape[0] > MAX_EXPERTS):
        raise unknown
    if stored_module == "ffn_gate_inp_shexp":
        stored = stored._replace(shape=(1, *stored.shape)[-2:])
    if stored_module in ("attn_k_b", "attn_v_b"):  # a matrix for each head
        stored = stored._replace(shape=(math.prod(stored.shape[:-1]), stored.shape[-1]))
    stored = as_shaped_in_training(stored_module, stored)
    sizes = joined_rows(stored_module, config) if is_recurrent else None
    for index, whole in enumerate(stored.unstacked() if is_stack else [stored]):
        parts = sizes or _joined_rows(stored_module, whole, config, is_recurrent or config["model_type"] == "phi3")
        for module, entry in _parted(name, whole, parts):
            if architecture.interleaves_heads and module in ("attn_q", "attn_k"):
                entry = entry._replace(interleaved_head=config["head_dim"])
            if is_recurrent:
                entry = as_trained(module, entry, config, architecture.tiles_value_heads)
            if exact := names.get(f"{module}.{suffix}"):
                yield exact, entry
            elif suffix in ("weight", "bias") and module in names:
                yield f"{names[module].format(index)}.{suffix}", entry
            else:
                raise unknown


def _names_in(layer: str, architecture: GGUFArchitecture, config: HFConfig) -> dict[str, str]:
    """The whole names of the modules of the layer with this number, or of those outside any."""
    if not layer:
        return {**MODEL_NAMES, **architecture.model_names}
    prefix = f"model.layers.{layer}"
    mtp_names: Mapping[str, str] = {}
    if architecture.mtp_names and int(layer) >= config["num_hidden_layers"]:
        prefix = f"mtp.layers.{int(layer) - config['num_hidden_layers']}"
        mtp_names = architecture.mtp_names
    names = {**LAYER_NAMES, **architecture.layer_names}
    return {module: f"{prefix}.{name}" for module, name in names.items()} | dict(mtp_names)


def _joined_rows(module: str, entry: TensorEntry, config: HFConfig, keeps_qkv: bool) -> dict[str, int]:
    """By the modules that they would be stored as, if alone."""
    num_rows = entry.shape[0]
    if module == "attn_qkv" and not keeps_qkv:
        query_rows = config["num_attention_heads"] * config["head_dim"] * (1 + config.get("attn_output_gate", False))
        kv_rows = config["num_key_value_heads"] * config["head_dim"]
        return {"attn_q": query_rows, "attn_k": kv_rows, "attn_v": kv_rows}
    if module == "ffn_gate_up_exps":
        return {"ffn_gate_exps": num_rows // 2, "ffn_up_exps": num_rows // 2}
    return {module: num_rows}


def _parted(name: str, entry: TensorEntry, sizes: dict[str, int]) -> Entries:
    if sum(sizes.values()) != entry.shape[0]:
        raise StartupError(f"{name} has {entry.shape[0]} rows, and should have {sum(sizes.values())}")
    first = 0
    for part, size in sizes.items():
        yield part, entry.rows(first, size)
        first += size
