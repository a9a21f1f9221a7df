"""How Gated DeltaNet is stored: its settings, its names, and the order of its value heads."""

from collections.abc import Collection

from ...core.errors import StartupError
from ..model_config import HFConfig
from .header import HeaderKeys, HeadTiling, TensorEntry
from .hybrids import layers_with

DELTA_NET_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a.": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}


def delta_net_settings(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    """The tensors tell each layer's type, which older files have no key for."""
    recurs = layers_with("ssm_a", keys, tensors)
    num_value_heads = keys.integer("ssm.time_step_rank")
    return {
        "layer_types": ["linear_attention" if own else "full_attention" for own in recurs],
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_value_head_dim": keys.integer("ssm.inner_size") // num_value_heads,
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_num_value_heads": num_value_heads,
        "attn_output_gate": True,
        "norm_offset": 0.0,
    }


def joined_rows(module: str, config: HFConfig) -> dict[str, int] | None:
    """The rows of each module in a tensor that joins several."""
    num_value_heads = config["linear_num_value_heads"]
    value_rows = num_value_heads * config["linear_value_head_dim"]
    return {
        "attn_qkv_gate": {"attn_qkv": _num_query_and_key_rows(config) + value_rows, "attn_gate": value_rows},
        "ssm_beta_alpha": {"ssm_beta": num_value_heads, "ssm_alpha": num_value_heads},
    }.get(module)


def as_trained(module: str, entry: TensorEntry, config: HFConfig, tiles_value_heads: bool) -> TensorEntry:
    """Notes what the reader must undo."""
    num_key_heads = config["linear_num_key_heads"]
    group = config["linear_num_value_heads"] // num_key_heads
    if not tiles_value_heads or group < 2:
        return entry
    value_dim = config["linear_value_head_dim"]
    places = dict.fromkeys(("attn_qkv", "ssm_conv1d"), (0, _num_query_and_key_rows(config), value_dim))
    places |= dict.fromkeys(("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"), (0, 0, 1))
    places |= {"attn_gate": (0, 0, value_dim), "ssm_out": (1, 0, value_dim)}
    if module not in places:
        return entry
    dim, first, size = places[module]
    if entry.shape[dim : dim + 1] != (first + num_key_heads * group * size,):
        raise StartupError(f"its {module} has the shape {list(entry.shape)}, which does not fit its ssm keys")
    return entry._replace(tiling=HeadTiling(dim, first, num_key_heads, group, size))


def _num_query_and_key_rows(config: HFConfig) -> int:
    return 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
