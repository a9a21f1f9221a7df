"""Fixes at start-up what every process must agree on: the tokens of the system prompts, and the adapters' files."""

import contextlib
from dataclasses import replace
from itertools import takewhile

from ...workers.checkpoint.checkpoint import Checkpoint
from ...workers.core.errors import InvalidRequest, StartupError
from ..generation.adapters import given_adapters
from ..settings.options import ServerConfig
from ..text.tokenizer import Tokenizer


def pinned(config: ServerConfig) -> ServerConfig:
    if config.engine.lora_modules:
        adapters = given_adapters(config.engine, Checkpoint(config.engine).model_config, config.model_names)
        engine = replace(
            config.engine, lora_modules=tuple(f"{name}={adapter.path}" for name, adapter in adapters.items())
        )
        config = replace(config, engine=engine, adapters=tuple(adapters.values()))
    return _with_pinned_prompts(config)


def _with_pinned_prompts(config: ServerConfig) -> ServerConfig:
    if not config.tasks:
        return config
    checkpoint = Checkpoint(config.engine)
    tokenizer = Tokenizer(checkpoint.tokenizer_folder, checkpoint.max_model_len, config.chat_template)
    context = checkpoint.max_model_len
    prompts: dict[tuple[int, ...], None] = {}
    for task, text in config.tasks.items():
        try:
            prefixes = [tuple(tokenizer.encode(text, f"the prompt of task {task!r}"))]
        except InvalidRequest as error:
            raise StartupError(f"--system-prompts: {error}") from None
        with contextlib.suppress(InvalidRequest):  # with no template that takes it, the task still serves completions
            prefixes.append(_chat_prefix(tokenizer, text))
        if (longest := max(map(len, prefixes))) >= context - 1:
            raise StartupError(f"--system-prompts: task {task!r} has {longest} tokens, and the context is {context}")
        prompts |= dict.fromkeys(prefix for prefix in prefixes if len(prefix) >= config.engine.block_size)
    return replace(config, engine=replace(config.engine, pinned_prompts=tuple(prompts)))


def _chat_prefix(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    """What the template writes before the user's first words."""
    one, other = (
        tokenizer.encode_chat([{"role": "system", "content": text}, {"role": "user", "content": words}])
        for words in ("a", "1")
    )
    return tuple(token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
