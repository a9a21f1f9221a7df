"""Drafters follow the target's three-axis positions around images."""

from types import SimpleNamespace

import pytest
import torch

from outrider.workers.spec_decode import self_draft
from tests.heads.formats import _randomised, block_config
from tests.heads.layouts import write_eagle3
from tests.heads.references import Eagle3
from tests.images.pictures import PAD
from tests.images.test_engine import TALL, WIDE, ask  # noqa: F401
from tests.tiny import answers, edit_json, engine_for, run_requests
from tests.workers.spec_decode.test_formats import TREE, Watching

PHOTOS = [WIDE, TALL]
AXES = torch.tensor([0, 0, 0, 0, 1, 1, 2, 2])


class Seeing(Eagle3):
    def __init__(self, qwen):
        text = qwen.model.config.text_config
        sizes = SimpleNamespace(
            config=SimpleNamespace(**text.to_dict(), head_dim=16), model=qwen.model.model.language_model
        )
        super().__init__(sizes, block_config(sizes), taps=(0, 1))
        self.qwen, self.frequencies = qwen, self._modules.pop("rotary").inv_freq

    def inputs(self, tokens):
        self.qwen.model.model.rope_deltas = None
        return {**self.qwen.processor(PHOTOS, return_tensors="pt"), "mm_token_type_ids": (tokens == PAD).int()}

    def features(self, tokens):
        entering = self.qwen.model(tokens, **self.inputs(tokens), output_hidden_states=True).hidden_states
        return torch.stack([entering[tap] for tap in self.taps], dim=-2)

    def rotary(self, states, rows):
        angles = (self.positions[AXES].T[rows] * self.frequencies).repeat(1, 1, 2)
        return angles.cos(), angles.sin()

    def logits(self, tokens, path):
        text = torch.tensor([[*tokens, *[0] * len(path)]])
        inputs = self.inputs(text)
        found, _ = self.qwen.model.model.get_rope_index(text, inputs["mm_token_type_ids"], inputs["image_grid_thw"])
        self.positions = found[:, 0]
        return super().logits(tokens, path)


@pytest.mark.parametrize("kind", [{"type": "mrope"}, {"rope_type": "default"}])
def test_a_head_with_sections_matches_its_reference(qwen, ask, tmp_path, kind):  # noqa: F811
    write_eagle3(head := _randomised(Seeing(qwen)), tmp_path, name_taps=True)
    edit_json(tmp_path / "config.json", rope_scaling=kind | {"mrope_section": [4, 2, 2]})
    ops = Watching(vocab_size=264)
    engine = engine_for(qwen.folder, ops=ops, speculation=TREE | {"model": str(tmp_path)}, max_num_batched_tokens=24)
    ops.seen.clear()
    [request] = ask(engine, PHOTOS)
    [reply] = run_requests(engine, [request])
    ops.seen = ops.seen[:18]
    ops.check(head, [*request.prompt, *reply.tokens])


def test_a_copy_that_is_not_rounded_is_always_right_behind_images(qwen, ask, monkeypatch):  # noqa: F811
    monkeypatch.setattr(self_draft._CopyLoader, "method_for", lambda self, name, *_: self._stored_method(name))
    chain = {"tree_width": 1, "tree_depth": 4}
    engines = [engine_for(qwen.folder, speculation=chain | {"method": method}) for method in ("self_draft", "none")]
    engines[0]._controller._proposer = None
    drafted, plain = (run_requests(engine, ask(engine, PHOTOS)) for engine in engines)
    assert answers(drafted) == answers(plain) and drafted[0].finish.metrics.steps == 5
