"""Guides on a small vocabulary that has every awkward kind of token."""

import itertools
import json
import random
import re
import threading
import time
from dataclasses import replace
from functools import partial

import llguidance
import msgspec
import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from outrider.serve_app.text.grammars import grammar_for
from outrider.serve_app.text.reasoning import ReasoningCounter, ReasoningSplitter
from outrider.workers.checkpoint.vocabulary import read_vocabulary
from outrider.workers.core.draft_tree import NO_DRAFT, ROOT, DraftSource, DraftTree
from outrider.workers.core.request import Request, Sampling, Spelling, Stopping, Thinking
from outrider.workers.rank.protocol import Submit, decode_command
from outrider.workers.structured_output.grammar_state import GrammarError
from outrider.workers.structured_output.manager import StructuredOutputManager
from outrider.workers.structured_output.vocabulary import GrammarVocabulary, allows, tokens_in
from tests.tiny import save_sentencepiece

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"enum": ["red", "green"]}, "maxItems": 2},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["name", "tags", "age"],
    "additionalProperties": False,
}
PERSON_TEXT = json.dumps({"name": "Ada", "tags": ["red"], "age": 36}, indent=2)
# After "a(c" and "b(c" llguidance's lexer is in the same state at the same row, but other tokens may follow.
TWINS = 'start: "a" x "," | "b" x "."\nx: "(" /[c-e]+/ ")"'
STRUCTURES = [
    {"json": PERSON},
    {"regex": r"[ab]{1,3}<tool_call>\n?é"},
    {"choice": ["<th", "<b>", "\nyes", "yes", "yes please"]},
    {"grammar": TWINS},
    None,
]


class Vocabulary:
    def __init__(self, folder, whole_markers, padded_to):
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
        tokenizer.train_from_iterator([PERSON_TEXT, "a), b). x.</ think> think>{ < yes\n\n"], trainer)
        tokenizer.add_tokens(["<tool_call>", ">\n", ">\n\n\n"])
        if whole_markers:
            tokenizer.add_tokens([AddedToken("<think>"), AddedToken("</think>", special=True)])
        tokenizer.add_special_tokens(["<|pad|>", "<|end|>", "<|turn|>"])
        tokenizer.save(str(folder / "tokenizer.json"))
        self.folder, self.eos = folder, frozenset(map(tokenizer.token_to_id, ["<|end|>", "<|turn|>"]))
        self.bytes = read_vocabulary(folder, padded_to).token_bytes
        self.grammar_vocab = GrammarVocabulary(folder, self.bytes, self.eos)
        self.guides, self.other_guides = (StructuredOutputManager(folder, self.bytes, self.eos) for _ in range(2))

    def spell(self, text):
        return self.grammar_vocab.spell(text.encode())

    def text(self, tokens):
        return b"".join(self.bytes[token] for token in tokens).decode(errors="replace")

    def thinking(self, opened=False, budget=None):
        return Thinking(b"<think>", b"</think>", tuple(self.spell("</think>")), opened, budget)

    def request(self, structure=None, thinking=None, **fields):
        grammar = grammar_for(structure).lark if structure else None
        request = Request("id", (1,), Sampling(), Stopping(999, self.eos), grammar=grammar, thinking=thinking)
        return replace(request, **fields)

    def guide(self, structure=None, thinking=None, text="", **fields):
        return self.guides.start(self.request(structure, thinking, reply=tuple(self.spell(text)), **fields)).result()

    def masks(self, guide, tree=NO_DRAFT):
        out = np.zeros((1 + len(tree), self.grammar_vocab.words), np.int32)
        guide.masks(tree.tokens, tree.parents, out)
        return out

    def allowed(self, guide):
        return {token for token in tokens_in(self.masks(guide)[0], 10**6) if token < len(self.bytes)}


@pytest.fixture(scope="module", params=[(False, 384), (True, 397)], ids=["split markers", "whole markers"])
def vocabulary(request, tmp_path_factory):
    return Vocabulary(tmp_path_factory.mktemp("vocabulary"), *request.param)


def pick(vocabulary, mask, rng):
    """Among many tokens, often one that could be part of a marker."""
    tokens = [token for token in tokens_in(mask, 10**6) if token < len(vocabulary.bytes)]
    telling = [token for token in tokens if re.search(rb"[<>\n]|think", vocabulary.bytes[token])]
    return rng.choice(telling if telling and rng.random() < 0.5 else tokens)


def chain(tokens):
    tree = DraftTree()
    for token in tokens:
        tree.add(token, len(tree) - 1, 0.9 ** (1 + len(tree)), DraftSource.OWN_TEXT)
    return tree


