"""`outrider chat`: a terminal client for any OpenAI-style server."""

import asyncio
import sys
from typing import Annotated, Any

import typer

from ...benchmarks.client import ChatClient, ServerError
from ...workers.core.errors import CommandError
from ..console.terminal import printable, say
from ..settings.keys import KEY_VARIABLES

Url = Annotated[str, typer.Option("--url", "--base-url", help="The server, with or without /v1.")]
Model = Annotated[str | None, typer.Option(help="Default: the first that the server lists.")]


def _first_key(keys: str | None) -> str | None:
    """The variable may list several, for the server."""
    return next(iter((keys or "").split()), None)


ApiKey = Annotated[str | None, typer.Option(envvar=list(KEY_VARIABLES["api_key"]), callback=_first_key)]
DEFAULT_URL = "http://127.0.0.1:8000"


def chat(
    url: Url = DEFAULT_URL,
    model: Model = None,
    api_key: ApiKey = None,
    system_prompt: str | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
) -> None:
    """Chat with a running server. Ctrl-C stops a reply, and Ctrl-D leaves."""
    client = ChatClient(url, model, api_key)
    settings = {"temperature": temperature, "max_tokens": max_tokens}
    settings = {name: value for name, value in settings.items() if value is not None}
    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    try:
        say(f"Chatting with {asyncio.run(_model_of(client))}. Ctrl-C stops a reply, and Ctrl-D leaves.")
    except ServerError as error:
        raise CommandError(str(error)) from None
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if not line.strip():
            continue
        turn = {"role": "user", "content": line}
        pieces = list[str]()
        try:
            asyncio.run(_print_reply(client, {"messages": [*messages, turn], **settings}, pieces))
        except ServerError as error:
            if not sys.stdin.isatty():
                raise CommandError(str(error)) from None
            say(f"error: {error}")
        except KeyboardInterrupt:
            pass
        if pieces:
            print()
            messages += [turn, {"role": "assistant", "content": "".join(pieces)}]


async def _model_of(client: ChatClient) -> str | None:
    async with client:
        return client.model


async def _print_reply(client: ChatClient, body: dict[str, Any], pieces: list[str]) -> None:
    async with client:
        async for chunk in client.stream(body):
            pieces.append(chunk.text)
            print(printable(chunk.text), end="", flush=True)
