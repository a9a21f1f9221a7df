"""Files from llama.cpp's own converter, against the logits that transformers gave for their sources."""

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.tiny import save_tokenizer
from tests.workers.gguf.convert_families import MODELS, STORED
from tests.workers.gguf.test_models import EXACT
from tests.workers.models.test_decoder import our_logits


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_file_gives_its_sources_logits(tmp_path, name):
    save_tokenizer(tmp_path)
    logits = our_logits(STORED / f"{name}.gguf", ops=EXACT, dtype="float32", tokenizer=str(tmp_path))
    assert_close(logits[-4:], load_file(STORED / "logits.safetensors")[name], atol=1e-3, rtol=0)
