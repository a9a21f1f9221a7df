import json
import shutil
from itertools import pairwise

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from outrider.serve_app.text.detokenizer import Detokenizer
from outrider.serve_app.text.tokenizer import Tokenizer
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.checkpoint.vocabulary import read_vocabulary
from outrider.workers.core.config import EngineConfig
from outrider.workers.core.errors import InvalidRequest, StartupError
from outrider.workers.core.outputs import RequestUpdate
from outrider.workers.core.request import Request, Sampling, Spelling, Stopping
from outrider.workers.scheduler.commit import commit_token
from outrider.workers.scheduler.sequence import Sequence, Timings
from tests.tiny import BOS, SMOLLM, TEMPLATE, edit_json, save_tokenizer

HELLO = [{"role": "user", "content": "hello"}]


def stream(pieces, stops=(), step_ends=None, min_tokens=0, include_stop=False, **spelling):
    """Commits a token for each piece of bytes, and returns the text sent after each step."""
    stopping = Stopping(
        len(pieces), strings=tuple(stops), min_tokens=min_tokens, include_stop_str_in_output=include_stop
    )
    request = Request("r", (0,), Sampling(), stopping, spelling=Spelling(**spelling))
    sequence = Sequence(request, (0, 0), Timings(0.0), [0])
    detokenizer, update, deltas = Detokenizer(pieces, request), RequestUpdate("r"), []
    for token in range(len(pieces)):
        update.tokens.append(token)
        update.finish = commit_token(sequence, token, pieces)
        if update.finish or step_ends is None or token in step_ends:
            deltas.append(detokenizer.add(update))
            if update.finish:
                break
            update = RequestUpdate("r")
    return deltas


def split(data, cuts):
    edges = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


def test_emoji_and_chinese_in_every_grouping():
    text = "a😀中é"
    for grouping in range(1 << 9):
        pieces = split(text.encode(), [cut + 1 for cut in range(9) if grouping >> cut & 1])
        assert "".join(stream(pieces)) == "".join(stream(pieces, step_ends={1, 4})) == text


@given(st.lists(st.binary(max_size=3), min_size=1), st.sets(st.integers(0, 10)))
def test_any_bytes_in_any_steps_decode_as_they_would_at_once(pieces, step_ends):
    assert "".join(stream(pieces, step_ends=step_ends)) == b"".join(pieces).decode(errors="replace")


def test_a_stop_that_spans_tokens_is_never_sent_and_a_near_miss_is_released():
    assert stream([b"one E", b"N", b"D two", b"x"], ["END"]) == ["one ", "", ""]
    assert stream([b"one E", b"N", b"x E", b"N"], ["END"]) == ["one ", "", "ENx ", "EN"]


@pytest.mark.parametrize("step_ends", [None, {0}, {2}, set()])
def test_no_stop_begins_in_the_first_min_tokens(step_ends):
    pieces = [b"END", b" E", b"ND", b" x EN", b"D y"]
    texts = ["".join(stream(pieces, ["END"], step_ends, count)) for count in range(6)]
    assert texts == ["", "END ", "END END x ", "END END x ", "END END x END y", "END END x END y"]


@given(
    st.text("ab中😀", min_size=1, max_size=20),
    st.lists(st.text("ab中", min_size=1, max_size=4), max_size=3),
    st.sets(st.integers(1, 60)),
    st.sets(st.integers(0, 30)),
)
def test_the_text_ends_just_before_the_first_stop(text, stops, cuts, step_ends):
    pieces, expected = split(text.encode(), cuts), text
    for count in range(len(pieces)):
        so_far = b"".join(pieces[: count + 1]).decode(errors="ignore")
        if starts := [so_far.index(stop) for stop in stops if stop in so_far]:
            expected = so_far[: min(starts)]
            break
    assert "".join(stream(pieces, stops, step_ends)) == expected
    with_stop = "".join(stream(pieces, stops, step_ends, include_stop=True))
    assert text.startswith(with_stop) and with_stop.removeprefix(expected) in (stops if expected != text else [""])


