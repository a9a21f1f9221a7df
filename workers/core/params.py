"""What a caller asks for, with the range of each value."""

import numbers
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from .errors import InvalidRequest
from .request import LogitBias

Side = Literal["left", "right"]

MAX_SAMPLES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_BIASES = 16_384
MAX_NGRAM_SIZE = 128
MAX_BEAMS = 64
MAX_LOGIT_IDS = 16_384
MAX_SALT_LENGTH = 1024
MAX_TIMEOUT_S = 7 * 24 * 3600
_EXACT_FLOATS = 2**53  # a larger float may have been rounded from another whole number
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(kw_only=True)  # not frozen: vLLM's scripts set its fields, and `LLM` checks them again
class SamplingParams:
    """How to generate. A sampling setting left at None comes from the model's generation_config.json."""

    n: int = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int | None = None
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    prompt_logprobs: int | None = None
    return_hidden_states: bool = False
    return_logits: bool | Sequence[int] = False
    logprobs: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    speculation: bool | int = True
    prediction: str | None = None
    cache_salt: str | None = None
    priority: int = 0
    timeout: float | None = None
    structured_outputs: Mapping[str, Any] | None = None
    thinking_token_budget: int | None = None
    adapter: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None

    def __post_init__(self) -> None:
        for name, kind, lowest, highest in (
            ("n", numbers.Integral, 1, MAX_SAMPLES),
            ("max_tokens", numbers.Integral, 1, 2**31 - 1),
            ("temperature", numbers.Real, 0, 100),
            ("top_k", numbers.Integral, -1, 2**31 - 1),
            ("top_p", numbers.Real, 0, 1),
            ("min_p", numbers.Real, 0, 1),
            ("seed", numbers.Integral, -(2**63), 2**64 - 1),
            ("repetition_penalty", numbers.Real, 0.01, 100),
            ("presence_penalty", numbers.Real, -2, 2),
            ("frequency_penalty", numbers.Real, -2, 2),
            ("no_repeat_ngram_size", numbers.Integral, 0, MAX_NGRAM_SIZE),
            ("min_tokens", numbers.Integral, 0, 2**31 - 1),
            ("num_beams", numbers.Integral, 1, MAX_BEAMS),
            ("length_penalty", numbers.Real, -10, 10),
            ("prompt_logprobs", numbers.Integral, 0, MAX_LOGPROBS),
            ("logprobs", numbers.Integral, 0, MAX_LOGPROBS),
            ("speculation", numbers.Integral, 0, 2**31 - 1),
            ("priority", numbers.Integral, -(2**31), 2**31 - 1),
            ("timeout", numbers.Real, 0.001, MAX_TIMEOUT_S),
            ("thinking_token_budget", numbers.Integral, 0, 2**31 - 1),
            ("truncate_prompt_tokens", numbers.Integral, -1, 2**31 - 1),
        ):
            value: Any = getattr(self, name)
            if value is None and getattr(SamplingParams, name) is None:
                continue
            if kind is numbers.Integral:
                value = whole(value)
                setattr(self, name, value)
            if not (isinstance(value, kind) and lowest <= value <= highest):  # type: ignore[operator]
                what = "a whole number" if kind is numbers.Integral else "a number"
                raise InvalidRequest(name, f"must be {what} from {lowest} to {highest}")
        for name, kinds, what in (
            ("stop", (str, list, tuple), "a string or a list of strings"),
            ("stop_token_ids", (list, tuple), "a list of token ids"),
            ("prediction", (str,), "a string"),
            ("adapter", (str,), "the name of one of lora_modules"),
            ("cache_salt", (str,), "a string"),
            ("logit_bias", (Mapping,), "a map from token ids to numbers"),
            ("return_hidden_states", (bool,), "true or false"),
            ("return_logits", (bool, list, tuple), "true, false or a list of token ids"),
            ("ignore_eos", (bool,), "true or false"),
            ("structured_outputs", (Mapping,), "an object with one of json, regex, choice, grammar and json_object"),
        ):
            if not isinstance(getattr(self, name), (*kinds, type(None))):
                raise InvalidRequest(name, f"must be {what}")
        for name in ("include_stop_str_in_output", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise InvalidRequest(name, "must be true or false")
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequest("truncate_prompt_tokens", "must be at least 1, or -1 for as many as fit")
        if self.truncation_side not in (None, "left", "right"):
            raise InvalidRequest("truncation_side", "must be left or right")
        if not all(isinstance(stop, str) and not _SURROGATE.search(stop) for stop in self.stop_strings):
            raise InvalidRequest("stop", "must be a string or a list of strings")
        if len(self.stop_strings) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stop_strings):
            raise InvalidRequest("stop", f"takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters")
        if len(self.stop_token_ids or ()) > MAX_STOP_TOKEN_IDS:
            raise InvalidRequest("stop_token_ids", f"takes up to {MAX_STOP_TOKEN_IDS} ids")
        if len(self.cache_salt or "") > MAX_SALT_LENGTH:
            raise InvalidRequest("cache_salt", f"takes up to {MAX_SALT_LENGTH} characters")
        biases = (self.logit_bias or {}).values()
        if len(biases) > MAX_BIASES or not all(isinstance(bias, numbers.Real) and abs(bias) <= 100 for bias in biases):
            raise InvalidRequest("logit_bias", f"takes up to {MAX_BIASES} token ids, each with a bias from -100 to 100")
        if isinstance(self.return_logits, list | tuple) and not 0 < len(self.return_logits) <= MAX_LOGIT_IDS:
            raise InvalidRequest("return_logits", f"takes from 1 to {MAX_LOGIT_IDS} token ids, or true for all")
        for name in ("stop_token_ids", "return_logits"):
            if isinstance(ids := getattr(self, name), list | tuple):
                setattr(self, name, type(ids)(token_ids(name, ids)))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequest("min_tokens", "must not be above max_tokens")
        if self.num_beams > 1:
            self._check_beam_search()

    def _check_beam_search(self) -> None:
        if self.n > self.num_beams:
            raise InvalidRequest("n", "must not be above num_beams")
        for name, neutral in (("temperature", (0,)), ("top_k", (0, -1)), ("top_p", (1,)), ("min_p", (0,))):
            if getattr(self, name) not in (None, *neutral):
                raise InvalidRequest(name, f"must be {neutral[0]} or absent with num_beams, which does not sample")

    @cached_property
    def biases(self) -> LogitBias | None:
        """`logit_bias` as requests hold it: made once, however many prompts these settings serve."""
        if not self.logit_bias:
            return None
        return LogitBias(token_ids("logit_bias", self.logit_bias), tuple(map(float, self.logit_bias.values())))

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))


def whole(value: Any) -> Any:
    """20 for 20.0, which is how pandas writes a column of whole numbers that has a gap. All else stays as it is."""
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_FLOATS:
        return int(value)
    return value


def token_ids(field: str, ids: Iterable[Any]) -> tuple[int, ...]:
    """A tuple of ints comes back itself, so that requests can share it."""
    try:
        tokens = tuple(ids)
        if set(map(type, tokens)) <= {int}:
            return tokens
        return tuple(operator.index(whole(token)) for token in tokens)
    except TypeError:
        raise InvalidRequest(field, "token ids must be whole numbers") from None
