"""Gives a file's tensors the names that the families load them by, and parts those that the converter joined."""

import re
from collections.abc import Iterator

from ...core.errors import StartupError
from ..model_config import HFConfig
from .architectures import LAYER_NAMES, MAX_EXPERTS, MODEL_NAMES, GGUFArchitecture, find_architecture
from .header import GGUFHeader, TensorEntry

ROPE_DIVISORS = "rope_freqs.weight"  # it goes into the config
_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>.+)\.(?P<suffix>weight|bias)")
_MAX_ENTRIES = 1 << 20

Entries = Iterator[tuple[str, TensorEntry]]


def rename_tensors(header: GGUFHeader, config: HFConfig) -> dict[str, TensorEntry]:
    architecture, _ = find_architecture(header.keys)
    renamed = {}
    for stored_name, stored in header.tensors.items():
        if stored_name == ROPE_DIVISORS:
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
    layer, stored_module, suffix = parsed.groups()
    prefix = f"model.layers.{layer}." if layer else ""
    names = {**LAYER_NAMES, **architecture.layer_names} if layer else MODEL_NAMES
    is_stack = stored_module.endswith("_exps")
    if is_stack and (len(stored.shape) < 2 or stored.shape[0] > MAX_EXPERTS):
        raise unknown
    for index, whole in enumerate(stored.unstacked() if is_stack else [stored]):
        for module, entry in _unfused(name, stored_module, whole, config):
            if architecture.interleaves_heads and module in ("attn_q", "attn_k"):
                entry = entry._replace(interleaved_head=config["head_dim"])
            if exact := names.get(f"{module}.{suffix}"):
                yield prefix + exact, entry
            elif module in names:
                yield f"{prefix}{names[module].format(index)}.{suffix}", entry
            else:
                raise unknown


def _unfused(name: str, module: str, entry: TensorEntry, config: HFConfig) -> Entries:
    """By the modules that they would be stored as, if alone."""
    num_rows = entry.shape[0]
    if module == "attn_qkv":
        query_rows = config["num_attention_heads"] * config["head_dim"]
        kv_rows = config["num_key_value_heads"] * config["head_dim"]
        sizes = {"attn_q": query_rows, "attn_k": kv_rows, "attn_v": kv_rows}
    elif module == "ffn_gate_up_exps":
        sizes = {"ffn_gate_exps": num_rows // 2, "ffn_up_exps": num_rows // 2}
    else:
        yield module, entry
        return
    if sum(sizes.values()) != num_rows:
        raise StartupError(f"{name} has {num_rows} rows, and should have {sum(sizes.values())}")
    first = 0
    for part, size in sizes.items():
        yield part, entry.rows(first, size)
        first += size
