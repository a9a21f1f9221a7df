"""A beam search that does not fit beside the requests that already run."""

import pytest

from outrider import SamplingParams
from tests.tiny import answers, engine_for, random_prompt, run


@pytest.mark.parametrize("beam_tokens", [4, 100], ids=["short search", "long search"])
def test_idle_beams_give_up_their_request_indices(tiny_model, beam_tokens):
    engine = engine_for(tiny_model, max_num_seqs=8, speculation={"method": "none"})
    jobs = {
        "stream": (random_prompt(5), SamplingParams(max_tokens=240, ignore_eos=True, seed=0)),
        "search": (random_prompt(20, 1), SamplingParams(max_tokens=beam_tokens, ignore_eos=True, num_beams=8)),
        "short": (random_prompt(5, 2), SamplingParams(max_tokens=10, ignore_eos=True, seed=0)),
    }
    names = {}
    replies = {}
    ended = []

    def step():
        for update in engine.step():
            update.merge_into(replies)
            if update.finish:
                ended.append(names[update.id])

    for name, job in jobs.items():
        [request] = engine.input_processor.requests(*job)
        names[request.id] = name
        engine.add(request)
        for _ in range(3):
            step()
    while engine.has_work:
        step()

    assert ended == (["search", "short", "stream"] if beam_tokens == 4 else ["short", "search", "stream"])
    assert answers(map(replies.get, names)) == answers(run(engine, job)[0] for job in jobs.values())
