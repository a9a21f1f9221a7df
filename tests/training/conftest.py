import itertools
import json
from types import SimpleNamespace

import pytest
import transformers

from outrider.training import stopwatch
from tests.heads.trained import _target, prompt
from tests.tiny import save_tokenizer


@pytest.fixture(scope="session")
def language(tmp_path_factory):
    """A tiny target that has learnt the synthetic language, and prompts in it."""
    folder = tmp_path_factory.mktemp("language")
    model = _target("Llama")
    model.save_pretrained(folder / "target")
    save_tokenizer(folder / "target", template="{{ messages[-1].content }}")
    decode = transformers.AutoTokenizer.from_pretrained(folder / "target").convert_ids_to_tokens
    lines = [json.dumps({"prompt": "".join(decode(prompt(seed, 12)))}) for seed in range(300)]
    (folder / "data.jsonl").write_text("\n".join(lines))
    return SimpleNamespace(model=model, target=folder / "target", data=folder / "data.jsonl")


@pytest.fixture(scope="module")
def counted_time():
    """Each look at the clock takes half a second, so a run has the same steps on any machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stopwatch, "time", SimpleNamespace(monotonic=itertools.count(0, 0.5).__next__))
        yield
