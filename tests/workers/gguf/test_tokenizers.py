"""The tokenizer that a GGUF file gives, against the one that the file was made from."""

import io

import pytest
import sentencepiece
from gguf import TokenType
from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer

from outrider import LLM, SamplingParams
from outrider.serve_app.text.tokenizer import Tokenizer
from outrider.workers.checkpoint.fingerprint import model_facts
from outrider.workers.core.config import EngineConfig
from outrider.workers.core.errors import StartupError
from tests.tiny import SMOLLM, TEMPLATE, save_tokenizer
from tests.workers.gguf.test_files import opened
from tests.workers.gguf.test_models import SMALL
from tests.workers.gguf.writing import save_twins, tokenizer_keys

TEXTS = [
    "In 1999,   12345 of them paid $3.50 \n 42 times",
    "Cafe\u0301 and café, नमस्ते दुनिया, 你好 🦙",
    " It's THEY'RE don'T\t\tdef f(x):\r\n\n        return x  ",
    "the sea is green and the sky is blue",
    "",
]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXTS[0]}]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return save_twins(tmp_path_factory.mktemp("plain"), vocab_size=600, num_hidden_layers=1)


def tokenizer_of(file, **settings):
    return Tokenizer(opened(file, **settings).tokenizer_folder, 256)


def test_smollm_splits_digits_first(twins, tmp_path):
    folder = opened(SMOLLM).folder
    original = PreTrainedTokenizerFast.from_pretrained(folder)  # its own class would ignore the file's splitting
    keys = tokenizer_keys(folder, pre="smollm")
    ours = tokenizer_of(twins.write(tmp_path / "a.gguf", keys))
    texts = [*TEXTS, "a<|im_end|> 1<|im_start|>b"]
    assert [ours.encode(text) for text in texts] == original(texts)["input_ids"]
    assert ours.encode_chat(CHAT) == original.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]


def test_qwen_composes_marks_and_keeps_added_tokens(twins, tmp_path):
    original = Qwen2Tokenizer().train_new_from_iterator(TEXTS, vocab_size=400, show_progress=False)
    original.add_tokens(["<think>", "is green"])
    original.add_special_tokens({"extra_special_tokens": ["<|im_end|>"]})
    original.save_pretrained(tmp_path / "original")
    file = twins.write(tmp_path / "a.gguf", tokenizer_keys(tmp_path / "original", 600, "qwen2"))
    ours = tokenizer_of(file)
    texts = [*TEXTS, "<think> 12<|im_end|>\n[PAD599]"]
    assert [ours.encode(text) for text in texts] == original(texts)["input_ids"]
    assert opened(file).vocabulary.token_bytes == opened(file, tokenizer=str(tmp_path / "original")).token_bytes


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_merges_by_its_scores(twins, tmp_path, adds_space):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXTS[0], TEXTS[2], TEXTS[3]]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        add_dummy_prefix=adds_space,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = list(range(original.vocab_size()))
    kinds = {
        TokenType.UNKNOWN: original.is_unknown,
        TokenType.CONTROL: original.is_control,
        TokenType.BYTE: original.is_byte,
    }
    keys = {
        "model": "llama",
        "tokens": original.id_to_piece(ids),
        "scores": original.get_score(ids),
        "token_type": [int(next((kind for kind in kinds if kinds[kind](token)), TokenType.NORMAL)) for token in ids],
        "bos_token_id": original.bos_id(),
        "eos_token_id": original.eos_id(),
        "add_bos_token": None,
        "add_space_prefix": None if adds_space else False,
    }
    file = twins.write(tmp_path / "a.gguf", {f"tokenizer.ggml.{name}": value for name, value in keys.items()})
    ours = tokenizer_of(file)
    vocabulary = opened(file).vocabulary
    assert vocabulary.strips_first_space == adds_space
    for text in TEXTS[:-1]:
        tokens = ours.encode(text)
        assert tokens == original.encode(text, add_bos=True)
        assert b"".join(vocabulary.token_bytes[token] for token in tokens).decode() == " " * adds_space + text


def test_named_templates_and_an_added_eos(twins, tmp_path):
    keys = {
        "tokenizer.chat_template.tool_use": "{{ tools[0].function.name }}",
        "tokenizer.ggml.add_eos_token": True,
    }
    ours = tokenizer_of(twins.write(tmp_path / "a.gguf", keys))
    assert ours.decode(ours.encode("a")) == "<s>a</s>"
    assert ours.decode(ours.encode_chat(CHAT)).startswith("<s>system: Be brief.")
    assert ours.decode(ours.encode_chat(CHAT, tools=[{"function": {"name": "add"}}])) == "add"


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"tokenizer.ggml.pre": "viking"}, "pre-tokenizer 'viking' is not supported"),
        ({"tokenizer.ggml.model": "rwkv"}, "of the kind 'rwkv'"),
        ({"tokenizer.ggml.merges": ["a b"]}, "merge 'a b'"),
    ],
)
def test_a_tokenizer_that_we_cannot_build_needs_the_setting(twins, tmp_path, keys, reason):
    file = twins.write(tmp_path / "a.gguf", keys)
    with pytest.raises(StartupError, match=f"{reason}.*; set tokenizer"):
        opened(file)
    assert tokenizer_of(file, tokenizer=str(twins.folder)).decode([256, 0]) == "<s>!"


def test_the_setting_replaces_any_models_tokenizer(twins, tmp_path):
    save_tokenizer(tmp_path, template=TEMPLATE.replace("assistant:", "<|turn|>"), special=["<|turn|>"])
    llm = LLM(twins.folder, tokenizer=str(tmp_path), device="cpu", **SMALL)
    [result] = llm.chat(CHAT, SamplingParams(max_tokens=1))
    assert result.prompt_token_ids[-1] == 258
    configs = [EngineConfig(model=str(twins.folder), tokenizer=tokenizer) for tokenizer in (None, str(tmp_path))]
    own, replaced = (model_facts(config, opened(config.model, tokenizer=config.tokenizer)) for config in configs)
    assert own != replaced
    (tmp_path / "empty").mkdir()
    with pytest.raises(StartupError, match="empty has no tokenizer"):
        opened(twins.folder, tokenizer=str(tmp_path / "empty"))
