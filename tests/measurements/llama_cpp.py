"""Serves one GGUF file from Outrider and from llama.cpp, which take turns. Ray is paused while it is not Outrider's."""

import argparse
import asyncio
import contextlib
import math
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import psutil
from tokenizers import Tokenizer

from outrider import LLM, SamplingParams
from outrider.benchmarks import report
from outrider.benchmarks.client import ChatClient
from outrider.benchmarks.engine_client import EngineClient
from outrider.benchmarks.load import Load, Target, run_load, take_turn
from outrider.benchmarks.workloads import prompt_of
from outrider.serve_app.cli.bench.load import plan_rounds
from outrider.serve_app.offline.engine import OfflineEngine
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.core.config import EngineConfig
from tests.servers import Server, real_server, wait_until

OURS = ("Outrider", "speculation off")
WINDOW = 512
LONG_TOKENS = 8000
AGENT_REPLY_TOKENS = 256


def flags_of(mode):
    """`simple-3-5` drafts 5 tokens after a match of 3, and `mod-2-4` likewise."""
    if mode in ("plain", "flash"):  # on a CPU, flash attention speeds its prefill up and slows its decoding
        return ["-fa", "on" if mode == "flash" else "off"]
    kind, match, drafts = mode.split("-")
    if kind == "simple":
        sizes = ["--spec-ngram-simple-size-n", match, "--spec-ngram-simple-size-m", drafts]
    else:
        sizes = ["--spec-ngram-mod-n-match", match, "--spec-ngram-mod-n-max", drafts, "--spec-ngram-mod-n-min", "1"]
    return ["-fa", "off", "--spec-type", f"ngram-{kind}", *sizes]


def common_flags(options):
    return ["-m", options.model, "-t", str(psutil.cpu_count(logical=False))]


