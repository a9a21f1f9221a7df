import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from tests.heads.formats import BLOCK_KINDS, KINDS, REDUCED, save_drafter
from tests.heads.make_stored import ANCHOR, NAMES, STORED, TEXT
from tests.tiny import VOCAB, random_prompt


@pytest.mark.parametrize("name", ["glm-1", "glm-3"])
@torch.no_grad()
def test_the_glm_reference_equals_the_mtp_model_of_transformers(name, tmp_path):
    kind, options = KINDS[name]
    drafter = save_drafter(kind, tmp_path, **options)
    target = transformers.AutoModelForCausalLM.from_pretrained(drafter.target)
    # transformers finds the modules by the layer numbers of the published models.
    target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{layer}\..*" for layer in (2, 3, 4)]
    tokens = torch.tensor([random_prompt(20)])
    path, expected, _ = MtpModel.from_pretrained(target)(
        input_ids=tokens[:, 1:],
        last_hidden_states=target.model(tokens[:, :-1]).last_hidden_state,
        attention_mask=None,
        position_ids=torch.arange(1, 20)[None],
        mtp_cache=MtpCache(config=target.config.get_mtp_config()),
    )
    assert path.shape[1] == options.get("modules", 1)
    found = drafter.logits(tokens[0].tolist(), path[0, :-1].tolist())
    torch.testing.assert_close(found, expected[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_the_block_references_equal_the_models_of_speculators(name, tmp_path):
    expected, drafter = load_file(STORED)[name], save_drafter("block", tmp_path, **BLOCK_KINDS[name][1])
    found = drafter.logits(TEXT[: ANCHOR + 1], TEXT[ANCHOR + 1 : ANCHOR + len(expected)])
    torch.testing.assert_close(found[:, drafter.reference.vocabulary or slice(None)], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", KINDS)
def test_a_row_of_logits_depends_only_on_the_path_before_it(name, tmp_path):
    kind, options = KINDS[name]
    drafter, tokens = save_drafter(kind, tmp_path, **options), random_prompt(9)
    one, other = drafter.logits(tokens, [5, 6, 7, 8]), drafter.logits(tokens, [5, 6, 9, 8])
    assert one.shape == (5, VOCAB)
    assert one[0].isfinite().nonzero().flatten().tolist() == (REDUCED if "vocabulary" in options else [*range(VOCAB)])
    assert [torch.equal(*rows) for rows in zip(one, other, strict=True)] == [True, True, True, False, False]