def path_to(tree, node):
    return [] if node == ROOT else [*path_to(tree, tree.parents[node]), tree.tokens[node]]


@pytest.mark.parametrize("structure", STRUCTURES)
def test_every_node_has_the_mask_of_plain_decoding_and_every_reply_is_valid(vocabulary, structure):
    forbidden = finished = 0
    for seed in range(6):
        rng, reply = random.Random(seed), []
        thinking = vocabulary.thinking(seed % 2 == 0, rng.choice([0, 3, 6])) if seed % 3 or not structure else None
        request = vocabulary.request(structure, thinking)
        guide = vocabulary.guides.start(request).result()
        while len(reply) < (99 if structure else 12) and not vocabulary.eos.intersection(reply):
            tree = DraftTree()
            for _ in range(6):
                parent = rng.randrange(ROOT, len(tree))
                token = pick(vocabulary, vocabulary.masks(guide, tree)[1 + parent], rng)
                tree.add(token if rng.random() < 0.85 else rng.randrange(256), parent, 0.5, DraftSource.OWN_TEXT)
            tree = guide.steer(tree, 8, 5) if rng.random() < 0.5 else tree
            rows, viable = vocabulary.masks(guide, tree), []
            for node in range(ROOT, len(tree)):
                path = (*reply, *path_to(tree, node))
                plain = vocabulary.other_guides.start(request).result()
                try:
                    for token in path:
                        plain.advance(token)
                    expected = vocabulary.masks(plain)[0]
                    viable.append(node)
                except GrammarError:
                    expected, forbidden = np.full_like(rows[0], -1), forbidden + 1
                assert np.array_equal(rows[1 + node], expected), path
            last = rng.choice(viable)
            for token in [*path_to(tree, last), pick(vocabulary, rows[1 + last], rng)]:
                guide.advance(token)
                reply.append(token)
            resumed = vocabulary.other_guides.start(replace(request, reply=tuple(reply))).result()
            assert np.array_equal(vocabulary.masks(resumed), vocabulary.masks(guide))
        if thinking:
            counter = ReasoningCounter(thinking, vocabulary.bytes)
            counter.add(reply)
            assert counter.count <= thinking.budget
        if structure and vocabulary.eos.intersection(reply):
            text, finished = vocabulary.text(reply), finished + 1
            assert_follows(structure, ReasoningSplitter(thinking).add(text, True)[1] if thinking else text)
    assert not structure or (forbidden and finished > 3)


def assert_follows(structure, text):
    match structure:
        case {"json": _}:
            assert list(json.loads(text)) == PERSON["required"]
        case {"choice": choices}:
            assert text in choices
        case _:
            assert re.fullmatch(structure.get("regex", r"a\([c-e]+\),|b\([c-e]+\)\."), text)


def test_sibling_branches_do_not_share_a_cached_mask(vocabulary):
    tree = DraftTree()
    for branch in ("a(c", "b(c"):
        for index, letter in enumerate(branch):
            tree.add(*vocabulary.spell(letter), len(tree) - 1 if index else ROOT, 1.0, DraftSource.OWN_TEXT)
    rows, [comma] = vocabulary.masks(vocabulary.guide({"grammar": TWINS}), tree), vocabulary.spell("),")
    assert allows(rows[3], comma) and not allows(rows[6], comma)


def test_a_complete_grammar_allows_only_the_ends(vocabulary):
    choice, [comma] = {"choice": ["yes"]}, vocabulary.spell(",")
    assert vocabulary.allowed(vocabulary.guide(choice, text="yes")) == vocabulary.eos
    stopping = Stopping(9, vocabulary.eos | {comma})
    assert vocabulary.allowed(vocabulary.guide(choice, text="yes", stopping=stopping)) == stopping.token_ids
    assert not vocabulary.allowed(vocabulary.guide(choice, stopping=stopping)) & stopping.token_ids

    ignoring = vocabulary.guide({"regex": "a+"}, text="a", stopping=Stopping(9))
    twin = ignoring.fork()
    for token in [*vocabulary.eos] * 2:
        ignoring.advance(token)
        assert vocabulary.allowed(ignoring) == vocabulary.eos
    assert vocabulary.allowed(twin) > vocabulary.eos


@pytest.mark.parametrize(
    "structure", [{"regex": r'"\d"'}, {"regex": r'"[\d]"'}, {"json": {"type": "string", "pattern": r"^\d$"}}]
)
def test_a_digit_is_one_of_0_to_9(vocabulary, structure):
    def allowed(structure):
        return vocabulary.allowed(vocabulary.guide(structure, text='"'))

    assert allowed(structure) == allowed({"regex": '"[0-9]"'}) < allowed({"regex": r'"\p{Nd}"'})


