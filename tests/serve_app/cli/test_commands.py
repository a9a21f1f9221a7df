import json
import shlex
import socket
from operator import attrgetter

import pytest

from outrider import LLM, SamplingParams
from outrider.serve_app.cli import serve as serve_module
from outrider.serve_app.settings.options import SETTINGS, flag_of, read_options
from outrider.workers.core.errors import StartupError
from tests.servers import free_port


@pytest.fixture
def settings_of(outrider, monkeypatch):
    """What `outrider serve` makes of a command line."""

    def parse(*words):
        seen = []

        def stop_here(config):
            seen.append(config)
            raise StartupError

        monkeypatch.setattr(serve_module, "_check_port", lambda *_: None)
        monkeypatch.setattr(serve_module, "fetch_model", stop_here)
        _, _, errors = outrider("serve", *words)
        assert seen, errors
        return seen[0]

    return parse


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["serve"], "no model is given"),
        (["serve", "/no/such/folder", "--port", free_port()], "neither a folder nor a hub id"),
        (["serve", "m", "--max-model-length", "9"], "did you mean --max-model-len?"),
        (["serve", "m", "--port", "http"], "--port: Input should be a valid integer"),
        (["serve", "m", "--block-size", "24"], "a power of two"),
        (["serve", "m", "--api-key", ""], "must not be empty"),
        (["serve", "m", "--speculative-config", "{"], "not valid JSON"),
        (["serve", "m", "--speculative-config", '{"method": "medusa"}'], "should be 'auto', 'none', 'ngram'"),
        (["serve", "m", "--speculative-config", '{"method": "eagle"}'], "needs speculative_config.model"),
        (
            ["serve", "m", "--speculative-config", '{"acceptance": "threshold"}'],
            "acceptance_threshold must be a number",
        ),
        (["serve", "m", "--speculative-config", '{"acceptance": "simulated", "simulated_length": 3}'], "bench engine"),
        (["serve", "m", "--speculative-config", '{"adaptiv": false}'], "did you mean speculative_config.adaptive?"),
        (["serve", "m", "--config", "/no/such.yaml"], "cannot read /no/such.yaml"),
        (["serve", "m", "--detach"], "--detach needs --ray-address"),
        (["serve", "m", "--ssl-keyfile", "key"], "go together"),
        (["serve", "m", "--ssl-keyfile", "/no", "--ssl-certfile", "/no", "--port", free_port()], "cannot use --ssl"),
        (["generate", "m"], "either --prompt or --input"),
        (["generate", "m", "--prompt", "x", "--top-p", "2"], "top_p: must be"),
        (["generate", "m", "--prompt", "x", "--resume"], "--resume needs --output"),
        (["generate", "m", "--prompt", "x", "-dp", "2"], "use --num-replicas"),
        (["chat", "--url", f"http://127.0.0.1:{free_port()}"], "no usable answer"),
        (["bench", "serve", "--concurrency", "0"], "--concurrency takes numbers"),
        (["bench", "serve", "--workload", "poems"], "no prompt belongs to the workload 'poems'"),
        (["bench", "serve", "--concurrency", "16", "--num-prompts", "4"], "at least the highest --concurrency"),
        (["bench", "cluster", "m", "--output", "a.html"], "names the JSON file"),
        (["bench", "cluster", "m", "--output", "a", "--layout", "tp2"], "--layout takes name=value"),
        (["bench", "cluster", "m", "--output", "a", "--layout", "port=1"], "cannot have its own --port"),
        (["bench", "cluster", "m", "--output", "a", "--layout", "num_replica=1"], "did you mean --num-replicas?"),
        (["bench", "serve", "--nothing"], "--nothing"),
    ],
)
def test_a_mistake_gives_one_line(outrider, words, reason):
    code, output, errors = outrider(*words)
    assert code != 0 and output == ""
    [line] = errors.splitlines()
    assert line.startswith("error: ") and reason in line


