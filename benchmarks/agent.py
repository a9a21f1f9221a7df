"""A coding agent's conversations, made from the functions of Python's own library.

Tools are spoken of in plain text, so that every server and model gets the same prompt. For that reason too, the
history holds the right replies and not the model's.
"""

import ast
import importlib
import inspect
import random
import re
import textwrap
from collections.abc import Iterator
from itertools import cycle, islice
from typing import NamedTuple

from .workloads import AGENT, Prompt

_MODULES = ("argparse", "calendar", "configparser", "difflib", "ftplib", "mailbox", "pathlib", "shutil", "tarfile")
_FILE_LENGTHS = range(400, 800)  # characters
_EDITS = 6  # in one conversation, each of two turns
_LISTED_FILES = 120
_RULES = """You are a coding agent. You work on the files of a Python project, one change at a time.

To see a file, reply with only this line:
read_file PATH
To change a file, reply with this line, and then all of its new text in a code block:
write_file PATH

Read a file before you change it. Change only what you are asked to, and explain nothing. The project has these files:
"""


class _Edit(NamedTuple):
    path: str
    text: str
    name: str  # of a variable

    def turns(self) -> list[str]:
        """The user's and the assistant's, in turn."""
        renamed = re.sub(rf"\b{self.name}\b", f"the_{self.name}", self.text)
        change = f"rename the variable `{self.name}` to `the_{self.name}`"
        return [
            f"In {self.path}, {change}.",
            f"read_file {self.path}",
            f"```python\n{self.text}```\nNow write {self.path}: {change}.",
            f"write_file {self.path}\n```python\n{renamed}```",
        ]


def agent_turns(count: int | None, num_agents: int) -> list[Prompt]:
    """The agents take turns, and each goes from one conversation to the next. By default each has one."""
    edits = _edits()
    system = _RULES + "\n".join(sorted(edit.path for edit in edits[:_LISTED_FILES]))
    work = cycle(edits[1:])
    agents = [_turns_of_one(system, edits[0], work) for _ in range(num_agents)]
    return [next(agent) for agent in islice(cycle(agents), count or 2 * _EDITS * num_agents)]


def _turns_of_one(system: str, example: _Edit, work: Iterator[_Edit]) -> Iterator[Prompt]:
    while True:
        texts = example.turns()
        for edit in islice(work, _EDITS):
            turns = edit.turns()
            yield _prompt(system, texts + turns[:1])
            yield _prompt(system, texts + turns[:3])
            texts += turns


def _prompt(system: str, texts: list[str]) -> Prompt:
    turns = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]
    return Prompt(AGENT, [{"role": "system", "content": system}, *turns])


def _edits() -> list[_Edit]:
    edits = {}
    for module in _MODULES:
        source = inspect.getsource(importlib.import_module(module))
        lines = source.splitlines(keepends=True)
        for function in ast.walk(ast.parse(source)):
            if not isinstance(function, ast.FunctionDef):
                continue
            text = textwrap.dedent("".join(lines[function.lineno - 1 : function.end_lineno]))
            names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
            assigned = [node.id for node in names if isinstance(node.ctx, ast.Store)]
            if assigned and len(text) in _FILE_LENGTHS:
                path = f"{module}/{function.name.strip('_')}.py"
                edits[path] = _Edit(path, text, assigned[0])
    return random.Random(0).sample(list(edits.values()), len(edits))
