"""Replies made of a format's own pieces in any order, cut at every place, and repeated to a great length."""

import json
import random
import re

import pytest

from outrider.serve_app.text import harmony
from outrider.serve_app.text.reasoning import REASONING_PARSERS, splitter_for
from outrider.serve_app.text.tools.parsers import TOOL_CALL_PARSERS
from outrider.serve_app.text.tools.splitter import CallSplitter
from outrider.workers.core.request import Thinking
from tests.fuzz.damage import SCALE, quickly
from tests.serve_app.text.test_splitters import ARGUMENTS, TOOLS, cuts, feed, split

FORMATS = {parser: name for name, parser in TOOL_CALL_PARSERS.items()}.values()
STRAYS = [*" \n<>\"'\\é[]{}(),=-*", "1e999", "9" * 50, "\\ud800", "null", "\0"]
LONG = 30_000  # characters, of a reply that loops


def pieces_of(parser):
    text = parser.write([("weather", ARGUMENTS), ("time", {})])
    return [piece for piece in re.split(r"(<[^<>]*>|\[[A-Z_]+\]|[][{}();,=])", text) if piece]


def read(parser, pieces):
    content, calls, is_broken = split(CallSplitter(parser, TOOLS, True), pieces)
    return content, None if is_broken else [(name, json.loads("".join(deltas))) for name, deltas in calls]


@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_call_is_read_the_same_at_every_split(name):
    parser = TOOL_CALL_PARSERS[name]
    for seed in range(3 * SCALE):
        rng, pieces = random.Random(seed), pieces_of(parser)
        for _ in range(rng.randint(1, 3)):
            pieces[rng.randrange(len(pieces))] = rng.choice(["", rng.choice(pieces), rng.choice(STRAYS)])
        text = "".join(pieces)
        content, calls = read(parser, [text])
        assert calls or content == text
        for parts in cuts(text):
            assert read(parser, parts) in ((content, calls), (content, None)), parts


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_that_loops_inside_a_call_is_read_quickly(name):
    parser = TOOL_CALL_PARSERS[name]
    pieces = pieces_of(parser)
    for seed in range(4 * SCALE):
        rng = random.Random(seed)
        start = rng.randrange(len(pieces))
        loop = rng.choice(["".join(pieces[start : start + rng.randint(1, 3)]), rng.choice(STRAYS)])
        text = "".join(pieces[:start]) + loop * (LONG // len(loop)) + "".join(pieces[start:])
        with quickly(f"{loop!r} after {''.join(pieces[:start])!r}"):
            content, calls = read(parser, [text[at : at + 8] for at in range(0, len(text), 8)])
        assert calls != [] or content == text


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "mistral", "openai_gptoss"])
@pytest.mark.parametrize("opened", [False, True])
def test_markers_in_any_order_are_read_the_same_at_every_split(name, opened):
    start, end = REASONING_PARSERS[name]
    thinking = Thinking(start, end, (1,), opened, None)
    pieces = [start.decode(), end.decode(), start.decode()[:3], end.decode()[:-1], "a", "é", " ", "\n"]
    if start == harmony.ANALYSIS.encode():
        pieces += [
            "<|start|>assistant",
            "<|channel|>",
            "final",
            "commentary",
            " to=functions.time",
            "<|message|>",
            "{}",
        ]
    for seed in range(20 * SCALE):
        text = "".join(random.Random(seed).choices(pieces, k=8))
        readings = {tuple(map("".join, feed(splitter_for(thinking), parts))) for parts in cuts(text)}
        assert len(readings) == 1, text
    for loop in pieces:
        with quickly(loop):
            list(feed(splitter_for(thinking), [loop] * (LONG // 8)))