def test_a_busy_port_is_found_before_the_model_is_looked_at(outrider):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        code, _, errors = outrider("serve", "/no/such/folder", "--port", busy.getsockname()[1])
    assert code == 1 and "Address already in use" in errors


def test_a_vllm_command_line_carries_over(settings_of):
    config = settings_of(
        *("--trust-remote-code", "some/model", "-tp", "1", "--max_model_len=1K", "--enable-prefix-caching"),
        *("--kv-cache-dtype", "auto", "--api-key", "a", "b", "--no-enforce-eager", "--dtype", "half"),
        *("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}'),
    )
    engine = config.engine
    assert (engine.model, engine.max_model_len, engine.dtype, config.api_key) == (
        "some/model",
        1024,
        "half",
        ("a", "b"),
    )
    assert engine.speculative_config.num_speculative_tokens == 4
    assert sorted(notice.split()[0] for notice in config.notices) == [
        "--trust-remote-code",
        "speculative_config.prompt_lookup_max",
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "--host 0.0.0.0 --port 8080 --dtype auto --api-key abc --max-model-len 8192 --gpu-memory-utilization 0.95",
            {"host": "0.0.0.0", "port": 8080, "engine.max_model_len": 8192, "engine.gpu_memory_utilization": 0.95},
        ),
        (
            "--tensor-parallel-size 4 --enable-chunked-prefill --max-num-seqs 256 --max-num-batched-tokens 16384 "
            "--disable-log-requests --distributed-executor-backend ray --served-model-name llama",
            {"engine.tensor_parallel_size": 4, "engine.max_num_batched_tokens": 16384, "model_names": ("llama",)},
        ),
        (
            "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 --enable-expert-parallel "
            "--data-parallel-size 2 --trust-remote-code",
            {"tool_call_parser": "hermes", "reasoning_parser": "qwen3", "engine.data_parallel_size": 2},
        ),
        (
            """--seed 42 -tp 2 --speculative_config '{"model": "some/head", "num_speculative_tokens": 3, """
            """"method": "eagle3", "draft_tensor_parallel_size": 1}' --no-enable-prefix-caching""",
            {"engine.speculative_config.model": "some/head", "engine.enable_prefix_caching": False},
        ),
        (
            """--quantization fp8 --enable-lora --max-loras 4 --max-lora-rank 64 --swap-space 16 --enforce-eager """
            """--limit-mm-per-prompt '{"image": 2}' --download-dir /models""",
            {"engine.quantization": "fp8", "engine.max_lora_rank": 64, "engine.enforce_eager": True},
        ),
        (
            """--speculative-config.method ngram --speculative-config.num_speculative_tokens=3 --hf-overrides.a.b 1 """
            """--default-chat-template-kwargs '{"enable_thinking": false}' --attention-backend FLASHINFER """
            """--config-format mistral --load-format mistral --tool-call-parser mistral""",
            {
                "engine.speculative_config.method": "ngram",
                "engine.speculative_config.num_speculative_tokens": 3,
                "engine.hf_overrides": {"a": {"b": 1}},
                "default_chat_template_kwargs": {"enable_thinking": False},
            },
        ),
    ],
    ids=["one GPU", "throughput", "agents", "EAGLE-3", "adapters", "dotted"],
)
def test_typical_vllm_command_lines(settings_of, line, expected):
    config = settings_of("some/model", *shlex.split(line))
    assert {name: attrgetter(name)(config) for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "expected", "noticed"),
    [
        (
            "-m model.gguf -c 4096 -ngl 99 --port 8080 -t 2 -np 4 -a mine --jinja -fa on --no-mmap",
            {"engine.model": "model.gguf", "engine.max_model_len": 4096, "engine.device": "auto", "port": 8080}
            | {"engine.cpu_threads": 2, "engine.max_num_seqs": 4, "model_names": ("mine",)},
            ["-ngl", "--jinja", "-fa"],
        ),
        (
            "-hf org/repo:Q4_K_M -c 0 -ngl 0 -t -1 -n -1",
            {"engine.model": "org/repo:Q4_K_M", "engine.max_model_len": None, "engine.device": "cpu"},
            [],
        ),
        ("--ctx-size=512 --n-gpu-layers -1 --model m.gguf", {"engine.max_model_len": 512}, ["--n-gpu-layers"]),
    ],
)
def test_typical_llama_cpp_command_lines(settings_of, line, expected, noticed):
    config = settings_of(*line.split())
    assert {name: attrgetter(name)(config) for name in expected} == expected
    assert [notice.split()[0] for notice in config.notices] == noticed


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-c many", "error: -c: Input should be a valid integer"),
        ("-c 1", "error: -c (--max-model-len) must be a whole number from 2"),
        ("-c", "error: -c needs a value"),
        ("-md small.gguf", "error: -md is not supported: use --speculative-config.model"),
        ("-xyz 3", "error: -xyz is unknown"),
        ("--log-level loud", "error: --log-level: Input should be 'debug'"),
    ],
)
def test_a_flag_is_quoted_as_it_was_typed(outrider, flags, words):
    assert outrider("serve", "-m", "model.gguf", *flags.split())[2].startswith(words)


