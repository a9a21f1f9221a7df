import random
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.workers.core.draft_tree import ROOT, DraftSource
from outrider.workers.core.request import Request, Sampling, Stopping
from outrider.workers.spec_decode.lookup.ngrams import CONTEXT, NgramIndex, context_keys
from outrider.workers.spec_decode.lookup.output_memory import OutputMemory
from outrider.workers.spec_decode.lookup.proposer import LookupProposer

MIN_PROBS = [0.01] * 8


def request(prompt, name="r", **fields):
    return Request(name, tuple(prompt), Sampling(), Stopping(10**6), **fields)


def replay(proposer, one, reply):
    """Verify the proposer's trees against a known reply. Returns each tree with its accepted nodes."""
    tokens, steps = list(one.prompt), []
    while (done := len(tokens) - len(one.prompt)) < len(reply):
        tree, path = proposer.propose(one, tokens, MIN_PROBS, 63), [ROOT]
        children = {edge: node for node, edge in enumerate(zip(tree.parents, tree.tokens, strict=True))}
        for token in reply[done:]:
            tokens.append(token)
            if (path[-1], token) not in children:
                break
            path.append(children[path[-1], token])
        steps.append((tree, path[1:]))
    proposer.observe(one, tokens)
    return steps


@given(st.lists(st.integers(0, 2), min_size=1, max_size=80))
def test_matches_agree_with_a_search_of_the_text(text):
    index, context = NgramIndex(text), tuple(text[-CONTEXT:])
    for position in range(len(text)):
        index.add(position)
    matches = index.matches(context, context_keys(context))
    assert (matches[-1][0] > 0) == (text[-1] in text[:-1])
    for length, successors in matches:
        suffix = text[len(text) - length :]
        followers = Counter(text[at] for at in range(length, len(text)) if text[at - length : at] == suffix)
        assert followers == ({successors: 1} if isinstance(successors, int) else successors.counts)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=200), st.integers(1, 63), st.integers(1, 6))
def test_trees_keep_to_their_limits_and_their_order(prompt, nodes, max_depth):
    min_probs = [0.001 * node for node in range(nodes)]
    tree = LookupProposer().propose(request(prompt), prompt, min_probs, max_depth)
    assert len(tree) <= nodes
    assert all(path_prob >= floor for path_prob, floor in zip(tree.path_probs, min_probs, strict=False))
    assert tree.path_probs == sorted(tree.path_probs, reverse=True)
    assert all(parent < node for node, parent in enumerate(tree.parents))
    assert all(mask.bit_count() <= max_depth for mask in tree.ancestor_masks())
    assert len(set(zip(tree.parents, tree.tokens, strict=True))) == len(tree)


def test_branches_are_scored_by_their_counts():
    prompt = [1, 2, 7, 50, 1, 2, 8, 51, 1, 2, 7, 52, 1, 2, 7, 53, 1, 2]
    tree = LookupProposer().propose(request(prompt), prompt, MIN_PROBS, 1)
    assert tree.tokens[0] == 7 and set(tree.parents) == {ROOT}
    assert tree.path_probs[0] >= 3 * tree.path_probs[tree.tokens.index(8)]


@pytest.mark.parametrize("copying", [0.5, 0.7, 0.95])
def test_survivals_become_calibrated(copying):
    rng, reply, source = random.Random(0), list(range(100)), 0
    for fresh in range(100, 6000):  # runs copied from the opening, between tokens that never come again
        source = source + 1 if rng.random() < copying else rng.randrange(100)
        reply.append(source % 100 if rng.random() < copying else fresh)
    steps = replay(LookupProposer(), request([0]), reply)[500:]
    expected, accepted = sum(sum(tree.path_probs) for tree, _ in steps), sum(len(path) for _, path in steps)
    assert 0.85 < expected / accepted < 1.15


def test_earlier_replies_help_only_their_own_namespace():
    reply = list(range(100, 160))

    def steps_after_one_reply(first=None, **fields):
        proposer = LookupProposer()
        replay(proposer, request([1, 2], cache_namespace=b"a", **first or {}), reply)
        return len(replay(proposer, request([3, 2], **fields), reply))

    assert steps_after_one_reply(cache_namespace=b"a") < 12
    assert steps_after_one_reply(cache_namespace=b"b") == 60
    assert steps_after_one_reply(remembers_replies=False, cache_namespace=b"a") == 60
    assert steps_after_one_reply(first={"remembers_replies": False}, cache_namespace=b"a") == 60
    assert steps_after_one_reply(first={"max_drafts": 0}, cache_namespace=b"a") == 60


def test_a_prediction_is_found_again_after_each_kind_of_edit():
    header = [5, 6, 7]  # the same opening on every line, so only the cursor knows which line comes next
    lines = [[*header, *range(100 + 10 * line, 107 + 10 * line)] for line in range(12)]
    prediction = [token for line in lines for token in line]
    reply = [*prediction[:25], 900, *prediction[26:50], 901, 902, 903, *prediction[50:75], *prediction[95:]]
    steps = replay(LookupProposer(), request([1], prediction=tuple(prediction)), reply)
    predicted = sum(tree.sources[node] is DraftSource.PREDICTION for tree, path in steps for node in path)
    assert len(steps) < 26
    assert predicted >= len(reply) - 26


def test_remembered_replies_stay_within_their_memory():
    memory, rng = OutputMemory(max_entries=2000), random.Random(0)
    for number in range(600):
        cache_namespace = b"busy" if number % 2 else str(number).encode()
        memory.remember(cache_namespace, rng.choices(range(1000), k=60) if number % 3 else [1] * 60, 5)
        memory.catch_up(37)
        memory.catch_up(37)
    spaces = [b"busy", *(str(number).encode() for number in range(600))]
    indexes = [index for cache_namespace in spaces for index in memory.indexes(cache_namespace)]
    assert 500 < sum(map(len, indexes)) < 2200
    assert sum(len(index.text) for index in indexes) < 4 * 2200
    assert memory.indexes(b"busy") and memory.indexes(b"598") and not memory.indexes(b"0")


def test_the_work_of_a_step_does_not_grow_with_the_context():
    def lines_run(length):
        rng, proposer, counts = random.Random(0), LookupProposer(), []
        tokens = rng.choices(range(6), k=length)
        one = request(tokens, prediction=tuple(tokens))

        def trace(*_):
            counts[-1] += 1
            return trace

        for step in range(80):
            tokens.append(rng.randrange(6))
            counts.append(0)
            sys.settrace(trace if step in (0, *range(60, 80)) else None)
            try:
                proposer.propose(one, tokens, MIN_PROBS, 63)
            finally:
                sys.settrace(None)
        return counts[0], sum(counts[60:])

    (short_first, short_later), (long_first, long_later) = lines_run(2000), lines_run(50_000)
    assert long_first < 1.5 * short_first
    assert long_later < 2 * short_later


def test_the_end_of_a_long_prompt_is_drafted_from_at_once():
    file = list(range(100, 140))
    prompt = [*random.Random(0).choices(range(50), k=30_000), *file, 1, 2, 3, *file[:4]]
    assert LookupProposer().propose(request(prompt), prompt, MIN_PROBS, 63).tokens[:2] == file[4:6]
