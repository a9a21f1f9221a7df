"""Each SDK, with its default settings, runs two tools and then gets a typed result."""

import asyncio
import json

import anthropic
import openai
import pydantic
import pytest

from tests.scripted import call, in_turn
from tests.serve_app.agents.conftest import KEYS

QUESTION = "How warm is it where Ada lives?"
CALLS = ["<think>First her city.</think>" + call("city_of", person="Ada"), call("degrees_in", city="Oslo")]
ANSWER = '{"city": "Oslo", "degrees": 7}'


class Report(pydantic.BaseModel):
    city: str
    degrees: int


REPORT = Report(city="Oslo", degrees=7)


def city_of(person: str) -> str:
    """Where a person lives."""
    return {"Ada": "Oslo"}[person]


def degrees_in(city: str) -> str:
    """The temperature there."""
    return {"Oslo": "7 degrees"}[city]


FUNCTIONS = {"city_of": city_of, "degrees_in": degrees_in}
MODELS = {
    "city_of": pydantic.create_model("A", person=(str, ...)),
    "degrees_in": pydantic.create_model("B", city=(str, ...)),
}
CHAT_TOOLS = [openai.pydantic_function_tool(model, name=name) for name, model in MODELS.items()]


@pytest.fixture(autouse=True)
def conversation(server, script, monkeypatch):
    for name, value in {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setenv(name.replace("BASE_URL", "API_KEY"), KEYS[0])
    script.text = in_turn(*CALLS, ANSWER)
    yield
    first, second, last = script.prompts
    assert second.startswith(first) and last.startswith(second)  # or the prefix cache would miss
    assert "[tool]Oslo[assistant]" in last and last.endswith("[tool]7 degrees[assistant]")


@pytest.mark.parametrize("stream", [False, True])
def test_openai_chat(stream):
    client, messages = openai.OpenAI(), [{"role": "user", "content": QUESTION}]
    request = {"model": "tiny", "messages": messages, "tools": CHAT_TOOLS, "response_format": Report}
    while True:
        if stream:
            with client.chat.completions.stream(**request) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = client.chat.completions.parse(**request).choices[0].message
        if not message.tool_calls:
            break
        [one] = message.tool_calls
        result = FUNCTIONS[one.function.name](**json.loads(one.function.arguments))
        messages += [message, {"role": "tool", "tool_call_id": one.id, "content": result}]
    assert message.parsed == REPORT


@pytest.mark.parametrize("stream", [False, True])
def test_openai_responses_from_the_store(script, stream):
    client, turn = openai.OpenAI(), {"input": QUESTION}
    while True:
        request = {"model": "tiny", "tools": CHAT_TOOLS, "text_format": Report, **turn}
        if stream:
            with client.responses.stream(**request) as events:
                response = events.get_final_response()
        else:
            response = client.responses.parse(**request)
        if (one := response.output[-1]).type != "function_call":
            break
        result = {"call_id": one.call_id, "output": FUNCTIONS[one.name](**json.loads(one.arguments))}
        turn = {"previous_response_id": response.id, "input": [{"type": "function_call_output", **result}]}
    assert response.output_parsed == REPORT and "<think>First her city.</think>" in script.prompt


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner(script, stream):
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="tiny",
        max_tokens=4096,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(city_of), anthropic.beta_tool(degrees_in)],
        output_format=Report,
        stream=stream,
    )
    assert runner.until_done().parsed_output == REPORT and "<think>First her city.</think>" in script.prompt


@pytest.mark.parametrize("stream", [False, True])
def test_openai_agents(stream):
    import agents

    tools = [agents.function_tool(city_of), agents.function_tool(degrees_in)]
    agent = agents.Agent("helper", instructions="Be brief.", model="tiny", tools=tools, output_type=Report)

    async def run():
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=openai.AsyncOpenAI()))
        if not stream:
            return await agents.Runner.run(agent, QUESTION, run_config=config)
        result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        assert [event async for event in result.stream_events()]
        return result

    assert asyncio.run(run()).final_output == REPORT


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(script, provider):
    import pydantic_ai

    script.text = in_turn(*CALLS, call("final_result", **REPORT.model_dump()))
    agent = pydantic_ai.Agent(f"{provider}:org/tiny", tools=[city_of, degrees_in], output_type=Report)
    assert asyncio.run(agent.run(QUESTION)).output == REPORT


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm(server, provider):
    import litellm

    messages = [{"role": "user", "content": QUESTION}]
    request = {"model": f"{provider}/org/tiny", "api_base": f"{server.url}/v1", "api_key": KEYS[0], "tools": CHAT_TOOLS}
    while (
        message := litellm.completion(messages=messages, response_format=Report, **request).choices[0].message
    ).tool_calls:
        [one] = message.tool_calls
        result = FUNCTIONS[one.function.name](**json.loads(one.function.arguments))
        messages += [message, {"role": "tool", "tool_call_id": one.id, "content": result}]
    assert Report.model_validate_json(message.content) == REPORT
