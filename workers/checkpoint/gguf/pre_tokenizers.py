"""How each byte-level tokenizer splits a text. A file has only a name for that, in tokenizer.ggml.pre."""

from dataclasses import dataclass

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"

_LLAMA3 = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", _THREE_DIGITS, _SIGNS, _SPACES])
_QWEN2 = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _SIGNS, _SPACES])
_QWEN35 = "|".join([_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_TEKKEN = "|".join([*_CASED_WORDS, _DIGIT, _SIGNS_AND_SLASHES, _SPACES])
_GPT4O = "|".join([*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), _THREE_DIGITS, _SIGNS_AND_SLASHES, _SPACES])
_KIMI_WORDS = (word.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]") + f"{_CONTRACTION}?" for word in _CASED_WORDS)
_KIMI = "|".join([r"\p{Han}+", *_KIMI_WORDS, _THREE_DIGITS, _SIGNS, _SPACES])
_DEEPSEEK_WORDS = (r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*")
_DEEPSEEK_V3 = (_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", "|".join([*_DEEPSEEK_WORDS, _SPACES]))
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each splits the pieces of the one before
    composes: bool = False  # the text is first brought to Unicode's NFC
    whole_words: bool = False  # a piece that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # if the file does not say


_NAMES = {
    Splitting((_GPT2,)): ("gpt-2", "phi-2"),
    Splitting((_DIGIT, _GPT2)): ("smollm", "starcoder", "refact"),
    Splitting((_LLAMA3,), whole_words=True, adds_bos=True): ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"),
    Splitting((_LLAMA3,), whole_words=True): ("glm4",),
    Splitting((_LLAMA3,)): ("smaug-bpe", "dbrx", "chatglm-bpe"),
    Splitting((_QWEN2,), composes=True): ("qwen2", "deepseek-r1-qwen"),
    Splitting((_QWEN35,), composes=True): ("qwen35",),
    Splitting((_TEKKEN,), whole_words=True, adds_bos=True): ("tekken", "pixtral"),
    Splitting((_GPT4O,)): ("gpt-4o",),
    Splitting(_DEEPSEEK_V3): ("deepseek-v3",),
    Splitting((_KIMI,)): ("kimi-k2",),
    Splitting(_DEEPSEEK_CODER): ("deepseek-coder",),
}
PRE_TOKENIZERS = {name: splitting for splitting, names in _NAMES.items() for name in names}
