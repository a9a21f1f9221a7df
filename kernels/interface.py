"""What every kernel back end offers, and the arguments that its operations share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Literal, Protocol

import torch
from torch import Tensor

from .block_quantized import BlockLayout, BlockQuantized
from .states import Convolution, LinearAttentionWeights, StateCache, StateShape, StateTables

NO_TOKEN = -1
"""Sampled from a row that has no distribution: it holds a NaN or +inf, or nothing but -inf."""

SCORE_SUM_EPS = 1e-20
"""Added to the sum that routing divides by, since sigmoid scores can all be 0."""

DRAFT_SHARPNESS = 1.5
"""Scales the scores behind a draft's probability: a drafter's favourite is right more often than it says."""

DRAFT_TAIL = 1e-4
"""Beside the best draft's probability, a share this small need not be counted."""

HIGHEST_PROB = 0.99
"""No drafter is believed beyond this."""

GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
"""GELU's tanh approximation is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3)."""

SWIGLU_ALPHA = 1.702
"""gpt-oss's clamped SwiGLU is g * sigmoid(SWIGLU_ALPHA * g) * (u + 1), with g <= limit and |u| <= limit."""

Activation = Literal["silu", "gelu", "clamped_swiglu", "relu2"]
"""Of an MLP's gate. With relu2, the square of ReLU, there is no gate: it acts on the up projection."""

HEAD_OUTPUT_MULTIPLE = 32
"""A weight with a matrix for each head has rows of zeros after each, up to a multiple of this."""

LOW_RANK_MULTIPLE = 16
"""Of the room that a slot has for an adapter's rank."""


@dataclass(frozen=True, slots=True)
class Quantized:
    """A weight in 8 bits: element (o, i) stands for values[o, i] * scales[o, i // group]."""

    values: Tensor  # [outputs, inputs] int8 or float8_e4m3fn, contiguous
    scales: Tensor  # [outputs, ceil(inputs / group)] float32, contiguous
    group: int  # a multiple of 16, or all the inputs
    dtype: torch.dtype  # of the model

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes


Weight = Tensor | Quantized | BlockQuantized


@dataclass(frozen=True, slots=True)
class Scales:
    """Of a quantized weight, with `data` in the layout of the back end that prepared it."""

    data: Tensor
    group: int
    dtype: torch.dtype  # of the model