def test_free_text_allows_added_tokens_but_neither_special_ones_nor_padding(vocabulary):
    allowed = vocabulary.allowed(vocabulary.guide({"regex": "(?s:.)+"}))
    assert all(vocabulary.bytes[token] for token in allowed)
    assert allowed >= {*vocabulary.spell("<tool_call>"), *vocabulary.spell("</think>")}
    [pad] = vocabulary.allowed(vocabulary.guide({"grammar": "start: <|pad|>"}))
    assert pad == min(vocabulary.eos) - 1


def test_json_takes_ordinary_layouts_and_no_endless_white_space(vocabulary):
    def takes(text):
        guide = vocabulary.guide({"json_object": True})
        return len(guide.steer(chain(vocabulary.spell(text)), 999, 999, min_prob=2)) == len(vocabulary.spell(text))

    layouts = [{}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}]
    assert all(takes(json.dumps({"a": [1, {"b": None}]}, **layout)) for layout in layouts)
    assert not any(map(takes, ["{" + " " * 50, "{\n" + " " * 50, "{\n\n\n", "{} "]))


@pytest.mark.parametrize("written", ["", "</", "</thi", "</think"])
def test_the_budget_forces_the_rest_of_the_end_marker_and_the_answer_goes_on(vocabulary, written):
    text = f"hm{written}" if written else "hm\n"
    guide = vocabulary.guide(None, vocabulary.thinking(True, len(vocabulary.spell(text))), text)
    forced = guide.steer(DraftTree(), 20, 20, min_prob=1).tokens
    assert written + vocabulary.text(forced) == "</think>" and not guide.idle_for(0)
    assert guide.steer(chain(vocabulary.spell("more")), 20, 20).tokens == forced
    for token in forced:
        guide.advance(token)
    assert guide.idle_for(1000) and (vocabulary.masks(guide) == -1).all()


def test_the_budgets_last_token_is_a_newline(vocabulary):
    guide = vocabulary.guide(None, vocabulary.thinking(True, 2), "x")
    assert vocabulary.text(guide.steer(DraftTree(), 20, 20, min_prob=1).tokens) == "\n</think>"


def test_a_guide_is_idle_only_while_no_mask_can_apply(vocabulary):
    guide = vocabulary.guide(None, vocabulary.thinking(True, 5), "x")
    assert guide.idle_for(2) and not guide.idle_for(3)
    assert [(row == -1).all() for row in vocabulary.masks(guide, chain([7] * 3))] == [True] * 3 + [False]
    assert vocabulary.guide(None, vocabulary.thinking(False, 0), "no thought").idle_for(99)
    assert not vocabulary.guide({"choice": ["a"]}, vocabulary.thinking(True)).idle_for(0)
    assert vocabulary.guides.start(vocabulary.request(None, vocabulary.thinking(True))) is None


def test_steering_prunes_keeps_the_order_and_grafts_what_json_makes_likely(vocabulary):
    vocabulary.guides = StructuredOutputManager(
        vocabulary.folder, vocabulary.bytes, vocabulary.eos
    )  # it has not seen random replies
    guide, tree = vocabulary.guide({"json": PERSON}, text='{\n  "name": "'), DraftTree()
    [a], [b], [newline] = map(vocabulary.spell, "ab\n")
    for node in [(newline, ROOT, 0.4), (a, ROOT, 0.3), (a, 0, 0.3), (b, ROOT, 0.2), (b, 1, 0.1)]:
        tree.add(*node, DraftSource.PREDICTION)
    pruned = guide.steer(tree, 9, 9, min_prob=2)
    assert (pruned.tokens, pruned.parents, set(pruned.sources)) == (
        [a, b, b],
        [ROOT, ROOT, 0],
        {DraftSource.PREDICTION},
    )

    guide = vocabulary.guide({"json": PERSON}, text='{\n  "name": "Ada",')
    steered = guide.steer(NO_DRAFT, 5, 9)
    assert (vocabulary.text(steered.tokens), set(steered.sources)) == ('\n  "tags": [', {DraftSource.GRAMMAR})
    assert steered.path_probs == sorted(steered.path_probs, reverse=True)
    assert max(len(path_to(guide.steer(NO_DRAFT, 9, 2), node)) for node in range(2)) == 2


