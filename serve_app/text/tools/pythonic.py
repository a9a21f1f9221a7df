"""The formats in which a call is Python: NAME(key=value, ...). Nothing is run: only literals are read."""

import ast
from dataclasses import replace
from typing import Any

from .calls import Call, ToolParser, Tools, make_call

_JSON_WORDS = {"true": True, "false": False, "null": None}


class _JsonValues(ast.NodeTransformer):
    """Templates and grammars write values as JSON."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if not isinstance(node.value, str):
            return node
        return ast.Constant(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))  # joins escaped pairs


def _parse(text: str, tools: Tools) -> list[Call]:
    """A line for each call, or one list."""
    try:
        lines = [line.value if isinstance(line, ast.Expr) else None for line in ast.parse(text.strip()).body]
        return [_call(node, tools) for line in lines for node in (line.elts if isinstance(line, ast.List) else [line])]
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError("not calls") from error


def _call(node: ast.expr | None, tools: Tools) -> Call:
    match node:
        case ast.Call(function, [], keywords) if all(keyword.arg for keyword in keywords):
            arguments = {keyword.arg: _literal(keyword.value) for keyword in keywords}
            return make_call(ast.unparse(function), arguments, tools)
    raise ValueError("not a call")


def _literal(node: ast.expr) -> Any:
    return ast.literal_eval(_JsonValues().visit(node))


OLMO3 = ToolParser(
    parse=_parse,
    opener="<function_calls>",
    closer="</function_calls>",
    call="NAME(ARGUMENTS)",
    gap="\n",
    shares_section=True,
    argument="KEY=VALUE",
    comma=", ",
)
LFM2 = replace(OLMO3, opener="<|tool_call_start|>", closer="<|tool_call_end|>", gap=", ", brackets=("[", "]"))