@dataclass(frozen=True, slots=True)
class BlockScales:
    """Of a block-quantized weight, with `data` in the layout of the back end that prepared it."""

    data: tuple[Tensor, ...]
    layout: BlockLayout
    dtype: torch.dtype  # of the model


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight of shape [outputs, inputs], with `data` in the layout of the back end that prepared it."""

    data: Tensor
    outputs: int
    inputs: int
    scales: Scales | BlockScales | None = None


@dataclass(frozen=True, slots=True)
class Experts:
    """A stack of MLPs, with both tensors in the layout of the back end that prepared it.

    The fields from `activation` on are set afterwards, and their tensors are float32 and contiguous.
    """

    gate_up: Tensor
    down: Tensor
    count: int
    hidden: int
    inner: int
    gate_up_scales: Scales | BlockScales | None = None
    down_scales: Scales | BlockScales | None = None
    activation: Activation = "silu"
    limit: float = 0.0  # of a clamped activation
    gate_up_bias: Tensor | None = None  # [experts, 2 * inner]
    down_bias: Tensor | None = None  # [experts, hidden]
    output_scales: Tensor | None = None  # [experts]

    @property
    def is_gated(self) -> bool:
        return self.activation != "relu2"


@dataclass(frozen=True, slots=True)
class LoRAStack:
    """A LoRA adapter in each slot, for weights that share an input: the parts. Factors are 0 beyond their rank."""

    down: Tensor  # [slots, parts, most ranks, inputs] in the model's dtype
    up: Tensor  # [slots, most ranks, outputs] likewise
    ranks: Tensor  # [slots, parts] int32; 0 leaves the part as it is
    scales: Tensor  # [slots, parts] float32
    bounds: Tensor  # [parts + 1] int32: each part's first output, and the end


@dataclass(frozen=True, slots=True)
class Routing:
    """How a token picks its experts. The best groups must hold `top_k` experts or more."""

    top_k: int
    sigmoid: bool = False  # scores are sigmoid(logits), else softmax over all experts
    normalize: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    groups: int = 1  # experts form equal consecutive groups, each worth the sum of its best two (biased) scores
    top_groups: int = 1  # only experts of the best groups can be chosen
    biases_logits: bool = False  # else the router's bias counts only for choosing

    @classmethod
    def of(cls, settings: object) -> "Routing":
        """From anything that has these fields."""
        return cls(**{field.name: getattr(settings, field.name) for field in fields(cls)})


@dataclass(frozen=True, slots=True)
class KVShape:
    layers: int
    heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype  # of the model
    first_head: int = 0  # among the whole model's
    quantized: torch.dtype | None = None  # the 8-bit type that keys and values are kept in
    latent_dim: int = 0  # if not 0, only keys are kept: a value is the first so many elements of its key

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def planes(self) -> int:
        return 1 if self.latent_dim else 2


@dataclass(frozen=True, slots=True)
class KVCache:
    """Keys and values of every layer, with `data` in the layout of the back end that allocated it.

    A slot is `block * block_size + offset`. Slots that a row does not see may hold anything, NaN included.
    """

    data: Tensor
    shape: KVShape


@dataclass(frozen=True, slots=True)
class QKNorm:
    """RMS norms over each query and key head, applied before the rotation."""

    query: Tensor
    key: Tensor
    eps: float
    norms_values: bool = False  # too, with no weight


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Where the rows of a flat batch sit in their sequences. Tensors are int32 unless marked.

    A segment is one sequence's rows: known tokens, then draft nodes, each after its parent. Either kind may be absent.
    Its row i has the KV index `kv_starts + i`, which the block table maps to a slot. A row sees the known tokens
    up to its own position, and the draft nodes in its `ancestors`. A node's position is `tree_starts + depth - 1`.
    A segment with no known token starts at node `kv_starts - tree_starts`: earlier calls stored the nodes before it.

    For padding, a segment may be empty, or hold known tokens that all have position 0 and the same slot. The two
    `max_` numbers are then only upper bounds.

    With `first_keys`, a row at position p sees no key below min(first_keys, p), whatever its window.

    With `last_keys`, a known token sees up to that position in place of its own. Its window stays where it was.
    """

    positions: Tensor  # [rows]
    slots: Tensor  # [rows]
    ancestors: Tensor  # [rows] int64: bit n is set if the row is draft node n or descends from it; n < 63
    row_starts: Tensor  # [segments + 1]
    kv_starts: Tensor  # [segments] KV index of the first row
    tree_starts: Tensor  # [segments] KV index of draft node 0, which is the number of known tokens
    req_indices: Tensor  # [segments] the sequence's row in `block_tables`
    block_tables: Tensor  # [requests, blocks]; entries outside a segment's window or length are stale
    max_segment_rows: int
    max_kv_length: int
    first_keys: Tensor | None = None  # [segments] at most `tree_starts`; slots and table entries before it may be stale
    last_keys: Tensor | None = None  # [rows] a node's is its position; among a segment's known tokens, they never fall


@dataclass(frozen=True, slots=True)
class SequenceTables:
    """What the device knows of each request. Tensors are int32 and contiguous."""

    tokens: Tensor  # [requests, blocks * block_size]
    blocks: Tensor  # [requests, blocks]
    lengths: Tensor  # [requests] how many of the tokens have KV
    block_size: int


@dataclass(frozen=True, slots=True)
class RowPlan:
    """What the host knows of a batch. Tensors are int64 and contiguous."""

    nodes: Tensor  # [4, rows] as the first rows of `fill_trees`; a known token is -1, with the parent -2
    rows: Tensor  # [3, rows] the request, and how far past its length lie the row and the last known token up to it
    segments: Tensor  # [2, segments] the request, and its number of known tokens
    starts: Tensor  # [segments + 1] of their rows


