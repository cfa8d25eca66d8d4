"""The values that a script states outright, in Python or for a shell. Nothing in it is run."""

import ast
import re
import shlex
import warnings
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from epautotune.config.syntax import parse_json

Statement = tuple[str, Any]
_SHELL_WORD = re.compile(r"([A-Z][A-Z0-9_]*|--[a-z][a-z0-9-]*)=(.*)", re.DOTALL)


def statements(text: str, origin: str) -> list[Statement]:
    """List each name with its value: a number, a flag's text, or the arguments of a call by keyword and position.

    What only running the script would tell is given as the text that stands for it.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the script's escapes
            found = list(_python(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return list(_shell(text.replace("\\\n", " "), origin))
    # A line such as NAME=32 or --flag='...' is both.
    return [*found, *_shell(text, origin)] if all(name.isupper() for name, _ in found) else found


def _python(tree: ast.Module) -> Iterator[Statement]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and _last_name(node.func) == "setdefault" and len(node.args) == 2:
            yield str(_value(node.args[0])), _number(_value(node.args[1]))
        if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
            continue
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            if isinstance(target, ast.Subscript):  # os.environ["NAME"]
                yield str(_value(target.slice)), _number(_value(node.value))
            else:
                yield _last_name(target), _value(node.value)


def _last_name(node: ast.expr) -> str:
    return ast.unparse(node).rpartition(".")[2]


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and _last_name(node.func) in ("Config", "dict"):
        named = {keyword.arg or "**": _value(keyword.value) for keyword in node.keywords}
        return {**{str(place): _value(argument) for place, argument in enumerate(node.args)}, **named}
    if isinstance(node, ast.Dict):
        return {str(key and _value(key)): _value(item) for key, item in zip(node.keys, node.values, strict=True)}
    return node.value if isinstance(node, ast.Constant) else ast.unparse(node)


def _shell(text: str, origin: str) -> Iterator[Statement]:
    try:
        words = shlex.split(text, comments=True)
    except ValueError:
        return
    for word, following in pairwise([*words, ""]):
        joined = _SHELL_WORD.fullmatch(word)
        if not (joined or word.startswith("--")):
            continue
        name, value = joined.groups() if joined else (word, following)
        if re.match(r'\{\s*"', value):
            yield from parse_json(value, f"{origin}: {name}", "Correct it").items()
        elif joined and value.lstrip().startswith("--"):  # ARGS="--flag 32"
            yield from _shell(value, origin)
        else:
            yield name, _number(value)


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value) else value
