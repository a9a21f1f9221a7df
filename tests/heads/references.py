"""Drafters in plain torch on transformers' layers. They share no code with the engine, and recompute every step.

Row j of a head pairs a state of position j with token j + 1, and predicts token j + 2.
"""

import copy

import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

BLOCKS = {"llama": LlamaDecoderLayer, "qwen2": Qwen2DecoderLayer, "qwen3": Qwen3DecoderLayer}


def rms_norm(config, times=1, eps=None):
    return LlamaRMSNorm(times * config.hidden_size, eps or config.rms_norm_eps)


def additive(visible):
    return torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)[None, None]


def causal(rows):
    return torch.ones(rows, rows, dtype=torch.bool).tril()


class Head(nn.Module):
    """Subclasses give `forward(module, states, tokens, **attention)`, which returns the states for the next step."""

    count = 1  # of modules, each with its own KV

    def __init__(self, target, config):
        super().__init__()
        self.config = config
        self.__dict__["target"] = target  # not a child: its weights are neither saved nor trained with the head's
        self.rotary = LlamaRotaryEmbedding(config)

    def features(self, tokens):
        return self.target.model(tokens, use_cache=False).last_hidden_state

    def reduce(self, features):
        return features

    def embed(self, tokens):
        return getattr(self, "embed_tokens", self.target.model.embed_tokens)(tokens)

    def score(self, states):
        return self.target.lm_head(states)

    def step(self, module, states, tokens, positions, visible, **cache):
        angles = self.rotary(states, positions[None])
        if getattr(self.config, "layer_types", None) == ["sliding_attention"]:
            visible = visible.triu(1 - self.config.sliding_window)
        return self(module, states, tokens, position_embeddings=angles, attention_mask=additive(visible), **cache)

    @torch.no_grad()
    def logits(self, tokens, path):
        text = torch.tensor([[*tokens, *path]])
        states, found = self.reduce(self.features(text[:, : len(tokens) - 1])), []
        for depth in range(len(path) + 1):
            module, rows = min(depth, self.count - 1), states.shape[1]
            paired = text[:, module + 1 : module + 1 + rows]
            output = self.step(module, states, paired, torch.arange(rows), causal(rows))
            found.append(self.score(output[0, -1]))
            # A later module reads every row of this one. The last module instead grows by a row.
            states = output if module + 1 < self.count else torch.cat([states, output[:, -1:]], dim=1)
        return torch.stack(found)


class Eagle(Head):
    def __init__(self, target, config, bias=True):
        super().__init__(target, config)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=bias)
        self.block = BLOCKS[config.model_type](config, 0)
        self.block.input_layernorm = nn.Identity()

    def forward(self, module, states, tokens, **attention):
        return self.block(self.fc(torch.cat([self.embed(tokens), states], dim=-1)), **attention)


