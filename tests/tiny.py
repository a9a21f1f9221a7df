"""Tiny random models that transformers builds and saves, and ways to run them."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from outrider.parallel.mesh import lone_mesh
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.core.config import EngineConfig, SpeculativeConfig
from outrider.workers.core.draft_tree import ROOT, DraftSource, DraftTree
from outrider.workers.engine.startup import pick_device, start_engine
from outrider.workers.spec_decode.controller.costs import Costs, DrafterCosts, StepCosts

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOP = " red, green, blue, black, white, pink," * 8
VOCAB, BOS, EOS = 260, 256, 257
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
TOOL_TEMPLATE = (
    "{% for tool in tools or () %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ '\\n' }}{% endfor %}assistant:"
    "{% if enable_thinking is defined %}<think>{{ '' if enable_thinking else '</think>' }}{% endif %}"
)
EXPERTS = {
    "Qwen3Moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20},
    "Mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2},
    "Glm4Moe": {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20},
}
NORMS_THAT_ADD_ONE = ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm", "Qwen3NextRMSNorm", "Gemma3RMSNorm")
FACTORS = ("norm", "ln_q", "layer_scalar", "router.scale", "per_expert_scale", ".D")
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
WINDOWED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = WINDOWED | {"global_head_dim": 32, "final_logit_softcapping": 3.0}
GEMMA4_SHARING = {"num_hidden_layers": 6, "layer_types": WINDOWED["layer_types"] * 3, "num_kv_shared_layers": 2}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
SHARED_EXPERT = EXPERTS["Qwen3Moe"] | {"shared_expert_intermediate_size": 28}
MULTIPLIERS = {"embedding_multiplier": 3, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 2}
GRANITE_MAMBA = {"mamba_n_heads": 12, "mamba_d_state": 10, "mamba_chunk_size": 32, "shared_intermediate_size": 56}
NEMOTRON = {"mamba_num_heads": 12, "mamba_head_dim": 6, "ssm_state_size": 10, "n_groups": 2, "chunk_size": 32}
NEMOTRON |= {"hybrid_override_pattern": "M*E-M", "moe_shared_expert_intermediate_size": 28, "pad_token_id": None}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "pad_token_id": None}
LATENT = {"q_lora_rank": 28, "kv_lora_rank": 24, "qk_nope_head_dim": 10, "qk_rope_head_dim": 16, "v_head_dim": 14}
LATENT |= EXPERTS["Glm4Moe"] | {"num_key_value_heads": 6}
FAMILY_SIZES = EXPERTS | {
    "GraniteMoe": MULTIPLIERS | EXPERTS["Mixtral"] | {"head_dim": 8},
    "GraniteMoeHybrid": MULTIPLIERS
    | EXPERTS["Mixtral"]
    | GRANITE_MAMBA
    | LFM2
    | {"layer_types": DELTA_NET["layer_types"]},
    "NemotronH": NEMOTRON | EXPERTS["Glm4Moe"] | {"num_hidden_layers": 5},
    "Lfm2": LFM2 | {"block_multiple_of": 8},
    "Lfm2Moe": LFM2 | EXPERTS["Qwen3Moe"] | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "DeepseekV3": LATENT | {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2},
    "Glm4MoeLite": LATENT,
    "Qwen3_5Text": DELTA_NET,
    "Qwen3_5MoeText": DELTA_NET | SHARED_EXPERT,
    "Qwen3Next": DELTA_NET | SHARED_EXPERT,
    "SmolLM3": {"pad_token_id": None, "no_rope_layer_interval": 2},
    "Gemma3Text": WINDOWED | {"query_pre_attn_scalar": 24},
    "Gemma4Text": GEMMA4 | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8},
    "Gemma4UnifiedText": GEMMA4,
    "GptOss": WINDOWED | {"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.5},
    "Olmo3": WINDOWED,
    "Phi3": {"pad_token_id": None, "head_dim": 8, "original_max_position_embeddings": 64},
    "Granite": MULTIPLIERS,
}


def save_model(folder, family="Llama", dtype=torch.float32, shard_size="1GB", **overrides):
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "max_position_embeddings": 256}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
    ids = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS}
    config = getattr(transformers, f"{family}Config")(**sizes | heads | ids | FAMILY_SIZES.get(family, {}) | overrides)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    redraw(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return model


@torch.no_grad()
def redraw(model):
    """transformers' own norms of 1 and biases of 0 would hide mistakes, and its states forget a stale one too soon."""
    adds_one = {name for name, module in model.named_modules() if type(module).__name__ in NORMS_THAT_ADD_ONE}
    for name, parameter in model.state_dict().items():
        if name.endswith("A_log"):
            parameter.uniform_(-6, -2)
        elif name.endswith("sinks"):
            parameter.normal_(2, 2)
        else:
            is_factor = any(part in name for part in FACTORS) and name.removesuffix(".weight") not in adds_one
            parameter.normal_(1.0 if is_factor else 0.0, 0.2)


