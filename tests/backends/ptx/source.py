"""Parses a kernel's PTX."""

import functools
import re
from typing import NamedTuple

_NOISE = re.compile(r"//.*|^\s*\.(?:loc|file)\s.*", re.MULTILINE)
_TOKEN = re.compile(r"\s*(?:([{}])|([$\w]+):(?!:)|([^;]+);)")
_STATEMENT = re.compile(r"(?:@(!?[%\w]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


class Instruction(NamedTuple):
    guard: str | None
    name: str
    modifiers: list[str]
    operands: list  # a vector or an address is a list. A branch has its target's place
    text: str


class Kernel(NamedTuple):
    parameters: list[str]
    instructions: list[Instruction]


def _operand(text):
    return re.findall(r"[^\s,+{}\[\]]+", text) if text[0] in "{[" else text


@functools.lru_cache(8)
def parse(ptx):
    head, body = _NOISE.sub("", ptx).partition(".section")[0].split(".entry")[1].split("{", 1)
    instructions, branches, scopes = [], [], [{}]
    for brace, name, text in _TOKEN.findall(body):
        if brace:  # inline assembly repeats its labels, each time in a scope of its own
            scopes = [*scopes, {}] if brace == "{" else scopes[:-1]
        elif name:
            scopes[-1][name] = len(instructions)
        elif not text.startswith("."):
            guard, opcode, operands = _STATEMENT.match(text).groups()
            opcode, *modifiers = opcode.split(".")
            instructions.append(
                Instruction(guard, opcode, modifiers, [*map(_operand, _OPERAND.findall(operands))], text)
            )
            if opcode == "bra":
                branches.append((instructions[-1].operands, scopes))
    for operands, visible in branches:
        operands[-1] = next(scope[operands[-1]] for scope in reversed(visible) if operands[-1] in scope)
    return Kernel(re.findall(r"\w+_param_\d+", head), instructions)
