import fcntl
import json

import pytest

from outrider import SamplingParams
from outrider.serve_app.jobs.backlog import Answer, Backlog, Line
from outrider.serve_app.jobs.results_file import open_results, result_line
from outrider.workers.core.errors import CommandError

RECORDS = [{"prompt_logprobs": 0, "id": 1, "prompt": "é"}, {"prompt": "b", "loss": "mine"}, {"prompt": "c"}]
ANSWER = Answer({"outputs": [{"text": "\n", "finish_reason": "stop"}], "prompt_logprobs": [None]}, None)


def lines_of(records):
    numbered = enumerate(records, 1)
    return [Line(place=f"line {number}", record=record, params=SamplingParams()) for number, record in numbered]


WHOLE = "".join(result_line(line, ANSWER) + "\n" for line in lines_of(RECORDS)).encode()


def finish(path, records=RECORDS):
    lines = lines_of(records)
    with open_results(path, lines, resume=True, model="model") as results:
        for line in lines[results.kept :]:
            results.append(result_line(line, ANSWER))
    return results


@pytest.mark.parametrize("zeros", [b"", b"\0\0"])
def test_a_file_cut_at_any_byte_is_completed(tmp_path, zeros):
    for length in range(len(WHOLE) + 1):
        (tmp_path / "out").write_bytes(WHOLE[:length] + zeros)
        assert finish(tmp_path / "out").kept == WHOLE[:length].count(b"\n")
        assert (tmp_path / "out").read_bytes() == WHOLE


@pytest.mark.parametrize(
    ("content", "records", "reason"),
    [
        (WHOLE[:-9], [RECORDS[0], {"prompt": "B"}, RECORDS[2]], "line 2 has changed"),
        (WHOLE[:-9], RECORDS[1:], "line 1 has changed"),
        (WHOLE, [*RECORDS[:2], {"prompt": "c", "seed": 1}], "line 3 has changed"),
        (WHOLE, RECORDS[:2], "more than the input's 2"),
        (json.dumps(RECORDS[2]).encode(), RECORDS[2:], "not the start of an answer"),  # the input itself
        (b"my notes\n", RECORDS, "not one of `outrider generate`"),
    ],
)
def test_a_file_of_another_input_is_left_alone(tmp_path, content, records, reason):
    (tmp_path / "out").write_bytes(content)
    with pytest.raises(CommandError, match=reason):
        finish(tmp_path / "out", records)
    assert (tmp_path / "out").read_bytes() == content


def test_results_that_an_editor_on_windows_saved_are_kept(tmp_path):
    (tmp_path / "out").write_text(WHOLE.decode().replace("\n", "\n\n"), "utf-8-sig", newline="\r\n")
    assert finish(tmp_path / "out", [*RECORDS, {"prompt": "more"}]).kept == 3


def test_two_runs_do_not_write_one_file(tmp_path):
    with (tmp_path / "out").open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        with pytest.raises(CommandError, match="is still writing"):
            finish(tmp_path / "out")


def test_lines_that_are_given_back_go_first_and_answers_keep_their_order():
    written = []
    backlog = Backlog(lines_of(RECORDS), lambda line, _: written.append(line.place), lambda _: None)
    lost, kept = backlog.take(1), backlog.take(1)
    backlog.finish(dict.fromkeys(kept, ANSWER))
    backlog.give_back(lost)
    assert list(backlog.take(5)) == [0, 2] and not written
    backlog.finish({2: ANSWER, 0: ANSWER})
    assert written == ["line 1", "line 2", "line 3"] and backlog.is_done


def test_generate_resumes_to_what_one_run_writes(outrider, tiny_model, tmp_path):
    records = [{"prompt": "abc", "seed": seed, "n": 2, "max_tokens": 12 - seed} for seed in range(7)]
    source, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, records)))
    command = ["generate", tiny_model, "--input", source, "--output", results, "--resume", "--max-num-seqs", "2"]
    command += ["--max-num-batched-tokens", "16", "--kv-cache-tokens", "256"]
    assert outrider(*command)[0] == 0
    whole = results.read_text().splitlines(keepends=True)
    failed = whole[0].replace('"length"', '"timeout"').replace('"stop"', '"timeout"')
    results.write_text(failed + whole[1] + whole[2][:-20])
    code, _, errors = outrider(*command)
    assert results.read_text().splitlines(keepends=True) == [failed, *whole[1:]]
    assert code == 1 and all(part in errors for part in ("holds 2 of 7", "#] 7 of 7 done", "line 1: timeout"))
    assert "Loading" not in outrider(*command)[2]