def save_tokenizer(folder, template=TEMPLATE, special=()):
    """One token for each byte, and a BOS before every text."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *special])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)


def save_sentencepiece(folder):
    """In Llama 2's manner: a few words, and then bytes. Returns the size of its vocabulary."""
    special = ["<s>", "</s>", "<|turn|>"]
    pieces = [*special, "▁", "▁yes", "▁no", "yes", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(special)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder)
    return len(pieces)


def edit_json(path, *removed, **changes):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(content | changes))


def config_for(model, speculation=None, **settings):
    """Drafts are verified whatever they cost, unless `speculation` says otherwise: tests must not depend on timing."""
    speculation = SpeculativeConfig(**{"adaptive": False, "num_speculative_tokens": 12} | (speculation or {}))
    settings = {"device": "cpu", "kv_cache_tokens": 4096, "speculative_config": speculation} | settings
    return EngineConfig(model=str(model), **settings)


class FixedCosts(StepCosts):
    def observe(self, rows, keys, seconds):
        pass


def cheap_drafts():
    """Costs under which likely drafts pay and unlikely ones do not, however busy the machine is."""
    target = FixedCosts({1: 10.0, 101: 30.0}, 0.0)
    return Costs(target, DrafterCosts(FixedCosts({1: 0.1, 101: 0.3}, 0.0), 0.001, target))


def engine_for(model, proposer=None, ops=None, recorder=None, costs=None, **settings):
    config = config_for(model, **settings)
    mesh = lone_mesh(pick_device(config))
    return start_engine(config, Checkpoint(config), mesh, ops, proposer, recorder, costs=costs)


def requests_of(engine, job):
    """A job may end with a dict of keywords."""
    *arguments, keywords = job if isinstance(job[-1], dict) else (*job, {})
    return engine.input_processor.requests(*arguments, **keywords)


def run(engine, *jobs):
    """Runs (prompt, params) pairs."""
    return run_requests(engine, [request for job in jobs for request in requests_of(engine, job)])


def run_requests(engine, requests, preempt_every=0):
    """In one batch. Checks that the engine ends clean, and returns each whole reply."""
    replies = {}
    for request in requests:
        engine.add(request)
    while engine.has_work:
        for update in engine.step():
            update.merge_into(replies)
        if preempt_every and engine.stats().steps % preempt_every == 0 and engine.stats().preemptions < 12:
            queues = engine._scheduler.queues
            for sequence in queues.running[-1:]:
                queues.preempt(sequence)
    assert engine.stats().kv_blocks_used == 0
    if state_manager := engine.kv_cache_manager.state_manager:
        assert state_manager.pool.available + len(state_manager.pool.pinned) == state_manager.pool.total
    return [replies[request.id] for request in requests]


def answers(replies):
    return [(reply.tokens, reply.logprobs, reply.finish.reason, reply.finish.stop) for reply in replies]


def assert_drafts_were_accepted_and_rejected(replies):
    metrics = [reply.finish.metrics for reply in replies]
    assert 0 < sum(one.accepted_tokens for one in metrics) < sum(one.draft_tokens for one in metrics)


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(200), k=length)


class Oracle:
    """A proposer that knows the replies. It hides the right tokens on later branches, and sometimes leaves them out."""

    def __init__(self):
        self.replies, self.decoy = {}, None
        self._rng = random.Random(0)

    def learn(self, jobs, replies):
        for job, reply in zip(jobs, replies, strict=True):
            self.replies[tuple(job[0])] = reply.tokens

    def propose(self, request, tokens, min_probs, max_depth):
        tree, parent = DraftTree(), ROOT
        coming = self.replies.get(request.prompt, [])[len(tokens) - len(request.prompt) :]
        for depth, token in enumerate(coming[:max_depth]):
            if self._rng.random() < 0.5:
                wrong = tree.add(self.decoy or (token + 1) % 200, parent, 1.0, DraftSource.OWN_TEXT)
                if depth + 1 < max_depth:
                    tree.add(token, wrong, 1.0, DraftSource.OWN_TEXT)
            if self._rng.random() < 0.1:
                break
            parent = tree.add(token, parent, 1.0, DraftSource.OWN_TEXT)
        return tree.best(len(min_probs))

    def observe(self, request, tokens):
        pass
