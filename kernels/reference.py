"""Every operation in plain torch: the oracle for the other back ends, and the fallback where they cannot run."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from . import noise, reference_candidates, reference_states, sequences
from .block_quantized import BlockQuantized, as_integers
from .interface import (
    DRAFT_SHARPNESS,
    NO_TOKEN,
    SCORE_SUM_EPS,
    SWIGLU_ALPHA,
    AttentionMetadata,
    BlockScales,
    Experts,
    KVCache,
    KVShape,
    LoRAStack,
    Matrix,
    QKNorm,
    Routing,
    SamplingTable,
    Scales,
    Trees,
    Weight,
)
from .plain_cache import allocate_plain, codes_and_scales, plain_pages
from .stacking import plain_matrix, stack_experts
from .states import StateCache, StateShape, allocate_plain_states

_WORD = 0xFFFFFFFF


class ReferenceOps:
    """Computes in float32."""

    name = "plain torch"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.reads_fp8 = device.type == "cuda"

    def prepare_matrix(self, weight: Weight) -> Matrix:
        return plain_matrix(weight, self.device)

    def prepare_experts(self, count: int, load: Callable[[int], tuple[Weight, Weight]]) -> Experts:
        return stack_experts(count, map(load, range(count)), self.device)

    def allocate_kv(self, shape: KVShape, blocks: int) -> KVCache:
        return allocate_plain(shape, blocks, self.device)

    def allocate_states(self, shape: StateShape, slots: int, nodes: int) -> StateCache:
        return allocate_plain_states(shape, slots, nodes, self.device)

    pages = staticmethod(plain_pages)
    linear_attention = staticmethod(reference_states.linear_attention)
    short_conv = staticmethod(reference_states.short_conv)
    commit_states = staticmethod(reference_states.commit_states)

    def embed(self, tokens: Tensor, table: Matrix, first: int = 0) -> Tensor:
        held = (tokens >= first) & (tokens < first + table.outputs)
        return _widened(table.data, table.scales, ((tokens - first) * held).long()).masked_fill(~held[:, None], 0)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, _widened(weight.data, weight.scales, slice(None)), bias)

    def linear_by_head(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        _, heads, outputs = out.shape
        matrices = weight.data.float().unflatten(0, (heads, -1))[:, :outputs]
        out.copy_(torch.einsum("rhi,hoi->rho", x.float(), matrices))

    def add_low_rank(self, out: Tensor, x: Tensor, stack: LoRAStack, slots: Tensor) -> None:
        for slot in slots[slots >= 0].unique().tolist():
            for part, (first, end) in enumerate(pairwise(stack.bounds.tolist())):
                rank = stack.ranks[slot, part]
                rows = slots == slot
                down = stack.down[slot, part, :rank].float()
                up = stack.up[slot, :rank, first:end].float()
                out[rows, first:end] += stack.scales[slot, part] * (x[rows].float() @ down.T @ up)

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if update is not None:
            residual += update
        return _rms_norm(residual, weight, eps)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.gelu(gate, approximate="tanh") * up

    def relu2(self, x: Tensor) -> Tensor:
        return x.relu().square()

    def mul_gates(self, x: Tensor, gates: Tensor, gelu: bool = False) -> None:
        x *= functional.gelu(gates, approximate="tanh") if gelu else gates.sigmoid()

    def add_and_scale(self, x: Tensor, addend: Tensor | None, factor: float, cap: float = 0.0) -> None:
        scaled = (x if addend is None else x + addend) * factor
        x.copy_(cap * (scaled / cap).tanh() if cap else scaled)

    def sum_squares(self, x: Tensor, factor: float) -> Tensor:
        return x.float().square().sum(-1) * factor

    def norm_by(self, x: Tensor, mean_squares: Tensor, weight: Tensor, eps: float) -> None:
        scales = torch.rsqrt(mean_squares + eps).view(len(x), -1)
        x *= scales.repeat_interleave(len(weight) // scales.shape[1], 1) * weight

    def route(self, x: Tensor, router: Matrix, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        logits = self.linear(x, router, bias if routing.biases_logits else None)
        bias = None if routing.biases_logits else bias
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
        merits = (scores if bias is None else scores + bias).unflatten(1, (routing.groups, -1))
        worths = merits.sort(descending=True).values[..., :2].sum(-1)
        barred = torch.ones_like(worths, dtype=torch.bool).scatter(1, _best(worths, routing.top_groups), False)
        ids = _best(merits.masked_fill(barred[..., None], -torch.inf).flatten(1), routing.top_k)
        weights = scores.gather(1, ids)
        if routing.normalize:
            weights /= weights.sum(-1, keepdim=True) + SCORE_SUM_EPS
        return ids.int(), weights * routing.scale

    def mix_experts(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, first: int) -> Tensor:
        terms = x.new_zeros(*ids.shape, experts.hidden)
        for index in (ids - first).unique().tolist():
            if 0 <= index < experts.count:
                rows, choices = torch.where(ids == first + index)
                terms[rows, choices] = weights[rows, choices, None] * _run_expert(x[rows], experts, index)
        return sum(terms.unbind(1), torch.zeros_like(x))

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
        heads = qkv.view(len(qkv), -1, cache.shape.head_dim)
        kv_heads = cache.shape.heads if store else 0
        queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norms is not None:
            queries = _rms_norm(queries, norms.query, norms.eps)
            keys = _rms_norm(keys, norms.key, norms.eps)
            if norms.norms_values:
                values = _rms_norm(values, 1.0, norms.eps)
        angles = cos_sin[layout.positions, None]
        if store:
            _write_kv(cache, layer, layout.slots, torch.stack([_rotate(keys, angles), values]))
        return _rotate(queries, angles).flatten(1)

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
        angles = cos_sin[layout.positions, None]
        compressed, positional = latent[:, None].float().tensor_split([cache.shape.latent_dim], -1)
        keys = torch.cat([_rms_norm(compressed, norm, eps), _rotate(positional, angles)], -1)
        _write_kv(cache, layer, layout.slots, keys[None])
        rotated.copy_(_rotate(queries, angles))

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
        shape = cache.shape
        grouped = queries.view(len(queries), shape.heads, -1, shape.head_dim)
        out = grouped.new_empty(*grouped.shape[:-1], shape.value_dim)
        for segment, (first, end) in enumerate(pairwise(layout.row_starts.tolist())):
            table = layout.block_tables[layout.req_indices[segment]]
            tree_start = int(layout.tree_starts[segment])
            first_key = 0 if layout.first_keys is None else int(layout.first_keys[segment])
            for row in range(first, end):
                position = int(layout.positions[row])
                ancestors = int(layout.ancestors[row])
                last_key = position if layout.last_keys is None else int(layout.last_keys[row])
                known = range(min(first_key, position), min(last_key + 1, tree_start))
                drafted = [tree_start + node for node in range(ancestors.bit_length()) if ancestors >> node & 1]
                seen = torch.tensor(
                    [*known, *drafted][-(window and window + last_key - position) :], device=self.device
                )
                slots = table[seen // shape.block_size] * shape.block_size + seen % shape.block_size
                planes = _read_kv(cache, layer, slots)
                keys = planes[0]
                values = planes[-1, ..., : shape.value_dim]
                scores = torch.einsum("hgd,khd->hgk", grouped[row], keys) * (scale or shape.head_dim**-0.5)
                if sinks is not None:
                    scores = torch.cat([scores, sinks.view(shape.heads, -1, 1)], -1)
                out[row] = torch.einsum("hgk,khd->hgd", scores.softmax(-1)[..., : len(values)], values)
        return out.flatten(1)

    def sample(self, logits: Tensor, table: SamplingTable, req_indices: Tensor, positions: Tensor) -> Tensor:
        tokens = torch.full_like(req_indices, NO_TOKEN)
        every_id = torch.arange(logits.shape[1], device=self.device)
        for row, req_index in enumerate(req_indices.tolist()):
            scores = logits[row].float()
            if not scores.max().isfinite():
                continue
            if table.temperature[req_index] > 0:
                scores = (scores - scores.max()) / table.temperature[req_index]
                scores = scores.masked_fill(_filtered_out(scores, table, req_index), -torch.inf)
                scores += gumbel_noise(int(table.noise_keys[req_index]), int(positions[row]), every_id)
            tokens[row] = scores.argmax()
        return tokens

    def log_normalizers(self, logits: Tensor) -> Tensor:
        return logits.float().logsumexp(-1)

    def top_drafts(
        self,
        logits: Tensor,
        table: SamplingTable,
        req_indices: Tensor,
        positions: Tensor,
        token_ids: Tensor | None,
        count: int,
    ) -> tuple[Tensor, Tensor]:
        tokens = req_indices.new_zeros(len(req_indices), count)
        probs = req_indices.new_zeros(len(req_indices), count, dtype=torch.float32)
        ids = torch.arange(logits.shape[1], device=self.device) if token_ids is None else token_ids.long()
        for row, req_index in enumerate(req_indices.tolist()):
            scores = logits[row].float()
            temperature = table.temperature[req_index]
            if not scores.max().isfinite():
                continue
            scores = scores - scores.max()
            if temperature > 0:
                scores = scores.masked_fill(_filtered_out(scores / temperature, table, req_index), -torch.inf).double()
                scores += (
                    temperature * gumbel_noise(int(table.noise_keys[req_index]), int(positions[row]), ids).double()
                )
            best = _best(scores[None], min(count, int(scores.isfinite().sum())))[0]
            tokens[row, : len(best)] = ids[best]
            probs[row, : len(best)] = (DRAFT_SHARPNESS * scores).softmax(0)[best]
        return tokens, probs

    lay_out = staticmethod(sequences.lay_out)
    advance = staticmethod(sequences.advance)
    append_accepted = staticmethod(sequences.append_accepted)
    grow_trees = staticmethod(reference_candidates.grow_trees)
    fill_trees = staticmethod(reference_candidates.fill_trees)

    def accept(self, trees: Trees, sampled: Tensor) -> Tensor:
        paths = torch.full_like(sampled, -1)
        for start, end in pairwise(trees.starts.tolist()):
            rows = reversed(range(start, end))  # so that the first of equal siblings stays
            children = {(int(trees.parents[row]), int(trees.tokens[row])): row - start for row in rows}
            node: int | None = 0 if start < end else None
            depth = 0
            while node is not None:
                paths[start + depth] = node
                node = children.get((node, int(sampled[start + node])))
                depth += 1
        return paths

    def compact_kv(self, cache: KVCache, trees: Trees, paths: Tensor) -> None:
        for start, end in pairwise(trees.starts.tolist()):
            path = paths[start:end]
            slots = trees.slots[start:end]
            path = path[path >= 0]
            _move_kv(cache, slots[path], slots[: len(path)])


def gumbel_noise(key: int, position: int, tokens: Tensor) -> Tensor:
    first = _mix((key & _WORD) ^ _mix(torch.tensor(position + noise.POSITION_OFFSET)))
    second = _mix((key >> 32) + first)
    bits = _mix(_mix(tokens ^ first) + second)
    uniform = ((bits.double() + 0.5) / 2**32).clamp(max=noise.LARGEST_UNIFORM)
    return -(-(-uniform).log1p()).log().float()


def _run_expert(x: Tensor, experts: Experts, index: int) -> Tensor:
    gate_up_bias, down_bias = (
        None if bias is None else bias[index] for bias in (experts.gate_up_bias, experts.down_bias)
    )
    gate_up = functional.linear(x, _widened(experts.gate_up, experts.gate_up_scales, index), gate_up_bias)
    gate, up = gate_up.tensor_split([-experts.inner], -1)
    if experts.activation == "relu2":
        activations = up.relu().square()
    elif experts.activation == "clamped_swiglu":
        gate = gate.clamp(max=experts.limit)
        activations = gate * (SWIGLU_ALPHA * gate).sigmoid() * (up.clamp(-experts.limit, experts.limit) + 1)
    elif experts.activation == "gelu":
        activations = functional.gelu(gate, approximate="tanh") * up
    else:
        activations = functional.silu(gate) * up
    out = functional.linear(activations, _widened(experts.down, experts.down_scales, index), down_bias)
    return out if experts.output_scales is None else out * experts.output_scales[index]


def _write_kv(cache: KVCache, layer: int, slots: Tensor, vectors: Tensor) -> None:
    """`vectors` is [key or value, slots, heads, head_dim]. In 8 bits, each one's largest magnitude ends the range."""
    shape = cache.shape
    if not shape.quantized:
        cache.data[layer, :, slots] = vectors.to(shape.dtype)
        return
    is_float = shape.quantized.is_floating_point
    largest = (torch.finfo if is_float else torch.iinfo)(shape.quantized).max
    peaks = vectors.float().abs().amax(-1, keepdim=True)
    steps = peaks / torch.full_like(peaks, largest)  # on a GPU, torch would multiply by a number's rounded inverse
    levels = vectors / steps.clamp(min=torch.finfo(torch.float32).tiny)
    codes, scales = codes_and_scales(cache)
    blocks, offsets = _places(cache, slots)
    codes[layer][:, blocks, offsets] = (levels if is_float else levels.round()).to(shape.quantized).view(torch.uint8)
    scales[layer][:, blocks, offsets] = steps


