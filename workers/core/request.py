"""The validated requests that the engine takes."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class LogitBias:
    """One object serves all the requests of a call."""

    token_ids: tuple[int, ...]  # all different
    values: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Bar:
    """Tokens that may not come at the start of a reply."""

    token_ids: tuple[int, ...]
    until: int  # the first position at which they may


@dataclass(frozen=True, slots=True)
class Penalties:
    """What changes a row's logits by its history."""

    output_start: int
    repetition: float = 1.0  # of tokens in the prompt and the reply
    presence: float = 0.0  # in the reply alone
    frequency: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: LogitBias | None = None
    suppressed: tuple[int, ...] = ()
    bars: tuple[Bar, ...] = ()


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    noise_key: int = 0
    logprobs: int | None = None
    candidates: int = 0  # for a beam: it reports so many of its best next tokens, and the host chooses
    penalties: Penalties | None = None


@dataclass(frozen=True, slots=True)
class Beams:
    width: int
    length_penalty: float
    place: int  # of the beam that this request gets, best first


@dataclass(frozen=True, slots=True)
class Scoring:
    """What a request wants to know of its prompt."""

    logprobs: int | None = None  # of each token but the first, with so many top ones
    hidden_state: bool = False  # at its last token
    logits: tuple[int, ...] | None = None  # there too, of these ids; with none listed, of all
    state_sum: bool = False  # over all its other tokens


@dataclass(frozen=True, slots=True)
class Adapter:
    """All that a rank needs to load it, so a replica that has just started knows every adapter."""

    name: str
    path: str
    digest: bytes  # of its files


@dataclass(frozen=True, slots=True)
class Image:
    data: bytes = field(compare=False, repr=False)  # its file, which is far smaller than its pixels
    digest: bytes
    places: tuple[int, ...]  # of its placeholders in the prompt, in order, and never the prompt's last
    grid: tuple[int, int] | None = None  # their rows and columns, if they have positions in two dimensions

    def __hash__(self) -> int:
        return hash((self.digest, self.places[0]))


@dataclass(frozen=True, slots=True)
class Stopping:
    max_tokens: int
    token_ids: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()
    min_tokens: int = 0  # their text is not searched for stop strings
    include_stop_str_in_output: bool = False


@dataclass(frozen=True, slots=True)
class Spelling:
    """Where a reply's text differs from its tokens' bytes. The rank's stops and the client's text both follow it."""

    special_tokens: dict[int, bytes] = field(default_factory=dict, hash=False)  # those that stop strings can match
    shows_special_tokens: bool = False  # to the client too
    strips_first_space: bool = False

    def spell(self, token: int, token_bytes: list[bytes], is_first: bool = False) -> bytes:
        text = token_bytes[token] or self.special_tokens.get(token, b"")
        return text.removeprefix(b" ") if is_first and self.strips_first_space else text

    def shows(self, token: int) -> bool:
        return self.shows_special_tokens or token not in self.special_tokens


@dataclass(frozen=True, slots=True)
class Thinking:
    """A reply's reasoning section. Its markers are found in the text, however the model splits them into tokens."""

    start: bytes  # opens the section if the reply begins with it
    end: bytes
    end_tokens: tuple[int, ...]  # how `end` is spelt when it is forced
    opened: bool = False  # by the prompt
    budget: int | None = None  # tokens between the markers


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: tuple[int, ...]
    sampling: Sampling
    stopping: Stopping
    cache_namespace: bytes = b""  # requests share cached prefixes and remembered replies only within one
    remembers_replies: bool = True  # it drafts from its namespace's earlier replies, and joins them
    max_drafts: int | None = None
    prediction: tuple[int, ...] = ()
    priority: int = 0
    timeout: float | None = None
    reply: tuple[int, ...] = ()  # what a replica that has since been lost had already given
    grammar: str | None = None  # in llguidance's form, and known to compile; the answer follows it
    thinking: Thinking | None = None
    parent_id: str = ""  # the requests of one share their prefill, or their beam search
    beams: Beams | None = None
    scoring: Scoring | None = None
    reports_sources: bool = False
    adapter: Adapter | None = None
    images: tuple[Image, ...] = ()
    spelling: Spelling = Spelling()