class Eagle3(Head):
    """`taps` name the layers whose inputs it reads. `vocabulary` lists the target's ids that it can draft, in order."""

    def __init__(
        self,
        target,
        config,
        taps=None,
        vocabulary=None,
        own_embedding=False,
        norm_before_residual=False,
        norm_before_fc=False,
        fc_norm=False,
        norm_output=False,
    ):
        super().__init__(target, config)
        size, layers = config.hidden_size, target.config.num_hidden_layers
        self.taps = taps or (2, layers // 2, layers - 3)
        self.vocabulary = torch.tensor(vocabulary or range(config.vocab_size))
        self.norm_before_residual, self.norm_output = norm_before_residual, norm_output
        if own_embedding:
            self.embed_tokens = nn.Embedding(config.vocab_size, size)
        self.fc_norm = nn.ModuleList(
            rms_norm(target.config, eps=config.rms_norm_eps) if fc_norm else nn.Identity() for _ in self.taps
        )
        self.input_norm = rms_norm(config, len(self.taps)) if norm_before_fc else nn.Identity()
        self.fc = nn.Linear(len(self.taps) * target.config.hidden_size, size, bias=False)
        self.block = BLOCKS[config.model_type](config, 0)
        self.block.hidden_norm = rms_norm(config)
        for name in ("q_proj", "k_proj", "v_proj"):
            width = getattr(self.block.self_attn, name).out_features
            setattr(self.block.self_attn, name, nn.Linear(2 * size, width, bias=config.attention_bias))
        self.norm = rms_norm(config)
        self.lm_head = nn.Linear(size, len(self.vocabulary), bias=False)

    def features(self, tokens):
        assert max(self.taps) < self.target.config.num_hidden_layers, "transformers normalises its last hidden state"
        entering = self.target.model(tokens, use_cache=False, output_hidden_states=True).hidden_states
        return torch.stack([entering[tap] for tap in self.taps], dim=-2)

    def reduce(self, features):
        parts = [norm(part) for norm, part in zip(self.fc_norm, features.unbind(-2), strict=True)]
        return self.fc(self.input_norm(torch.cat(parts, dim=-1)))

    def forward(self, module, states, tokens, **attention):
        block = self.block
        normed = block.hidden_norm(states)
        joined = torch.cat([block.input_layernorm(self.embed(tokens)), normed], dim=-1)
        states = (normed if self.norm_before_residual else states) + block.self_attn(joined, **attention)[0]
        states = states + block.mlp(block.post_attention_layernorm(states))
        return self.norm(states) if self.norm_output else states

    def score(self, states):
        scores = self.lm_head(states if self.norm_output else self.norm(states))
        everything = torch.full((*scores.shape[:-1], self.config.vocab_size), -torch.inf)
        return everything.index_copy(-1, self.vocabulary, scores)


class Mtp(Head):
    """GLM's modules on a Glm4Moe target, and MiMo's on a Qwen2 target."""

    def __init__(self, target, count):
        config = copy.deepcopy(target.config)
        self.mimo = config.model_type == "qwen2"
        if not self.mimo:
            config.first_k_dense_replace = 0
        super().__init__(target, config)
        self.count, self.rotary = count, target.model.rotary_emb  # GLM rotates only a part of each head
        self.stages = nn.ModuleList(
            nn.ModuleDict(
                {
                    "token_norm": rms_norm(config),
                    "state_norm": rms_norm(config),
                    "join": nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False),
                    "block": type(target.model.layers[0])(config, 0),
                    "last_norm": rms_norm(config),
                }
            )
            for _ in range(count)
        )

    def step(self, module, states, tokens, positions, visible, **cache):
        return super().step(module, states, tokens, positions, visible, first=positions == 0, **cache)

    def forward(self, module, states, tokens, first, **attention):
        stage = self.stages[module]
        embedded, states = stage.token_norm(self.embed(tokens)), stage.state_norm(states)
        parts = [states, embedded.masked_fill(first[:, None], 0)] if self.mimo else [embedded, states]
        return stage.last_norm(stage.block(stage.join(torch.cat(parts, dim=-1)), **attention))


class QwenMtp(Head):
    """Qwen3.5's one module, whose parts have the names of the checkpoint."""

    def __init__(self, target):
        config = copy.deepcopy(target.config)
        config.layer_types = ["full_attention"] * config.num_hidden_layers
        super().__init__(target, config)
        del self.rotary
        self.rotary = lambda states, positions: target.model.rotary_emb(states, positions.expand(3, 1, -1))
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            self.add_module(name, copy.deepcopy(target.model.norm))
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.layers = nn.ModuleList([type(target.model.layers[0])(config, 0)])

    def forward(self, module, states, tokens, **attention):
        parts = [self.pre_fc_norm_embedding(self.embed(tokens)), self.pre_fc_norm_hidden(states)]
        return self.norm(self.layers[0](self.fc(torch.cat(parts, dim=-1)), **attention))


class DraftModel:
    """A whole language model, which needs nothing from the target."""

    def __init__(self, target, model):
        self.target, self.model = target, model

    @torch.no_grad()
    def logits(self, tokens, path):
        return self.model(torch.tensor([[*tokens, *path]]), use_cache=False).logits[0, len(tokens) - 1 :]