def _read_kv(cache: KVCache, layer: int, slots: Tensor) -> Tensor:
    if not cache.shape.quantized:
        return cache.data[layer, :, slots].float()
    blocks, offsets = _places(cache, slots)
    codes, scales = (part[layer][:, blocks, offsets] for part in codes_and_scales(cache))
    return codes.view(cache.shape.quantized).float() * scales


def _move_kv(cache: KVCache, sources: Tensor, targets: Tensor) -> None:
    if not cache.shape.quantized:
        cache.data[:, :, targets] = cache.data[:, :, sources]
        return
    for part in codes_and_scales(cache):
        part[:, :, *_places(cache, targets)] = part[:, :, *_places(cache, sources)]


def _places(cache: KVCache, slots: Tensor) -> tuple[Tensor, Tensor]:
    return slots // cache.shape.block_size, slots % cache.shape.block_size


def _widened(values: Tensor, scales: Scales | BlockScales | None, index: Tensor | slice | int) -> Tensor:
    if isinstance(scales, BlockScales):
        factors = [as_integers(factor)[index].view(factor.dtype) for factor in scales.data]
        return BlockQuantized.of(scales.layout, values[index], factors, scales.dtype).widened()
    wide = values[index].float()
    return wide * scales.data[index].repeat_interleave(scales.group, -1)[..., : wide.shape[-1]] if scales else wide


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * noise.MIX_1 & _WORD
    x = (x ^ x >> 15) * noise.MIX_2 & _WORD
    return x ^ x >> 16


def _filtered_out(scores: Tensor, table: SamplingTable, req_index: int) -> Tensor:
    """`scores` has its maximum at 0."""
    top_k = int(table.top_k[req_index])
    top_p = float(table.top_p[req_index])
    min_p = float(table.min_p[req_index])
    ranked = scores.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        probabilities = ranked.double().softmax(0)
        ranked = ranked[: max(1, int((probabilities.cumsum(0) - probabilities < top_p).sum()))]
    return (scores < ranked[-1]) | (scores.exp() < min_p)


def _best(values: Tensor, count: int) -> Tensor:
    """Unlike topk, a stable sort gives a tie to the lowest index."""
    return values.sort(descending=True, stable=True).indices[:, :count]


def _rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin.chunk(2, dim=-1)
    left, right, rest = heads.tensor_split([cos.shape[-1], cos_sin.shape[-1]], dim=-1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin, rest], dim=-1)