def test_token_bytes_agree_with_a_real_tokenizer():
    theirs = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    table = read_vocabulary(Checkpoint(EngineConfig(model=SMOLLM)).folder, len(theirs)).token_bytes
    expected = theirs.batch_decode([[token] for token in range(len(theirs))], skip_special_tokens=True)
    assert [piece.decode(errors="replace") for piece in table] == expected


def test_a_sentencepiece_reply_keeps_its_leading_space(tmp_path):
    pieces = ["<unk>", "▁The", "▁sky", "▁is", "▁blue", "<0xC3>", "<0xA9>"]
    model = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    reply = "".join(stream(read_vocabulary(tmp_path, 7).token_bytes[4:]))
    assert reply == " blueé"
    assert "The sky is" + reply == tokenizer.decode(list(range(1, 7)))


@pytest.mark.parametrize(
    "decoder",
    [
        None,
        tokenizers.decoders.Metaspace(prepend_scheme="first"),
        tokenizers.decoders.Metaspace(prepend_scheme="never"),
        tokenizers.decoders.Replace("▁", " "),
    ],
)
def test_a_new_turn_is_spelt_as_the_tokenizer_decodes_it(tmp_path, decoder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁Hi": 0, "▁you": 1}))
    if decoder:
        tokenizer.decoder = decoder
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    vocabulary = read_vocabulary(tmp_path, 2)
    deltas = stream(vocabulary.token_bytes, strips_first_space=vocabulary.strips_first_space)
    assert "".join(deltas) == tokenizer.decode([0, 1])


@pytest.mark.parametrize("tokenizer_class", ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast"])
def test_a_text_is_encoded_as_tokenizer_json_says_whatever_the_family(tmp_path, tokenizer_class):
    folder = Checkpoint(EngineConfig(model=SMOLLM)).folder
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder / name, tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=tokenizer_class)
    transformers.Qwen2Config().save_pretrained(tmp_path)
    text = "One.\n\nTwo, 345 e\u0301<|im_end|>"
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert Tokenizer(tmp_path, 256).encode(text) == theirs.encode(text).ids


def test_a_tokenizer_in_the_older_format_is_converted(tmp_path):
    folder = Checkpoint(EngineConfig(model=SMOLLM)).folder
    spec = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    shutil.copy(folder / "tokenizer_config.json", tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps(spec["vocab"]))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    assert read_vocabulary(tmp_path, 49152).token_bytes == read_vocabulary(folder, 49152).token_bytes


def test_the_template_gives_the_same_ids_and_one_bos_from_every_place(tmp_path):
    save_tokenizer(tmp_path)
    ids = Tokenizer(tmp_path, 256).encode_chat(HELLO)
    assert ids == Tokenizer(tmp_path, 256).encode("user: hello\nassistant:")
    assert ids.count(BOS) == 1

    (tmp_path / "chat_template.jinja").unlink()
    with pytest.raises(InvalidRequest, match="no chat template"):
        Tokenizer(tmp_path, 256).encode_chat(HELLO)
    assert Tokenizer(tmp_path, 256, TEMPLATE).encode_chat(HELLO) == ids
    edit_json(tmp_path / "tokenizer_config.json", chat_template=TEMPLATE)
    assert Tokenizer(tmp_path, 256).encode_chat(HELLO) == ids


def test_a_template_gets_its_variables_and_its_refusal_reaches_the_client(tiny_model):
    tokenizer = Tokenizer(tiny_model, 256, "{{ mood or raise_exception('no mood') }}")
    assert tokenizer.decode(tokenizer.encode_chat(HELLO, template_arguments={"mood": "calm"})) == "calm"
    with pytest.raises(InvalidRequest, match="no mood"):
        tokenizer.encode_chat(HELLO)
    with pytest.raises(InvalidRequest, match="may not set chat_template"):
        tokenizer.encode_chat(HELLO, template_arguments={"chat_template": "x"})


def test_a_broken_template_fails_at_start_up(tiny_model):
    with pytest.raises(StartupError, match="not valid Jinja"):
        Tokenizer(tiny_model, 256, "{% broken")
