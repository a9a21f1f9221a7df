"""Reads generation_config.json. Each key that would change transformers' output is obeyed, or gets a notice."""

from typing import Any

from ..core.errors import InvalidRequest, StartupError
from ..core.input_processor import GenerationDefaults
from ..core.params import SamplingParams

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")
_OBEYED_KEYS = (
    *_SAMPLING_KEYS,
    "do_sample",
    "eos_token_id",
    "max_new_tokens",
    "suppress_tokens",
    "begin_suppress_tokens",
)
# They say how transformers computes or what else it returns, and leave the tokens as they are.
_HARMLESS_KEYS = (
    "transformers_version",
    "bos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "use_cache",
    "max_cache_len",
    "disable_compile",
    "compile_config",
    "low_memory",
    "prefill_chunk_size",
    "renormalize_logits",
    "return_dict_in_generate",
    "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
    "attn_implementation",
    "trust_remote_code",
)
_HARMLESS_PREFIXES = ("_", "output_", "cache_", "num_assistant_")
_NEUTRAL_AT_ONE = (
    "num_beams",
    "num_beam_groups",
    "num_return_sequences",
    "length_penalty",
    "typical_p",
    "guidance_scale",
    "encoder_repetition_penalty",
)


def generation_defaults(
    generation: dict[str, Any], model_config: dict[str, Any], vocab_size: int
) -> GenerationDefaults:
    given = {name: generation[name] for name in _SAMPLING_KEYS if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        given["temperature"] = 0.0
    given["max_tokens"] = generation.get("max_new_tokens")
    try:
        SamplingParams(**given)
    except InvalidRequest as error:
        raise StartupError(f"generation_config.json: {error}") from None

    eos = generation.get("eos_token_id")
    if eos is None:
        eos = model_config.get("eos_token_id")
    return GenerationDefaults(
        eos_token_ids=frozenset([eos] if isinstance(eos, int) else eos or ()),
        suppress_tokens=_token_ids(generation, "suppress_tokens", vocab_size),
        begin_suppress_tokens=_token_ids(generation, "begin_suppress_tokens", vocab_size),
        **given,
    )


def generation_notices(generation: dict[str, Any], max_model_len: int) -> list[str]:
    """A key that nobody knows gets one too: a later transformers may obey it."""
    return [
        f"{name} {value!r:.100} in generation_config.json is not supported, and is not applied"
        for name, value in generation.items()
        if name not in _OBEYED_KEYS and not _changes_nothing(name, generation, max_model_len)
    ]


def _changes_nothing(name: str, generation: dict[str, Any], max_model_len: int) -> bool:
    value = generation[name]
    if value is None or name in _HARMLESS_KEYS or name.startswith(_HARMLESS_PREFIXES):
        return True
    if name == "max_length":
        return generation.get("max_new_tokens") is not None or (isinstance(value, int) and value >= max_model_len)
    if name in _NEUTRAL_AT_ONE:
        return value == 1
    return not value and not name.endswith("_token_id")  # 0 is a token like any other


def _token_ids(generation: dict[str, Any], name: str, vocab_size: int) -> tuple[int, ...]:
    """As in transformers, an id outside the vocabulary matches nothing."""
    ids = generation.get(name) or []
    if not (isinstance(ids, list) and all(isinstance(token, int) for token in ids)):
        raise StartupError(f"generation_config.json: {name} must be a list of token ids")
    return tuple(sorted({token for token in ids if 0 <= token < vocab_size}))
