"""Every name that a release's users may have typed still exists. The file lists those of 0.1.0."""

import json
from dataclasses import fields
from pathlib import Path

import pytest
import typer

import outrider
from outrider.serve_app.cli.main import app
from tests.servers import bare_server

RELEASED = json.loads(Path(__file__).with_name("public_names.json").read_text())


def flags_of(command, path="outrider"):
    for parameter in command.params:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            if flag.startswith("-"):
                yield f"{path} {flag}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from flags_of(subcommand, f"{path} {name}")


def names_in_python(model):
    params = outrider.SamplingParams(max_tokens=1, logprobs=1)
    [result] = outrider.LLM(model, kv_cache_tokens=256, max_num_batched_tokens=8).generate("a", params)
    [output] = result.outputs
    holders = {"params": params, "result": result, "output": output, "metrics": output.metrics}
    return [f"{name}.{field.name}" for name, holder in holders.items() for field in fields(holder)]


def names_over_http(model):
    with bare_server(model, kv_cache_tokens=256, max_num_batched_tokens=8) as server:
        server.call("/v1/completions", {"prompt": "a", "max_tokens": 2})
        schema = server.call("/openapi.json")[1]
        metrics = server.call("/metrics")[1]
        status = server.status()
    names = [f"metric {line.split()[2]}" for line in metrics.splitlines() if line.startswith("# TYPE")]
    names += [f"status {key}" for key in status]
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            names.append(f"{method} {path}")
            if body := operation.get("requestBody"):
                model_name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                names += [f"{path} {field}" for field in schema["components"]["schemas"][model_name]["properties"]]
    return names


NAMES = {
    "flags": lambda model: list(flags_of(typer.main.get_command(app))),
    "python": names_in_python,
    "http": names_over_http,
}


@pytest.mark.parametrize("kind", NAMES)
def test_no_released_name_is_gone(tiny_model, kind):
    released = {f"{owner}{name}" for owner, names in RELEASED[kind].items() for name in names.split()}
    assert released and released - set(NAMES[kind](tiny_model)) == set()
