"""A model whose replies are written down, for clients whose prompts no tiny model could follow."""

import asyncio
import contextlib
import json

from outrider.serve_app.routing.output_queue import OutputQueue
from outrider.workers.checkpoint.vocabulary import read_vocabulary
from outrider.workers.core.outputs import Finish, RequestMetrics, RequestUpdate
from outrider.workers.structured_output.grammar_state import GrammarError
from outrider.workers.structured_output.manager import StructuredOutputManager
from tests.tiny import EOS, VOCAB

AGENT_TEMPLATE = (
    "{% for tool in tools or () %}[tool {{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ reasoning_effort }}"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def in_turn(*replies):
    """Each follows one more result of a tool."""
    return lambda prompt: replies[min(prompt.count("[tool]"), len(replies) - 1)]


class Script:
    """Stands in for the ranks: it replies with `text`, a byte at a time, or fails where the guide forbids that.

    `text` may be a function of the prompt.
    """

    def __init__(self, model):
        self._bytes = read_vocabulary(model, VOCAB).token_bytes
        self._guides, self.text, self.prompt = StructuredOutputManager(model, self._bytes, [EOS]), "", ""
        self.prompts, self.delay = [], 0

    @contextlib.contextmanager
    def submit(self, requests):
        inbox = OutputQueue()
        task = asyncio.create_task(self._reply(*requests, inbox))
        yield inbox
        task.cancel()

    async def _reply(self, request, inbox):
        self.prompt = b"".join(self._bytes[token] for token in request.prompt).decode()
        self.prompts.append(self.prompt)
        self.request = request
        text = self.text(self.prompt) if callable(self.text) else self.text
        await asyncio.sleep(self.delay)
        tokens = [*(self._bytes.index(bytes([byte])) for byte in text.encode()), EOS]
        future = self._guides.start(request)
        try:
            for token in tokens if future else ():
                future.result().advance(token)
        except GrammarError:
            inbox.put(RequestUpdate(request.id, finish=Finish("error", RequestMetrics(), message="forbidden")))
            return
        *most, last = tokens[: request.stopping.max_tokens]
        for token in most:
            inbox.put(RequestUpdate(request.id, [token]))
            await asyncio.sleep(0)
        finish = Finish("stop", RequestMetrics(), EOS) if last == EOS else Finish("length", RequestMetrics())
        inbox.put(RequestUpdate(request.id, [last], finish=finish))