@dataclass(frozen=True, slots=True)
class SamplingTable:
    """Each request's sampling settings."""

    temperature: Tensor  # float32; 0 is greedy
    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # float32; 1 is off
    min_p: Tensor  # float32; 0 is off
    noise_keys: Tensor  # int64


@dataclass(frozen=True, slots=True)
class Trees:
    """The sampled rows of a batch: for each tree, its root and then its draft nodes. Tensors are int32.

    For padding, a tree may be empty, or have up to 64 rows that all have the parent -1.
    """

    starts: Tensor  # [trees + 1]
    tokens: Tensor  # [sampled rows] each row's input token; of siblings that share one, only the first counts
    parents: Tensor  # [sampled rows] counted from the tree's root, which is 0 and has the parent -1
    slots: Tensor  # [sampled rows]


@dataclass(frozen=True, slots=True)
class Candidates:
    """Nodes that a tree may get, [trees, columns] each and contiguous, columns <= 1024.

    A parent's column comes before its children's. An unused column is token 0, parent -1, prob 0. A node's path
    probability is the float32 product of `probs` from the root down, in that order, so it never exceeds its parent's.
    """

    tokens: Tensor  # int32
    parents: Tensor  # int32: the parent's column, or -1 for the root
    probs: Tensor  # float32 in [0, 1]: of being accepted if the parent is


@dataclass(frozen=True, slots=True)
class Frontier:
    """The nodes that the drafter reads next, [trees, width] each and contiguous."""

    columns: Tensor  # int32: in the candidates, and distinct within a tree; -1 is the root
    tokens: Tensor  # int32
    sources: Tensor  # int32: the parent's row in the previous frontier flattened, i.e. tree * previous width + place
    ancestors: Tensor  # int64: as in AttentionMetadata, over the nodes that the drafter has read