def test_help_shows_every_setting_once_in_a_group_and_names_its_value(outrider):
    shown = outrider("serve", "--help")[1]
    assert {name: shown.count(f"\n  {flag_of(name)} ") for name in SETTINGS} == dict.fromkeys(SETTINGS, 1)
    assert "VALUE" not in shown and "--api-key KEY..." in shown and "--device {auto,cpu,cuda}" in shown
    assert shown.index("Network and keys:") < shown.index("--port PORT") < shown.index("Chat and tools:")


def test_short_flags_are_keys_of_a_config_file_too(settings_of, tmp_path):
    (tmp_path / "serve.yaml").write_text("tp: 2\ndp: 3\nep: true\nq: int8\nno-enable-prefix-caching: true")
    engine = settings_of("m", "--config", tmp_path / "serve.yaml", "--data-parallel-size", "4").engine
    assert (engine.tensor_parallel_size, engine.data_parallel_size) == (2, 4)
    assert engine.enable_expert_parallel and engine.quantization == "int8" and not engine.enable_prefix_caching


def test_all_refusals_come_in_one_message(outrider):
    _, _, errors = outrider("serve", "m", "-pp", "4", "--colour")
    [line] = errors.splitlines()
    assert all(flag in line for flag in ("-pp is not supported", "--colour"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_config_file_under_the_command_line(settings_of, tmp_path, monkeypatch, encoding):
    lines = ["version: 1", "model: a/b", "port: 9001", "max-num-seqs: 5", "enable_prefix_caching: false"]
    lines += ["served-model-name: 0123", "speculative_config:", "  remember-replies: false"]
    (tmp_path / "serve.yaml").write_text("\r\n".join(lines), encoding)
    monkeypatch.setenv("OUTRIDER_API_KEY", "secret")
    config = settings_of("--config", tmp_path / "serve.yaml", "--port", "9002")
    assert (config.port, config.api_key, config.model_names) == (9002, ("secret",), ("0123",))
    assert (config.engine.model, config.engine.max_num_seqs, config.engine.enable_prefix_caching) == ("a/b", 5, False)
    assert config.engine.speculative_config.remember_replies is False
    with pytest.raises(StartupError, match="has version 2"):
        read_options({"version": 2, "model": "a/b"})


@pytest.mark.parametrize("line", ["api-key:", "api-key: []", "admin-key:", "api-key: |\n  secret\n"])
def test_a_key_that_could_never_work_does_not_leave_the_server_open(outrider, tmp_path, line):
    (tmp_path / "serve.yaml").write_text(line)
    code, _, errors = outrider("serve", "m", "--config", tmp_path / "serve.yaml")
    assert code == 1 and "empty" in errors


def test_generate_takes_biases_and_gives_scores(outrider, tiny_model, tmp_path):
    record = {"prompt": "abc", "max_tokens": 2, "logit_bias": {"64": 100}, "logprobs": 0, "return_loss": True}
    (tmp_path / "in.jsonl").write_text(json.dumps(record | {"prompt_logprobs": 1, "return_logits": [1, 2]}))
    line = json.loads(outrider("generate", tiny_model, "--input", tmp_path / "in.jsonl")[1])
    [output] = line["outputs"]
    assert (output["text"], len(line["logits"])) == ("aa", 2)
    assert output["cumulative_logprob"] == sum(one["logprob"] for one in output["logprobs"])
    assert line["loss"]["per_token"] == [-one["logprob"] for one in line["prompt_logprobs"][1:]]


def usage_of(result):
    prompt, reply = len(result.prompt_token_ids), len(result.outputs[0].token_ids)
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}


def test_generate_from_a_prompt_and_from_a_file(outrider, tiny_model, tmp_path):
    records = [{"id": 7, "prompt": "abc"}, {"messages": [{"role": "user", "content": "é"}], "max_tokens": 3}]
    source, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records), "utf-8-sig")
    common = ["generate", tiny_model, "--seed", "1", "--max-tokens", "12", "--kv-cache-tokens", "256"]
    assert outrider(*common, "--input", source, "--output", results)[0] == 0

    llm, params = LLM(tiny_model, kv_cache_tokens=256), SamplingParams(seed=1, max_tokens=12)
    expected = llm.generate("abc", params) + llm.chat(records[1]["messages"], SamplingParams(seed=1, max_tokens=3))
    assert [json.loads(line) for line in results.read_text().splitlines()] == [
        record | {"outputs": [{"text": one.outputs[0].text, "finish_reason": "length"}], "usage": usage_of(one)}
        for record, one in zip(records, expected, strict=True)
    ]
    assert "exists" in outrider(*common, "--input", source, "--output", results)[2]
    code, printed, _ = outrider(*common, "--prompt", "abc")
    assert code == 0
    assert list(filter(str.isprintable, printed)) == list(filter(str.isprintable, expected[0].outputs[0].text))


