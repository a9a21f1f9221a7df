"""GLM-4.5: <tool_call>NAME, then <arg_key>KEY</arg_key><arg_value>VALUE</arg_value> for each, then </tool_call>."""

import re
from dataclasses import replace

from .calls import Call, ToolParser, Tools
from .typed import typed_call

# A value may hold its own closing tag, unless another key or the end follows that.
_ARGUMENT = re.compile(
    r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))", re.DOTALL
)


def _parse(text: str, tools: Tools) -> list[Call]:
    text = text.strip()
    name = text.partition("<")[0]
    position = len(name)
    arguments = []
    while position < len(text):
        if not (argument := _ARGUMENT.match(text, position)):
            raise ValueError("not an argument")
        arguments.append((argument[1].strip(), argument[2]))
        position = argument.end()
    return [typed_call(name.strip(), arguments, tools)]


GLM45 = ToolParser(
    parse=_parse,
    opener="<tool_call>",
    closer="</tool_call>",
    call="NAME\nARGUMENTS",
    gap="\n",
    argument="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    quote="",
)
GLM47 = replace(GLM45, call="NAMEARGUMENTS", gap="", argument=GLM45.argument.replace("\n", ""))