class Ops(Protocol):
    """The operations of a step. Activations are contiguous [rows, width] tensors of the dtype that `embed` gives.

    Norm weights, biases and rotation tables are float32. No operation waits for the device or reads from it.
    """

    device: torch.device
    name: str  # back ends with different names may round differently
    reads_fp8: bool  # whether weights should stay in FP8; if not, the loader dequantizes them

    def prepare_matrix(self, weight: Weight) -> Matrix:
        """Take a weight of shape [outputs, inputs] onto the device, keeping its dtype."""

    def prepare_experts(self, count: int, load: Callable[[int], tuple[Weight, Weight]]) -> Experts:
        """Take one expert or more onto the device, one at a time, so that the stack never exists twice.

        `load(i)` gives gate_up [2 * inner, hidden], with the gate's rows first, and down [hidden, inner].
        With no gate, gate_up is [inner, hidden]. Every gate_up has one form, and every down has one. Either both are
        block-quantized, or both have one dtype.
        """

    def allocate_kv(self, shape: KVShape, blocks: int) -> KVCache: ...

    def pages(self, cache: KVCache) -> Tensor:
        """A view of the cache as [planes, blocks, heads, ...], for moving whole blocks."""

    def allocate_states(self, shape: StateShape, slots: int, nodes: int) -> StateCache:
        """`nodes` is the most draft nodes that one pass may have."""

    def lay_out(self, plan: RowPlan, tables: SequenceTables) -> tuple[Tensor, Tensor, Tensor]:
        """Where the rows stand, all as int32.

        [6, rows]: the token, position, slot, request, parent as in `Trees`, and the position after.
        [3, segments]: `req_indices`, `kv_starts` and `tree_starts` of `AttentionMetadata`. And then its `row_starts`.
        """

    def advance(self, tables: SequenceTables, req_indices: Tensor, counts: Tensor) -> None:
        """Add to the requests' lengths. Both tensors are int64."""

    def embed(self, tokens: Tensor, table: Matrix, first: int = 0) -> Tensor:
        """The table holds the ids from `first` on. Tokens outside it give rows of zeros."""

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor: ...

    def linear_by_head(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        """Multiply [rows, heads, inputs] into [rows, heads, outputs]. Only their last dimensions need be contiguous.

        The weight is not quantized. It has one head's matrix below the other, as HEAD_OUTPUT_MULTIPLE says.
        """

    def add_low_rank(self, out: Tensor, x: Tensor, stack: LoRAStack, slots: Tensor) -> None:
        """Add scale * x @ down.T @ up to each part of `out`, from each row's int32 slot. The slot -1 adds nothing."""

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Add `update` to `residual` in place, and return the norm of the sum."""

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """silu(left half) * right half."""

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        """gelu(left half) * right half, in GELU's tanh approximation."""

    def relu2(self, x: Tensor) -> Tensor:
        """relu(x) ** 2."""

    def mul_gates(self, x: Tensor, gates: Tensor, gelu: bool = False) -> None:
        """Multiply `x` in place by the gates' sigmoid or GELU. They have its width or 1, and may be strided."""

    def add_and_scale(self, x: Tensor, addend: Tensor | None, factor: float, cap: float = 0.0) -> None:
        """In place, x = (x + addend) * factor, and then with a cap, cap * tanh(x / cap)."""

    def sum_squares(self, x: Tensor, factor: float) -> Tensor:
        """Each row's, times the factor, as float32. The rows may be strided."""

    def norm_by(self, x: Tensor, mean_squares: Tensor, weight: Tensor, eps: float) -> None:
        """The rest of an RMS norm, in place. Rows may be strided, and have several equal parts, each with a mean."""

    def route(self, x: Tensor, router: Matrix, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each row's experts, best first: int32 ids and float32 weights, both [rows, top_k].

        Logits are float32, and the router may be too, whatever the dtype of `x`. `bias` is added as `routing`
        says. The lowest id wins a tie. A row of NaN still gets ids in range.
        """

    def mix_experts(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, first: int) -> Tensor:
        """The sum over each row's choices, in their order, of weight * expert(x).

        The stack holds the ids from `first` on. Any other id, such as -1, adds nothing, whatever its weight.
        """

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        norms: QKNorm | None,
        layout: AttentionMetadata,
        cache: KVCache,
        layer: int,
        store: bool = True,
    ) -> Tensor:
        """Rotate queries and keys, write keys and values to their slots, and return the queries.

        `cos_sin` is [positions, rotary_dim], cosines then sines. Element i < rotary_dim / 2 of a head pairs with
        i + rotary_dim / 2, and those from rotary_dim on are not rotated. `qkv` may be strided and overwritten.
        Without `store`, it has only queries.
        """

    def rotate_and_store_latent(
        self,
        latent: Tensor,
        norm: Tensor,
        eps: float,
        queries: Tensor,
        rotated: Tensor,
        cos_sin: Tensor,
        layout: AttentionMetadata,
        cache: KVCache,
        layer: int,
    ) -> None:
        """Write each row's key to its slot: the RMS norm of its first `latent_dim` elements, and the rest rotated.

        Rotate the `queries` into `rotated` too. Both are [rows, heads, rotary_dim], strided as in `linear_by_head`.
        """

    def attend(
        self,
        queries: Tensor,
        layout: AttentionMetadata,
        cache: KVCache,
        layer: int,
        window: int,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Grouped-query attention over the last `window` positions (0: all). The default scale is head_dim ** -0.5.

        `sinks` has a score for each query head, which joins its softmax and has no value. `first_keys` excludes it.
        Each head of the result has the cache's `value_dim`.
        """

    def linear_attention(
        self,
        qkv: Tensor,
        z: Tensor,
        ba: Tensor,
        weights: LinearAttentionWeights,
        layout: AttentionMetadata,
        tables: StateTables,
        cache: StateCache,
        layer: int,
    ) -> Tensor:
        """Gated DeltaNet or Mamba-2, between its projections. Every segment with rows must have a known token.

        `qkv` passes the convolution and SiLU. `z` has the gates, and `ba` every value head's b, if the rule needs one,
        and then every a. Their rows may be strided. A segment at position 0 starts from zeros, whatever its slot holds.
        The state is left after the known tokens, so unlike other operations this one cannot be repeated.
        """

    def short_conv(
        self,
        bcx: Tensor,
        conv: Convolution,
        layout: AttentionMetadata,
        tables: StateTables,
        cache: StateCache,
        layer: int,
    ) -> Tensor:
        """c * conv(b * x), where a row has all b, all c and all x. The state is treated as in `linear_attention`."""

    def sample(self, logits: Tensor, table: SamplingTable, req_indices: Tensor, positions: Tensor) -> Tensor:
        """For each row, the argmax of filtered logits / temperature plus Gumbel noise, or NO_TOKEN, as int32.

        The filters run in the order top-k, top-p, min-p, and keep ties. The lowest id wins a tied argmax.
        """

    def log_normalizers(self, logits: Tensor) -> Tensor:
        """Each row's logsumexp, as float32."""

    def top_drafts(
        self,
        logits: Tensor,
        table: SamplingTable,
        req_indices: Tensor,
        positions: Tensor,
        token_ids: Tensor | None,
        count: int,
    ) -> tuple[Tensor, Tensor]:
        """Each row's `count` <= 16 best tokens, best first: int32 tokens and float32 probs, both [rows, count].

        Column j stands for the token `token_ids[j]` (int32), or for j. Its score is logit + temperature * noise, with
        the filters and the noise of `sample`, and the lower column wins a tie. Its prob is the softmax of
        DRAFT_SHARPNESS * score over the columns that pass the filters, which -inf never does. Where too few pass,
        or the row has no distribution, the rest are token 0 with prob 0. The softmax's denominator may leave out
        terms below DRAFT_TAIL times the largest.
        """

    def grow_trees(
        self,
        candidates: Candidates,
        frontier: Frontier,
        tokens: Tensor,
        probs: Tensor,
        trust: Tensor,
        first_column: int,
        first_node: int,
        width: int,
    ) -> Frontier:
        """Add the frontier's children, which `top_drafts` gave, to the candidates in place. Return the next frontier.

        Child c of place f goes to column first_column + f * count + c, with the prob b = min(trust * prob,
        HIGHEST_PROB). If a column before `first_column` has the same parent and token and a prob a > 0, that
        prob becomes 1 - (1 - a) * (1 - b), and the new column's is 0. `candidates` and the float32 `trust` have
        a row for each of the frontier's trees, and any further rows are left alone.

        The next frontier is the `width` <= 16 nodes of highest path probability, best first, among the columns up to
        the last one written whose parent is in this frontier. The lower column wins a tie. Place i is node
        first_node + i < 63.
        """

    def fill_trees(self, candidates: Candidates, counts: Tensor, starts: Tensor, size: int) -> Tensor:
        """Make tree t of its `counts[t]` <= 63 columns of highest path probability, best first.

        The lower column wins a tie.
        `starts` is the exclusive prefix sum of `counts`, both int32, and `size` their sum. The result is int64
        [5, size], with node n of tree t at `starts[t] + n`. Its rows are the token, the parent's node (-1 for the
        root), the depth (1 for a child of the root), the ancestors as in AttentionMetadata, and the column.
        """

    def accept(self, trees: Trees, sampled: Tensor) -> Tensor:
        """Walk down each tree while a child holds the token sampled at its parent.

        Entry `start + d` of the int32 result is the row reached at depth d, counted from the root, or -1 past the end.
        """

    def append_accepted(
        self,
        tables: SequenceTables,
        req_indices: Tensor,
        positions: Tensor,
        roots: Tensor,
        tokens: Tensor,
        paths: Tensor,
    ) -> Tensor:
        """Put the tokens along the paths into the tables, and count the accepted drafts into the lengths.

        Each tensor is int32, with an entry for each sampled row. Returns the paths counted among those rows, with
        the root past a path's end. NO_TOKEN is stored as 0.
        """

    def compact_kv(self, cache: KVCache, trees: Trees, paths: Tensor) -> None:
        """In every layer, move the KV of the row accepted at depth d to the slot of the tree's row d."""

    def commit_states(
        self, cache: StateCache, tables: StateTables, trees: Trees, paths: Tensor, req_indices: Tensor, lengths: Tensor
    ) -> None:
        """In every layer, move each tree's state along its accepted path. The trees have all the last pass's nodes.

        For each sampled row, `req_indices` has its request and `lengths` its position plus 1, both as int32.
        """
