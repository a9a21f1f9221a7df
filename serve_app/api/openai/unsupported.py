"""Other servers' fields that would change the output and are not implemented, with the values that do not.

A field that only tunes one of these, such as `mirostat_tau`, does nothing alone and is not listed.
"""

from typing import Any

from ..body import NeutralValues

_EMPTY: tuple[Any, ...] = ({}, [], "")

_OPENAI: NeutralValues = {
    **dict.fromkeys(("functions", "suffix"), _EMPTY),
    **dict.fromkeys(("web_search_options", "moderation", "audio"), ()),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
_VLLM: NeutralValues = {
    **dict.fromkeys(("spaces_between_special_tokens", "include_reasoning"), (True,)),
    **dict.fromkeys(("early_stopping", "watermarking", "return_tokens_as_token_ids", "return_prompt_text"), (False,)),
    **dict.fromkeys(("bad_words", "logits_processors", "vllm_xargs"), _EMPTY),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "mm_processor_kwargs", "media_io_kwargs"), ({},)),
    **dict.fromkeys(("structural_tag", "guided_whitespace_pattern", "allowed_token_ids", "logprob_token_ids"), ()),
    **dict.fromkeys(("repetition_detection", "prompt_embeds", "chat_template", "documents"), ()),
}
_SGLANG: NeutralValues = {
    **dict.fromkeys(("separate_reasoning", "stream_reasoning"), (True,)),
    **dict.fromkeys(("return_routed_experts", "return_prompt_token_ids", "return_meta_info"), (False,)),
    **dict.fromkeys(("return_sampling_mask", "return_input_ids_in_sglext", "return_output_ids_in_sglext"), (False,)),
    **dict.fromkeys(("stop_regex", "lora_path", "session_params", "extra_key", "reasoning", "watermark"), _EMPTY),
    **dict.fromkeys(("custom_logit_processor", "custom_params", "images_config", "video_config"), _EMPTY),
    **dict.fromkeys(("input_ids", "max_dynamic_patch", "min_dynamic_patch"), ()),
}
_LLAMA_CPP: NeutralValues = {
    **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability", "n_indent", "n_probs"), (0,)),
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z"), (1,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("grammar_lazy", "post_sampling_probs", "return_tokens"), (False,)),
    **dict.fromkeys(("lora", "response_fields", "grammar_triggers", "preserved_tokens"), _EMPTY),
    **dict.fromkeys(("generation_prompt", "chat_parser", "reasoning_budget_message"), _EMPTY),
    **dict.fromkeys(("reasoning_budget_start_tag", "reasoning_budget_end_tag", "reasoning_budget_end_tags"), _EMPTY),
    "adaptive_target": (-1, -0.01),
    "min_keep": (0, 1),
    "parse_tool_calls": (True,),
    "reasoning_format": ("auto", "deepseek"),
}
_EVERYWHERE = _OPENAI | _VLLM | _SGLANG | _LLAMA_CPP

IN_CHAT: NeutralValues = _EVERYWHERE | {"echo": (False,), "add_special_tokens": (False,)}
IN_COMPLETIONS: NeutralValues = _EVERYWHERE | {
    "reasoning_effort": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "top_logprobs": (0,),
}
IN_EMBEDDINGS: NeutralValues = {
    **dict.fromkeys(("lora", "lora_path"), _EMPTY),
    "messages": (),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "embd_normalize": (2,),
}
IN_TOKENIZE: NeutralValues = {
    **dict.fromkeys(("return_token_strs", "with_pieces"), (False,)),
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), ({},)),
    "chat_template": (),
    "parse_special": (True,),
}
