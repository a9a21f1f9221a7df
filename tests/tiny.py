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


def save_model(folder, family="Llama", dtype=torch.float32, shard_size="1GB", **overrides):
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "max_position_embeddings": 256}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
    ids = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS}
    config = getattr(transformers, f"{family}Config")(**sizes | heads | ids | EXPERTS.get(family, {}) | overrides)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():  # transformers' own norms of 1 and biases of 0 would hide mistakes
        for name, parameter in model.state_dict().items():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return model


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


def run(engine, *jobs):
    """Runs (prompt, params) pairs."""
    return run_requests(engine, [request for job in jobs for request in engine.input_processor.requests(*job)])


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
