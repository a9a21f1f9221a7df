"""The bytes that each token adds to a reply. Stop strings and streamed text both come from this table."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.errors import StartupError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# The reasoning and tool parsers read these in the text, and some checkpoints flag them as special.
_MARKERS = frozenset(
    [
        *(
            f"<{end}{name}>"
            for name in ("think", "tool_call", "arg_key", "arg_value", "function_calls", "TOOLCALL")
            for end in ("", "/")
        ),
        *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        *(f"<|tool_call{name}|>" for name in ("_start", "_begin", "_argument_begin", "_end")),
        *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        *(f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")),
    ]
)
HARMONY_MARKERS = frozenset(("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"))
"""Markers only in a vocabulary that has them all: in others, <|end|> ends the reply."""


@dataclass(frozen=True)
class Vocabulary:
    """What the engine knows of the tokenizer."""

    token_bytes: list[bytes]  # empty for special tokens and padding rows, and for all if there is no tokenizer
    special_tokens: dict[int, bytes] = field(default_factory=dict)  # how they are written
    eos_token_ids: frozenset[int] = frozenset()
    strips_first_space: bool = False  # SentencePiece puts a space before a text, and decoding takes it away


def read_tokenizer_json(folder: Path) -> bytes | None:
    if (folder / "tokenizer.json").is_file():
        return (folder / "tokenizer.json").read_bytes()
    if (folder / "tokenizer_config.json").is_file():
        from transformers import AutoTokenizer  # slow to import, and needed only to convert older formats

        return AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str().encode()
    return None


def read_vocabulary(folder: Path, vocab_size: int) -> Vocabulary:
    if (text := read_tokenizer_json(folder)) is None:
        return Vocabulary([b""] * vocab_size)
    spec = _parse(text, folder / "tokenizer.json")
    settings = _optional_json(folder / "tokenizer_config.json")
    vocab = spec["model"]["vocab"]
    pieces = vocab if isinstance(vocab, dict) else {piece: token for token, (piece, _) in enumerate(vocab)}
    decoders = _flatten(spec.get("decoder"))
    token_bytes = _spell_pieces(pieces, decoders, vocab_size)

    added = {int(token): entry for token, entry in settings.get("added_tokens_decoder", {}).items()}
    added |= {entry["id"]: entry for entry in spec.get("added_tokens", ())}
    is_harmony = HARMONY_MARKERS.issubset(entry["content"] for entry in added.values())
    markers = _MARKERS | HARMONY_MARKERS if is_harmony else _MARKERS
    special_tokens = {}
    for token, entry in added.items():
        if token >= vocab_size:
            continue
        if entry.get("special") and entry["content"] not in markers:
            special_tokens[token] = entry["content"].encode()
            token_bytes[token] = b""
        else:
            token_bytes[token] = entry["content"].encode()

    ids = pieces | {entry["content"]: token for token, entry in added.items()}
    eos = ids.get(_eos_token(folder, settings))
    return Vocabulary(
        token_bytes=token_bytes,
        special_tokens=special_tokens,
        eos_token_ids=frozenset([eos] if eos is not None and eos < vocab_size else []),
        strips_first_space=not decoders or any(map(_strips_first_space, decoders)),
    )


def _spell_pieces(pieces: dict[str, int], decoders: list[dict[str, Any]], vocab_size: int) -> list[bytes]:
    table = [b""] * vocab_size
    kinds = {decoder["type"] for decoder in decoders}
    alphabet = _byte_level_alphabet()
    for piece, token in pieces.items():
        if token >= vocab_size:
            continue
        if "ByteLevel" in kinds:
            table[token] = b"".join(alphabet.get(letter) or letter.encode() for letter in piece)
        elif "ByteFallback" in kinds and (byte := _BYTE_TOKEN.fullmatch(piece)):
            table[token] = bytes.fromhex(byte[1])
        else:  # with no decoder, tokenizers puts a space between tokens
            table[token] = (piece.replace("▁", " ") if decoders else f" {piece}").encode()
    return table


def _flatten(decoder: dict[str, Any] | None) -> list[dict[str, Any]]:
    if not decoder:
        return []
    return [decoder, *(step for inner in decoder.get("decoders", ()) for step in _flatten(inner))]


def _strips_first_space(decoder: dict[str, Any]) -> bool:
    if decoder["type"] == "Metaspace":
        return decoder.get("prepend_scheme") != "never" and decoder.get("add_prefix_space", True)
    return decoder["type"] == "Strip" and decoder["content"] == " " and decoder["start"] > 0


def _eos_token(folder: Path, settings: dict[str, Any]) -> Any:
    """As in transformers, special_tokens_map.json has the last word only beside a config of the older kind."""
    older = _optional_json(folder / "special_tokens_map.json")
    names = older | settings if "added_tokens_decoder" in settings else settings | older
    eos = names.get("eos_token")
    return eos.get("content") if isinstance(eos, dict) else eos


def _optional_json(path: Path) -> dict[str, Any]:
    return _parse(path.read_bytes(), path) if path.is_file() else {}


def _parse(text: bytes, path: Path) -> dict[str, Any]:
    try:
        return json.loads(text)
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None


def _byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells printable Latin-1 bytes as themselves, and the others with the letters from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)).difference(printable))
    letters = {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}
    return {letter: bytes([byte]) for letter, byte in letters.items()}


def vocabulary_digest(token_bytes: list[bytes]) -> str:
    return hashlib.sha256(repr(token_bytes).encode()).hexdigest()[:16]
