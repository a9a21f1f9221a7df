"""Turns what a caller asks for into the requests of a running engine."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .errors import ContextLengthExceeded, InvalidRequest
from .params import SamplingParams, token_ids
from .request import Adapter, Bar, Beams, Image, Penalties, Request, Sampling, Scoring, Spelling, Stopping, Thinking

_GREEDY_BELOW = 1e-5
_PLAIN_SPELLING = Spelling()
_NO_SEED = -1  # as in llama.cpp and vLLM


@dataclass(frozen=True)
class GenerationDefaults:
    eos_token_ids: frozenset[int] = frozenset()
    max_tokens: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class InputProcessor:
    """What a running engine accepts. The only way from a caller's input to a `Request`."""

    vocab_size: int
    max_model_len: int
    max_length: int  # less than max_model_len when the KV pool cannot hold a sequence that long
    max_num_seqs: int
    defaults: GenerationDefaults
    generates: bool = True
    remember_replies: bool | None = None

    def requests(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        prediction: Sequence[int] = (),
        tenant: str | None = None,
        *,
        grammar: str | None = None,
        thinking: Thinking | None = None,
        adapter: Adapter | None = None,
        images: tuple[Image, ...] = (),
        spelling: Spelling = _PLAIN_SPELLING,
    ) -> list[Request]:
        """One request for each of the `n` samples. A reply that reaches `max_length` ends there.

        `tenant` stands for a server's client, and is None in the caller's own process.
        `prediction` and the keywords are what the caller, who has the tokenizer and the files, made of its input.
        """
        if not self.generates:
            raise InvalidRequest("model", "has no output head, and gives only embeddings")
        if params.structured_outputs and grammar is None:
            raise InvalidRequest("structured_outputs", "has not been compiled into a grammar")
        if not len(prompt):
            raise InvalidRequest("prompt", "is empty")
        if len(prompt) >= self.max_length:
            raise self.too_long("prompt", f"has {len(prompt)} tokens", len(prompt))
        if len(prediction) > 2 * self.max_model_len:
            raise InvalidRequest("prediction", f"has {len(prediction)} tokens, over twice the model's context")
        tokens = self.checked_ids("prompt", prompt)
        stop_ids = frozenset(self.checked_ids("stop_token_ids", params.stop_token_ids or ()))
        stopping = Stopping(
            max_tokens=int(min(self._setting(params, "max_tokens") or self.max_length, self.max_length - len(prompt))),
            token_ids=stop_ids if params.ignore_eos else stop_ids | self.defaults.eos_token_ids,
            strings=params.stop_strings,
            min_tokens=int(params.min_tokens),
            include_stop_str_in_output=params.include_stop_str_in_output,
        )
        if params.num_beams > self.max_num_seqs:
            raise InvalidRequest("num_beams", f"must not be above this server's max_num_seqs, {self.max_num_seqs}")
        width = int(params.num_beams)
        parent_id = secrets.token_hex(12) if params.n * params.num_beams > 1 else ""
        sampling = self._sampling(params, len(tokens), stopping)
        scoring = self._scoring(params)
        speculation = params.speculation if width == 1 else 0
        expected = self.checked_ids("prediction", prediction)
        seed = secrets.randbits(64) if params.seed is None or params.seed == _NO_SEED else int(params.seed)
        return [
            Request(
                id=secrets.token_hex(12),
                prompt=tokens,
                sampling=replace(sampling, noise_key=_noise_key(seed, sample)),
                stopping=stopping,
                cache_namespace=hashlib.sha256(
                    ascii((tenant, params.cache_salt, adapter and adapter.digest)).encode()
                ).digest(),
                remembers_replies=self._remembers_replies(tenant, params.cache_salt),
                max_drafts=None if speculation is True else int(speculation),
                prediction=expected,
                priority=params.priority,
                timeout=params.timeout,
                grammar=grammar,
                thinking=thinking,
                parent_id=parent_id,
                beams=Beams(width, float(params.length_penalty), sample) if width > 1 else None,
                scoring=scoring,
                adapter=adapter,
                images=images,
                spelling=spelling,
            )
            for sample in range(params.n)
        ]

    def embedding_request(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        mean: bool,
        tenant: str | None = None,
        adapter: Adapter | None = None,
    ) -> Request:
        """It ends with its prefill, on a token that nobody reads."""
        params = replace(params, max_tokens=1, temperature=0, speculation=False)
        [request] = replace(self, generates=True).requests(prompt, params, tenant=tenant, adapter=adapter)
        return replace(request, sampling=Sampling(), scoring=Scoring(hidden_state=True, state_sum=mean))

    def too_long(self, field: str, what: str, num_tokens: int) -> ContextLengthExceeded:
        cause = "" if self.max_length == self.max_model_len else ", since its KV cache holds no more"
        return ContextLengthExceeded(field, what, num_tokens, self.max_length, cause)

    def checked_ids(self, field: str, ids: Sequence[int]) -> tuple[int, ...]:
        tokens = token_ids(field, ids)
        if not tokens or 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            return tokens
        raise InvalidRequest(field, f"token ids must be whole numbers from 0 to {self.vocab_size - 1}")

    def _remembers_replies(self, tenant: str | None, cache_salt: str | None) -> bool:
        """People share a key, and an accepted draft confirms another's reply. A salt says that they are one person."""
        if self.remember_replies is not None:
            return self.remember_replies
        return tenant is None or bool(cache_salt)

    def _sampling(self, params: SamplingParams, prompt_length: int, stopping: Stopping) -> Sampling:
        beams = int(params.num_beams)
        temperature = float(self._setting(params, "temperature")) if beams == 1 else 0.0
        return Sampling(
            temperature=0.0 if temperature < _GREEDY_BELOW else temperature,
            top_k=max(0, int(self._setting(params, "top_k"))),
            top_p=float(self._setting(params, "top_p")),
            min_p=float(self._setting(params, "min_p")),
            logprobs=None if params.logprobs is None else int(params.logprobs),
            # Enough that the search can go on at full width, even if the best ones all end their beams.
            candidates=min(2 * beams + len(stopping.token_ids), self.vocab_size) if beams > 1 else 0,
            penalties=self._penalties(params, prompt_length, stopping),
        )

    def _penalties(self, params: SamplingParams, prompt_length: int, stopping: Stopping) -> Penalties | None:
        if params.biases:
            self.checked_ids("logit_bias", params.biases.token_ids)
        penalties = Penalties(
            output_start=prompt_length,
            repetition=float(self._setting(params, "repetition_penalty")),
            presence=float(params.presence_penalty),
            frequency=float(params.frequency_penalty),
            no_repeat_ngram_size=int(self._setting(params, "no_repeat_ngram_size")),
            logit_bias=params.biases,
            suppressed=self.defaults.suppress_tokens,
            bars=self._bars(prompt_length, stopping),
        )
        return None if penalties == Penalties(prompt_length) else penalties

    def _bars(self, prompt_length: int, stopping: Stopping) -> tuple[Bar, ...]:
        bars = []
        ends = tuple(token for token in sorted(stopping.token_ids) if 0 <= token < self.vocab_size)
        if ends and stopping.min_tokens:
            bars.append(Bar(ends, until=prompt_length + min(stopping.min_tokens, stopping.max_tokens)))
        if self.defaults.begin_suppress_tokens:
            bars.append(Bar(self.defaults.begin_suppress_tokens, until=prompt_length + 1))
        return tuple(bars)

    def _scoring(self, params: SamplingParams) -> Scoring | None:
        ids = params.return_logits
        scoring = Scoring(
            logprobs=None if params.prompt_logprobs is None else int(params.prompt_logprobs),
            hidden_state=bool(params.return_hidden_states),
            logits=None if not ids else () if ids is True else self.checked_ids("return_logits", ids),
        )
        return None if scoring == Scoring() else scoring

    def _setting(self, params: SamplingParams, name: str) -> Any:
        given = getattr(params, name)
        return getattr(self.defaults, name) if given is None else given


def _noise_key(seed: int, sample: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed},{sample}".encode(), digest_size=8).digest(), "little", signed=True)