def test_a_limit_passed_in_a_draft_fails_only_a_reply_that_goes_there(vocabulary, monkeypatch):
    limits = partial(llguidance.LLParserLimits, max_lexer_states=90, precompute_large_lexemes=False)
    monkeypatch.setattr(llguidance, "LLParserLimits", limits)
    structure, [x], [y] = {"regex": "[xz]{1,500}|y+"}, vocabulary.spell("x"), vocabulary.spell("y")
    drafting, beside, doomed = (vocabulary.guide(structure) for _ in range(3))
    assert (vocabulary.masks(drafting, chain([x] * 200))[-1] == -1).all()
    assert not drafting.takes_drafts and not drafting.steer(chain([y]), 5, 5)
    for guide in (drafting, beside):
        guide.advance(y)
        assert vocabulary.allowed(guide) == {y, *vocabulary.eos}
    with pytest.raises(GrammarError, match="too many states"):
        for _ in range(200):
            doomed.advance(x)
    with pytest.raises(GrammarError, match="grammar cannot go on"):
        vocabulary.guide({"grammar": "start: missing"})


def test_compiling_leaves_other_threads_running_and_is_cached_for_each_namespace(vocabulary, monkeypatch):
    threads, build = [], llguidance.LLMatcher
    spans, ticks = [], []

    def timed(*arguments, **options):
        start, matcher = time.monotonic(), build(*arguments, **options)
        threads.append(threading.current_thread())
        spans.append((start, time.monotonic()))
        return matcher

    monkeypatch.setattr(llguidance, "LLMatcher", timed)
    request = vocabulary.request({"json": {"properties": {f"key{index}": {} for index in range(1200)}}})
    future = vocabulary.guides.start(request)
    while not future.done():
        ticks.append(time.monotonic())
        time.sleep(0.001)
    assert sum(spans[0][0] < tick < spans[0][1] for tick in ticks) > 5
    for cache_namespace in (b"", b"another"):
        vocabulary.guides.start(replace(request, cache_namespace=cache_namespace)).result()
    assert len(threads) == 2 and threading.current_thread() not in threads


def test_a_guided_request_crosses_the_channel(vocabulary):
    request = vocabulary.request({"json": PERSON}, vocabulary.thinking(True, 7))
    assert decode_command(msgspec.msgpack.encode(Submit([request], 0.0, {}))).requests == [request]


def test_a_json_string_takes_the_escapes_that_json_loads_takes_in_any_tokens(tmp_path):
    pieces = ['"', "\\", "/", "a", "\\/", "\\\\", "\\\\/", "/\\", '\\/"', '"\\/', "u00fc", "u002f", "</s>"]
    tokenizer = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, unk_token="</s>"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    end = len(pieces) - 1
    guides = StructuredOutputManager(tmp_path, read_vocabulary(tmp_path, len(pieces)).token_bytes, [end])
    request = Request("id", (1,), Sampling(), Stopping(9), grammar=grammar_for({"json": {"type": "string"}}).lark)
    guide = guides.start(request).result()
    for middle in itertools.product(range(end), repeat=3):
        tokens = [0, *middle, 0, end]
        text = "".join(pieces[token] for token in tokens[:-1])
        try:
            json.loads(text)
            is_valid = True
        except ValueError:
            is_valid = False
        assert (len(guide.permitted(tokens, range(-1, 5))) == 6) == is_valid, text


def test_a_reply_whose_first_space_is_lost_resumes_under_its_grammar(tmp_path):
    vocabulary = read_vocabulary(tmp_path, save_sentencepiece(tmp_path))
    yes, no = (vocabulary.token_bytes.index(text) for text in (b" yes", b" no"))
    guides = StructuredOutputManager(tmp_path, vocabulary.token_bytes, [1])
    spelling = Spelling(strips_first_space=True)
    request = Request("id", (1,), Sampling(), Stopping(9), grammar='start: ("yes" | "no") /( no)+/', spelling=spelling)
    for reply in ((), (yes,), (yes, no)):
        guide = guides.start(replace(request, reply=reply)).result()
        assert guide.permitted([yes, no], [ROOT, ROOT]) == ([1] if reply else [0, 1])
    assert guides.start(replace(request, spelling=Spelling())).result().permitted([yes], [ROOT]) == []


def test_forced_text_gets_no_space_from_a_sentencepiece_tokenizer(tmp_path):
    pieces = ["</s>", "▁", "y", "e", "s", "ye", "yes", "▁yes", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("y", "e"), ("ye", "s"), ("▁", "yes")]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    guides = StructuredOutputManager(tmp_path, read_vocabulary(tmp_path, len(pieces)).token_bytes, [0])
    request = Request("id", (1,), Sampling(), Stopping(9), grammar='start: "yes yesé"')
    forced = guides.start(request).result().steer(DraftTree(), 9, 9, min_prob=1).tokens
    assert [pieces[token] for token in forced] == ["yes", "▁yes", "<0xC3>", "<0xA9>"]