@contextlib.contextmanager
def llama_server(options, mode, streams):
    server = Server()
    command = [options.llama_bin / "llama-server", *common_flags(options), *flags_of(mode), "--cache-ram", "0"]
    command += [
        "--host",
        "127.0.0.1",
        "--port",
        str(server.port),
        "-np",
        str(streams),
        "-c",
        str(max(8192, 512 * streams)),
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(server.answers, 120, 0.2)
            yield server.url
        finally:
            process.terminate()


@contextlib.contextmanager
def paused(process):
    family = [process, *process.children(recursive=True)]
    try:
        for member in family:
            member.suspend()
        yield
    finally:
        for member in reversed(family):
            member.resume()


def in_process(model):
    offline = OfflineEngine(EngineConfig(model=model), None)

    def request_for(body):
        params = {name: value for name, value in body.items() if name != "messages"}
        return offline.prepare_chat(body["messages"], SamplingParams(**params))[0]

    return EngineClient(model, offline.engine, request_for)


def tokenizer_of(model):
    return Tokenizer.from_file(str(Checkpoint(EngineConfig(model=model)).tokenizer_folder / "tokenizer.json"))


def long_prompts(options, count):
    """The summaries' articles, joined and cut to length. No two prompts share any text."""
    [(_, _, summaries)] = plan_rounds(options.dataset, "summary", None, "1", None, None)
    tokenizer = tokenizer_of(options.model)
    articles = [prompt.messages[-1]["content"].removeprefix("Summarize: ") for prompt in summaries]
    tokens = tokenizer.encode("\n\n".join(articles)).ids
    assert len(tokens) >= count * LONG_TOKENS, "the dataset has too few articles"
    texts = [tokenizer.decode(tokens[index * LONG_TOKENS :][:LONG_TOKENS]) for index in range(count)]
    return [prompt_of(f"{text}\n\nSummarize each of those articles.", "long") for text in texts]


def plan_round(options, workload, streams, count):
    if workload == "long":
        return Load(concurrency=int(streams)), long_prompts(options, count)
    [(_, load, prompts)] = plan_rounds(options.dataset, workload, count, streams, None, None)
    return load, prompts


def show(results, rate, field):
    """With the first one's ratio to each other one."""
    for result in results:
        line = f"  {result.target:16} {getattr(result, field):7.1f} {rate} tokens/s"
        if ratio := result.first_target_over_this.get(rate):
            line += f", {results[0].target} over it {ratio.value:.2f}"
            line += " ({:.2f}-{:.2f})".format(*ratio.interval) if ratio.interval else ""
        steps = f", {result.tokens_per_step:.2f} a step" if result.tokens_per_step else ""
        print(line + steps + (f", {result.failed} FAILED: {result.first_error}" if result.failed else ""), flush=True)


def compare_speeds(options, log):
    sampling = {"temperature": options.temperature, "top_k": 0, "top_p": 1, "min_p": 0}
    engines = [in_process(options.model)] if options.in_process else []
    with real_server(log, *(options.serve or [options.model])) as server:

        async def turn(run, prompts, load):
            with contextlib.nullcontext() if run.target.name in OURS else paused(server.process):
                return await take_turn(run, prompts, load)

        for round_ in options.rounds:
            workload, streams, count, *modes = round_.split(":")
            load, prompts = plan_round(options, workload, streams, int(count))
            body = sampling | {"max_tokens": AGENT_REPLY_TOKENS if workload == "agent" else options.max_tokens}
            plain = body | {"speculation": False}
            targets = [Target(OURS[0], ChatClient(server.url, None, None), body)]
            if streams == "1":
                targets += [Target(OURS[1], ChatClient(server.url, None, None), plain)]
                targets += [Target("in process, off", engine, plain) for engine in engines]
            with contextlib.ExitStack() as baselines:
                for mode in ("plain", *modes):
                    url = baselines.enter_context(llama_server(options, mode, int(streams)))
                    targets.append(
                        Target(mode, ChatClient(url, None, None), body | {"cache_prompt": workload == "agent"})
                    )
                runs = asyncio.run(run_load(targets, prompts, load, turn))
            print(f"{workload}: {count} prompts, {load}")
            if streams != "1":
                show(report.summarise(workload, load, runs), "output", "output_tokens_per_s")
                continue
            show(report.summarise(workload, load, runs), "decode", "decode_tokens_per_s")
            undrafted = [run for run in runs if run.target.name in (OURS[1], "in process, off", "plain", "flash")]
            show(report.summarise(workload, load, undrafted), "decode", "decode_tokens_per_s")
            show(report.summarise(workload, load, [runs[0], *runs[2:]]), "prefill", "prefill_tokens_per_s")
            show(report.summarise(workload, load, runs), "output", "output_tokens_per_s")


def compare_perplexity(options):
    """As llama.cpp does it: each window starts with no context, and its second half is scored."""
    command = [
        options.llama_bin / "llama-perplexity",
        *common_flags(options),
        "-fa",
        "off",
        "-f",
        options.text,
        "-c",
        str(WINDOW),
    ]
    done = subprocess.run([*command, "--chunks", str(options.windows)], capture_output=True, text=True, check=True)
    theirs = float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])
    llm = LLM(options.model, speculative_config={"method": "none"})
    tokens = tokenizer_of(options.model).encode(options.text.read_text()).ids
    logprobs = []
    for start in range(0, WINDOW * options.windows, WINDOW):
        window = tokens[start : start + WINDOW]
        [output] = llm.generate(window, SamplingParams(max_tokens=1, prompt_logprobs=0))
        logprobs += [token.logprob for token in output.prompt_logprobs[-(WINDOW // 2 - 1) :]]
    ours = math.exp(-sum(logprobs) / len(logprobs))
    print(f"perplexity: {ours:.3f}, llama.cpp {theirs:.3f}, ratio {ours / theirs:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "rounds", nargs="*", help="Each as WORKLOAD:STREAMS:PROMPTS[:MODE...], such as chat:1:8:mod-2-4."
    )
    parser.add_argument("--llama-bin", type=Path, required=True, help="The folder of llama.cpp's programs.")
    parser.add_argument("--dataset", type=Path, action="append")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--serve", type=shlex.split, help="What follows `outrider serve`. Default: the file.")
    parser.add_argument("--in-process", action="store_true", help="An engine in this process takes turns too.")
    parser.add_argument("--text", type=Path, help="Compare perplexities on this file.")
    parser.add_argument("--windows", type=int, default=4)
    arguments = parser.parse_args()
    if arguments.text:
        compare_perplexity(arguments)
    if arguments.rounds:
        with tempfile.TemporaryDirectory() as scratch:
            compare_speeds(arguments, Path(scratch, "log"))
