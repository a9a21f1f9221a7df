"""One whole run of the command, checked against transformers, the reference head and the engine."""

import json
import random
import re
import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from outrider import SamplingParams
from outrider.training import questions, writer
from outrider.training.batch import batch_of
from outrider.training.head import Head
from outrider.training.recipe import recipe_for
from outrider.training.store import SampleStore
from outrider.workers.checkpoint.registry import read_model_config
from tests.heads.references import Eagle3
from tests.tiny import engine_for, run, save_model, save_tokenizer
from tests.training.runs import train_draft, untimed
from tests.workers.spec_decode.test_trained import Tally

CPU = torch.device("cpu")


def entering_states(model, tokens):
    """What enters each layer, and what leaves the last, which transformers gives only after its norm."""
    leaving = []
    with torch.no_grad(), model.model.norm.register_forward_pre_hook(lambda _, inputs: leaving.extend(inputs)):
        *entering, final = model.model(tokens, use_cache=False, output_hidden_states=True).hidden_states
    return [*entering, *leaving], final


def exact_states(model, sample, taps):
    entering, final = entering_states(model, sample.tokens[None, :-1])
    return torch.stack([*(entering[tap] for tap in taps), final], 2)[0]


class Reference(Eagle3):
    def features(self, tokens):
        entering, _ = entering_states(self.target, tokens)
        return torch.stack([entering[tap] for tap in self.taps], dim=-2)


@pytest.fixture(scope="module")
def done(language, counted_time, tmp_path_factory):
    head = tmp_path_factory.mktemp("run") / "a head"
    flags = ["--data", language.data, "--output", head, "--minutes", 3, "--draft-vocab-size", 40]
    code, printed, said = train_draft(language.target, *flags)
    assert code == 0, said
    work, config = head.with_name("a head.work"), json.loads((head / "config.json").read_text())
    store = SampleStore(work / "worker-0", 1 << 30)
    return SimpleNamespace(head=head, work=work, config=config, printed=printed, said=said, store=store)


def test_the_loss_falls_and_the_last_line_serves_the_head(done, language):
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", done.said))
    assert last < first / 2
    assert float(re.search(r"decodes ([\d.]+) times", done.printed)[1]) > 0
    *words, speculation = shlex.split(done.printed.splitlines()[-1])
    assert words == ["outrider", "serve", str(language.target), "--speculative-config"]
    assert json.loads(speculation) == {"model": str(done.head)}


def test_acceptance_when_served_is_that_in_training(done, language):
    reported = [float(rate) for rate in re.search(r"by depth ([\d. ]+) \(", done.printed)[1].split()]
    tally, held_out = Tally(), list(done.store.held_out())
    chain = {"method": "eagle3", "model": str(done.head), "num_speculative_tokens": 3, "tree_width": 1}
    greedy = SamplingParams(temperature=0, max_tokens=40)
    jobs = [(one.tokens[: one.prompt_length].tolist(), greedy) for one in held_out]
    replies = run(engine_for(language.target, speculation=chain), *jobs)
    assert [reply.tokens for reply in replies] == [one.tokens[one.prompt_length :].tolist() for one in held_out]
    steps = json.loads((done.work / "result.json").read_text())["reached"][0]
    assert sum(reply.finish.metrics.steps - 1 for reply in replies) == pytest.approx(steps, rel=0.04)
    run(engine_for(language.target, ops=tally, speculation=chain, enforce_eager=True), *jobs)
    assert tally.rates() == pytest.approx(reported, abs=0.08)  # it leaves out the short chains that end a reply
    assert min(reported) > 0.6


def test_held_out_prompts_are_not_trained_on(done):
    def prompts(samples):
        return {tuple(one.tokens[: one.prompt_length].tolist()) for one in samples}

    held_out, trained_on = prompts(done.store.held_out()), prompts(done.store.shuffled(random.Random(0)))
    assert len(held_out) == 30 and len(trained_on) > 50 and not held_out & trained_on


def test_the_reference_reads_the_files_as_the_head_that_was_trained(done, language):
    tensors = {
        name.replace("layers.0", "block"): one for name, one in load_file(done.head / "model.safetensors").items()
    }
    vocabulary = tensors.pop("d2t") + torch.arange(40)
    assert torch.equal(tensors.pop("t2d").nonzero()[:, 0], vocabulary)
    block = transformers.AutoConfig.for_model(**done.config["transformer_layer_config"], attn_implementation="sdpa")
    flags = {name: done.config[name] for name in ("fc_norm", "norm_output", "norm_before_residual")}
    taps = done.config["eagle_aux_hidden_state_layer_ids"]
    reference = Reference(language.model, block, taps, vocabulary.tolist(), **flags)
    reference.load_state_dict(tensors)

    shape = recipe_for(read_model_config(language.model.config.to_dict()), CPU).shape
    head = Head(shape, language.model.model.embed_tokens.weight.detach())
    head.load_state_dict(torch.load(done.work / "checkpoint.pt")["head"])
    other, sample, *_ = done.store.held_out()
    sample = replace(sample, states=exact_states(language.model, sample, taps))
    batch = batch_of([other, sample], CPU, as_served=True)
    with torch.no_grad():
        levels = [(one @ head.final_colouring @ language.model.lm_head.weight[vocabulary].T) for one in head(batch, 4)]
    for root in (0, 9):
        known, row = sample.prompt_length + 1 + root, batch.scored_counts[0] + root
        expected = reference.logits(sample.tokens[:known].tolist(), sample.tokens[known : known + 3].tolist())
        ours = torch.stack([logits[row + level] for level, logits in enumerate(levels)])
        torch.testing.assert_close(ours, expected[:, vocabulary], atol=2e-3, rtol=0)


def preempt_now_and_then(monkeypatch):
    """Admission leaves spare blocks, so even a small pool preempts only by chance."""
    step = writer.Writer.step

    def preempting(self):
        queues = self._engine._scheduler.queues
        if queues.running and self._engine.stats().steps % 9 == 0:
            queues.preempt(queues.running[-1])
        return step(self)

    monkeypatch.setattr(writer.Writer, "step", preempting)


@pytest.mark.parametrize("preempted", [False, True], ids=["cached", "preempted"])
def test_recorded_states_are_the_targets_with_no_data(tmp_path, counted_time, monkeypatch, preempted):
    kv_tokens = 192 if preempted else 4096  # the first is less than the context, which the warm-up fills
    model = save_model(tmp_path / "target", num_hidden_layers=3)
    save_tokenizer(tmp_path / "target", "A long start for all. {% for m in messages %}{{ m.content }}{% endfor %}")
    flags, ends = ["--minutes", 1.5, "--kv-cache-tokens", kv_tokens, "--max-num-seqs", 20], []
    monkeypatch.setattr(questions, "_HELD_OUT", 2)
    monkeypatch.setattr(writer, "_REQUEST", SamplingParams(min_tokens=4, max_tokens=6))
    monkeypatch.setattr(writer.Writer, "close", lambda self: ends.append(self._engine.stats()))
    if preempted:
        preempt_now_and_then(monkeypatch)
    with untimed():
        assert train_draft(tmp_path / "target", "--output", tmp_path / "head", *flags)[0] == 0
    assert bool(ends[0].preemptions) == preempted
    store = SampleStore(tmp_path / "head.work" / "worker-0", 1 << 30)
    for sample in [*store.held_out(), *store.shuffled(random.Random(0))]:
        torch.testing.assert_close(sample.states.float(), exact_states(model, sample, (1, 2, 3)), atol=1e-2, rtol=1e-2)
        assert 22 < sample.first_own <= sample.prompt_length < len(sample.tokens)
