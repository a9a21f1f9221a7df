"""Makes tokenizer.json and tokenizer_config.json from a header."""

import json
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ...core.errors import StartupError
from ..vocabulary import HARMONY_MARKERS
from .header import HeaderKeys
from .pre_tokenizers import PRE_TOKENIZERS

_SPACE = "▁"
_MAX_TOKEN_LENGTH = 1024
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file has room for one EOS, and models end their turns with others too.
_END_TOKENS = frozenset(
    [
        *("</s>", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>"),
        *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|EOT|>"),
        *("<|return|>", "<|call|>"),
    ]
)


class TokenTable:
    def __init__(self, keys: HeaderKeys) -> None:
        self.keys = keys.under("tokenizer.ggml")
        self.texts: list[str] = self.keys.array("tokens", str, [])
        self.types: list[int] = self.keys.array("token_type", int, [TokenType.NORMAL.value] * len(self.texts))
        if len(self.types) != len(self.texts):
            raise StartupError(f"it has {len(self.texts)} tokens, and {len(self.types)} token types")

    def ids(self, *types: TokenType) -> dict[str, int]:
        return {self.texts[token]: token for token, kind in enumerate(self.types) if kind in types}

    def vocabulary(self) -> dict[str, int]:
        """Added tokens are in it too, or the library would number them anew."""
        return self.ids(*(kind for kind in TokenType if kind != TokenType.UNUSED))

    def id_of(self, role: str) -> int | None:
        """Writers mark a role that no token has with an id outside the table."""
        token = self.keys.integer(f"{role}_token_id", None, lowest=-1, highest=2**32)
        return token if token is not None and token >= 0 and (token < len(self.texts) or not self.texts) else None

    def text_of(self, role: str) -> str | None:
        token = self.id_of(role)
        return None if token is None else self.texts[token]


def stop_token_ids(keys: HeaderKeys) -> list[int]:
    table = TokenTable(keys)
    named = {table.id_of(role) for role in ("eos", "eot", "eom")}
    added = table.ids(TokenType.CONTROL, TokenType.USER_DEFINED)
    ends = _END_TOKENS - HARMONY_MARKERS if HARMONY_MARKERS.issubset(added) else _END_TOKENS
    spelt = {token for text, token in table.ids(TokenType.CONTROL).items() if text in ends}
    if "<turn|>" in added:  # Gemma 4 hands over to a tool with a token that its files do not flag
        spelt |= {added[text] for text in ("<turn|>", "<|tool_response>") if text in added}
    return sorted(token for token in named | spelt if token is not None)


def tokenizer_files(keys: HeaderKeys) -> dict[str, Any]:
    """By name. A file with no tokens has none, and serves token ids."""
    table = TokenTable(keys)
    if not table.texts:
        return {}
    kind = table.keys.text("model")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise StartupError(f"its tokenizer is of the kind {kind!r:.60}, which is not supported")
    tokenizer, adds_bos = _byte_level(table) if kind == "gpt2" else _sentencepiece(table)
    special = table.ids(TokenType.CONTROL, TokenType.UNKNOWN)
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in special])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in table.ids(TokenType.USER_DEFINED)])
    tokenizer.post_processor = _framing(table, adds_bos)
    settings = {name: text for name, role in _NAMED_TOKENS.items() if (text := table.text_of(role))}
    return {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": settings | {"tokenizer_class": "PreTrainedTokenizerFast"} | _chat_templates(keys),
    }


def _byte_level(table: TokenTable) -> tuple[Tokenizer, bool]:
    """Also whether it adds a BOS, if the file does not say."""
    name = table.keys.text("pre", "default")
    if name not in PRE_TOKENIZERS:
        raise StartupError(f"its pre-tokenizer {name!r:.60} is not supported")
    splitting = PRE_TOKENIZERS[name]
    vocabulary = table.vocabulary()
    merges = [_parse_merge(merge, vocabulary) for merge in table.keys.array("merges", str, [])]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    if table.keys.flag("normalizer.nfc", splitting.composes):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.adds_bos


def _parse_merge(merge: str, vocabulary: dict[str, int]) -> tuple[str, str]:
    left, _, right = merge.partition(" ")
    if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
        raise StartupError(f"its tokenizer's merge {merge!r:.60} has tokens that are not in the vocabulary")
    return left, right


def _sentencepiece(table: TokenTable) -> tuple[Tokenizer, bool]:
    """As `_byte_level`."""
    unknown = next(iter(table.ids(TokenType.UNKNOWN)), None)
    vocabulary = table.vocabulary()
    lists_merges = table.keys.text("model") == "gemma4"
    listed = table.keys.array("merges", str, []) if lists_merges else []
    merges = [_parse_merge(merge, vocabulary) for merge in listed] or _merges_by_score(table)
    model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    adds_space = table.keys.flag("add_space_prefix", not lists_merges)
    prepending = [normalizers.Prepend(_SPACE)] if adds_space else []
    stripping = [decoders.Strip(" ", left=1)] if adds_space else []
    tokenizer.normalizer = normalizers.Sequence([*prepending, normalizers.Replace(" ", _SPACE)])
    spelling = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*spelling, *stripping])
    return tokenizer, True


def _merges_by_score(table: TokenTable) -> list[tuple[str, str]]:
    """SentencePiece joins the pair whose piece scores best, and of equals the leftmost, which grows it rightwards."""
    pieces = table.ids(TokenType.NORMAL)
    scores = table.keys.array("scores", float, [0.0] * len(table.texts))
    if len(scores) != len(table.texts):
        raise StartupError(f"its tokenizer has {len(table.texts)} tokens, and {len(scores)} scores")
    if max(map(len, pieces), default=0) > _MAX_TOKEN_LENGTH:
        raise StartupError(f"its tokenizer has a token of more than {_MAX_TOKEN_LENGTH} characters")
    if len({scores[token] for token in pieces.values()}) == 1:  # made from a tokenizer.json, whose ids are ranks
        scores = [-token for token in range(len(scores))]
    pairs = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in pairs if left in pieces and right in pieces]
    return sorted(merges, key=lambda pair: (-scores[pieces[pair[0] + pair[1]]], -len(pair[0]), -len(pair[1])))


def _framing(table: TokenTable, adds_bos: bool) -> Any:
    """What puts a BOS before a text and an EOS after it."""
    wanted = {"bos": table.keys.flag("add_bos_token", adds_bos), "eos": table.keys.flag("add_eos_token", False)}
    ids = {role: token for role in wanted if wanted[role] and (token := table.id_of(role)) is not None}
    template = [piece for piece in ("bos", "$A", "eos") if piece in ids or piece == "$A"]
    added = [{"id": role, "ids": [token], "tokens": [table.texts[token]]} for role, token in ids.items()]
    return processors.TemplateProcessing(single=template, special_tokens=added)


def _chat_templates(keys: HeaderKeys) -> dict[str, Any]:
    default = keys.text("tokenizer.chat_template", None)
    named = keys.under("tokenizer.chat_template")
    templates = {name: named.text(name) for name in named.as_dict()}
    if not templates:
        return {"chat_template": default}
    templates |= {"default": default} if default else {}
    return {"chat_template": [{"name": name, "template": template} for name, template in templates.items()]}
