import fcntl
import itertools
import json
import signal

import pytest

from outrider.serve_app.jobs.backlog import Answer, Backlog
from outrider.serve_app.jobs.batch_worker import BatchWorker
from outrider.serve_app.jobs.records import Record
from outrider.serve_app.jobs.result_lines import batch_answer, plain_answer, refusal
from outrider.serve_app.jobs.results_file import open_results
from outrider.workers.core.errors import CommandError

RECORDS = [{"prompt_logprobs": 0, "id": 1, "prompt": "é"}, {"prompt": "b", "loss": "mine", "usage": 1}, {"prompt": "c"}]
BATCH = [{"custom_id": name, "url": "/v1/completions", "body": {"prompt": name}} for name in "ab"]


def lines_of(records):
    return [Record(f"line {number}", record) for number, record in enumerate(records, 1)]


def result_line(record):
    if "body" in record.fields:
        return batch_answer(record, 200, "req_1", {"choices": []}).result
    if not record.fields:
        return refusal(record, "not JSON", in_batch_file=record.place == "line 2").result
    return plain_answer(
        record, {"outputs": [{"text": "\n", "finish_reason": "stop"}], "prompt_logprobs": [None]}
    ).result


def whole_output(records):
    return "".join(result_line(record) + "\n" for record in lines_of(records)).encode()


WHOLE = whole_output(RECORDS)


def finish(path, records=RECORDS):
    lines = lines_of(records)
    with open_results(path, lines, resume=True, model="model") as results:
        for line in lines[results.kept.num_lines :]:
            results.append(result_line(line))
    return results.kept.num_lines


@pytest.mark.parametrize("records", [RECORDS, [BATCH[0], {}, {}]], ids=["plain", "batch and broken"])
@pytest.mark.parametrize("zeros", [b"", b"\0\0"])
def test_a_file_cut_at_any_byte_is_completed(tmp_path, records, zeros):
    whole = whole_output(records)
    for length in range(len(whole) + 1):
        (tmp_path / "out").write_bytes(whole[:length] + zeros)
        assert finish(tmp_path / "out", records) == whole[:length].count(b"\n")
        assert (tmp_path / "out").read_bytes() == whole


@pytest.mark.parametrize(
    ("content", "records", "reason"),
    [
        (WHOLE[:-9], [RECORDS[0], {"prompt": "B"}, RECORDS[2]], "line 2 has changed"),
        (WHOLE[:-9], RECORDS[1:], "line 1 has changed"),
        (WHOLE, [*RECORDS[:2], {"prompt": "c", "seed": 1}], "line 3 has changed"),
        (WHOLE, RECORDS[:2], "more than the input's 2"),
        (json.dumps(RECORDS[2]).encode(), RECORDS[2:], "not the start of an answer"),  # the input itself
        (whole_output(BATCH), [BATCH[0], BATCH[1] | {"body": {"prompt": "other"}}], "line 2 has changed"),
        (json.dumps(BATCH[0]).encode() + b"\n", BATCH, "not one of `outrider generate`"),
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
    assert finish(tmp_path / "out", [*RECORDS, {"prompt": "more"}]) == 3


def test_two_runs_do_not_write_one_file(tmp_path):
    with (tmp_path / "out").open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        with pytest.raises(CommandError, match="is still writing"):
            finish(tmp_path / "out")


def test_lines_that_are_given_back_go_first_and_answers_keep_their_order():
    written = []
    backlog = Backlog(lines_of(RECORDS), 3, lambda answer: written.append(answer.result), lambda _: None)
    lost, kept = backlog.take(1), backlog.take(1)
    backlog.finish(dict.fromkeys(kept, Answer(result="b")))
    backlog.give_back(lost)
    assert list(backlog.take(5)) == [0, 2] and not written
    backlog.finish({2: Answer(result="c"), 0: Answer(result="a")})
    assert written == ["a", "b", "c"] and backlog.is_done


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


def test_lines_are_read_only_as_they_are_needed():
    records = (Record(f"line {number}") for number in itertools.count())
    backlog = Backlog(records, 10**9, print, print)
    assert len(backlog.take(5)) == 5 and next(records).place == "line 6"
    assert len(backlog.take(10**6)) < 10**5  # the first is still unanswered


def test_ctrl_c_says_how_to_resume(outrider, tiny_model, tmp_path, monkeypatch):
    source, results, turn = tmp_path / "in.jsonl", tmp_path / "out.jsonl", BatchWorker.turn
    lines = [BATCH[0] | {"custom_id": str(number)} for number in range(9)]
    source.write_text("\n".join(map(json.dumps, lines)))
    command = ["generate", tiny_model, "--input", source, "--output", results, "--max-num-seqs", 1]
    command += ["--max-num-batched-tokens", 16, "--kv-cache-tokens", 256]

    def interrupted_turn(worker, new):
        if results.stat().st_size:
            monkeypatch.setattr(worker.engine, "step", lambda: signal.default_int_handler(signal.SIGINT, None))
        return turn(worker, new)

    with monkeypatch.context() as patch:
        patch.setattr(BatchWorker, "turn", interrupted_turn)
        code, _, said = outrider(*command)
    written = len(results.read_text().splitlines())
    assert code == 130 and f"stopped after {written} of 9 lines; the same command with --resume" in said
    assert outrider(*command, "--resume")[0] == 0
    assert [json.loads(line)["custom_id"] for line in results.read_text().splitlines()] == list("012345678")