def test_chat_wraps_prompts_and_leaves_conversations_as_they_are(outrider, tiny_model, tmp_path):
    records = [{"prompt": "hi"}, {"messages": [{"role": "user", "content": "hi"}]}, {"prompt": ""}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = ["--chat", "--temperature", "0", "--max-tokens", "12"]
    _, output, _ = outrider("generate", tiny_model, "--input", tmp_path / "in.jsonl", *flags)
    wrapped, conversation, empty = (json.loads(line)["outputs"] for line in output.splitlines())
    assert wrapped == conversation != empty


def test_the_engine_benchmark_labels_simulated_acceptance(outrider, tiny_model, tmp_path):
    speculation = {"model": str(tiny_model), "adaptive": False, "acceptance": "simulated", "simulated_length": 3}
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "one"}\n{"prompt": "two"}\n')
    flags = ["--speculative-config", json.dumps(speculation | {"method": "draft_model", "tree_width": 1})]
    flags += ["--load-format", "dummy", "--dataset", tmp_path / "prompts.jsonl", "--concurrency", "2"]
    flags += ["--max-tokens", "31", "--extra-body", '{"ignore_eos": true}', "--output", tmp_path / "out.json"]
    status, table, _ = outrider("bench", "engine", tiny_model, *flags, "--compare-speculation")
    simulated, off = json.loads((tmp_path / "out.json").read_text())["results"]
    assert status == 0 and "SIMULATED" in table and "SIMULATED" in simulated["target"]
    assert (simulated["tokens_per_step"], off["tokens_per_step"], off["output_tokens"]) == (31 / 11, 1, 4 * 31)
