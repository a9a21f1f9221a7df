"""Block drafters in plain torch, with the tensor names of their checkpoints, and their three layouts."""

import json

import torch
from safetensors.torch import save_file
from torch import nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RotaryEmbedding, rotate_half

from tests.heads.references import rms_norm

RANK, TOP_K, GROUP = 8, 12, 4


class Convolution(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.base_kernel = nn.Parameter(torch.empty(2, 2, size))
        self.kernel_projection = nn.Linear(size, 4 * size // GROUP, bias=False)

    def forward(self, sublayer, x):
        terms = self.kernel_projection(x).unflatten(-1, (2, 2, -1)).repeat_interleave(GROUP, -1)

        def convolve(rows, side):
            own, earlier = (terms + self.base_kernel)[..., side, :, :].unbind(-2)
            return own * rows + earlier * nn.functional.pad(rows, (0, 0, 1, -1))

        return convolve(sublayer(convolve(x, 0)), 1)


class Block(nn.Module):
    """`kind` is dflash, dflash2, or the type of DSpark's Markov head. `causal` overrides each layer's default."""

    def __init__(
        self, target, config, kind="dflash", taps=(1, 2), size=6, from_anchor=False, causal=None, vocabulary=None
    ):
        super().__init__()
        self.__dict__["target"] = target
        self.config, self.kind, self.taps, self.size, self.from_anchor = config, kind, taps, size, from_anchor
        self.causal, self.vocabulary, self.mask_token_id = causal, vocabulary, config.vocab_size - 1
        hidden, vocab_size = config.hidden_size, config.vocab_size
        self.rotary = Qwen3RotaryEmbedding(config)
        self.fc = nn.Linear(len(taps) * hidden, hidden, bias=False)
        self.hidden_norm, self.norm = rms_norm(config), rms_norm(config)
        self.layers = nn.ModuleList(Qwen3DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        if vocabulary:
            self.lm_head = nn.Linear(hidden, len(vocabulary), bias=False)
        if kind == "dflash2":
            for layer in self.layers:
                layer.attention_conv, layer.mlp_conv = Convolution(hidden), Convolution(hidden)
            self.candidate_selector = selector = nn.ModuleDict({"hidden_projection": nn.Linear(hidden, RANK, False)})
            selector.predecessor_codebook = nn.Parameter(torch.empty(vocab_size, RANK))
            selector.successor_codebook = nn.Parameter(torch.empty(vocab_size, RANK))
        elif kind != "dflash":
            parts = {"markov_w1": nn.Embedding(vocab_size, RANK)}
            parts["markov_w2"] = nn.Linear(RANK, len(vocabulary or range(vocab_size)), bias=False)
            parts |= {"gate_proj": nn.Linear(hidden + RANK, RANK)} if kind == "gated" else {}
            parts |= {"joint_proj": nn.Linear(hidden + 2 * RANK, 3 * RANK)} if kind == "rnn" else {}
            self.markov_head = nn.ModuleDict(parts)
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(hidden + RANK, 1)})

    def features(self, tokens):
        entering = self.target.model(tokens, use_cache=False, output_hidden_states=True).hidden_states
        return torch.cat([entering[tap] for tap in self.taps], -1)[0]

    def states(self, features, anchor):
        """Of the rows that draft."""
        context = self.hidden_norm(self.fc(features))
        x = self.target.model.embed_tokens(torch.tensor([anchor] + [self.mask_token_id] * (self.size - 1)))
        for layer, layer_type in zip(self.layers, self.config.layer_types, strict=True):
            plain = lambda sublayer, rows: sublayer(rows)  # noqa: E731
            attend = lambda rows: self._attend(layer.self_attn, layer_type, context, rows)  # noqa: E731, B023
            x = x + getattr(layer, "attention_conv", plain)(attend, layer.input_layernorm(x))
            x = x + getattr(layer, "mlp_conv", plain)(layer.mlp, layer.post_attention_layernorm(x))
        return self.norm(x)[0 if self.from_anchor else 1 :]

    def _attend(self, attention, layer_type, context, x):
        known, slides = len(context), layer_type == "sliding_attention"
        keys = torch.arange(known + self.size)
        visible = (keys >= known - self.config.sliding_window) if slides else keys >= 0
        if slides if self.causal is None else self.causal:
            visible = visible & (keys <= keys[known:, None])
        cos, sin = (part[0] for part in self.rotary(x, keys[None]))
        q, k, v = (
            project(torch.cat([context, x])).unflatten(1, (-1, attention.head_dim)).transpose(0, 1)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        q, k = (rows * cos + rotate_half(rows) * sin for rows in (attention.q_norm(q), attention.k_norm(k)))
        mixed = nn.functional.scaled_dot_product_attention(
            q[:, known:], k, v, visible.expand(self.size, -1), enable_gqa=True
        )
        return attention.o_proj(mixed.transpose(0, 1).flatten(1))

    def scores(self, states, parents):
        """Over its own vocabulary, for as many levels as there are parents."""
        states = states[: len(parents)]
        logits = getattr(self, "lm_head", self.target.lm_head)(states)
        if self.kind == "dflash2":
            selector = self.candidate_selector
            pairs = selector.predecessor_codebook[parents] * selector.hidden_projection(states)
            rescored = logits + pairs @ selector.successor_codebook.T
            return rescored.masked_fill(logits < logits.topk(TOP_K).values[:, -1:], -torch.inf)
        if self.kind == "dflash":
            return logits
        head = self.markov_head
        x = head.markov_w1(parents)
        if self.kind == "gated":
            x = x * head.gate_proj(torch.cat([states, x], 1)).sigmoid()
        elif self.kind == "rnn":
            memory, outputs = torch.zeros(RANK), []
            for row in torch.cat([x, states], 1):
                gate, new, output = head.joint_proj(torch.cat([memory, row])).chunk(3)
                memory = gate.sigmoid() * memory + (1 - gate.sigmoid()) * new.tanh()
                outputs.append(output.tanh())
            x = torch.stack(outputs)
        return logits + head.markov_w2(x)

    @torch.no_grad()
    def logits(self, tokens, path):
        states = self.states(self.features(torch.tensor([tokens[:-1]])), tokens[-1])
        scores = self.scores(states, torch.tensor([tokens[-1], *path]))
        everything = torch.full((len(scores), self.config.vocab_size), -torch.inf)
        return everything.index_copy(1, torch.tensor(self.vocabulary or range(self.config.vocab_size)), scores)


def own_settings(head):
    if head.kind == "dflash2":
        return {"conv_kernel_size": 2, "conv_group_size": GROUP, "selector_rank": RANK, "selector_top_k": TOP_K}
    return {} if head.kind == "dflash" else {"markov_rank": RANK, "markov_head_type": head.kind}


def speculators_settings(head):
    return own_settings(head) | {
        "speculators_model_type": head.kind if head.kind.startswith("dflash") else "dspark",
        "transformer_layer_config": head.config.to_diff_dict(),
        "aux_hidden_state_layer_ids": list(head.taps),
        "block_size": head.size,
        "mask_token_id": head.mask_token_id,
        "sample_from_anchor": head.from_anchor,
        "sliding_window_non_causal": head.causal is False,
        "draft_vocab_size": len(head.vocabulary or range(head.config.vocab_size)),
    }


def write_block(head, folder, layout):
    tensors, flat = dict(head.state_dict()), head.config.to_diff_dict() | {"block_size": head.size}
    own = {"mask_token_id": head.mask_token_id, "target_layer_ids": [tap - 1 for tap in head.taps]} | own_settings(head)
    if layout == "speculators":
        config = speculators_settings(head)
        if head.vocabulary:
            tensors["d2t"] = torch.tensor(head.vocabulary) - torch.arange(len(head.vocabulary))
            tensors["t2d"] = torch.isin(torch.arange(head.config.vocab_size), torch.tensor(head.vocabulary))
    elif layout == "deepspec":
        config = flat | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0} | own
        tensors |= {
            "embed_tokens.weight": head.target.model.embed_tokens.weight,
            "lm_head.weight": head.target.lm_head.weight,
        }
    else:
        own |= {} if head.causal is None else {"causal_head" if layout == "jetspec" else "causal": head.causal}
        name = "DFlash2DraftModel" if head.kind == "dflash2" else "DFlashDraftModel"
        config = flat | {"architectures": [name], "dflash_config": own}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
