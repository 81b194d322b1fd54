"""Parses the text that Triton keeps in `CompiledKernel.asm["amdgcn"]`. It knows syntax, and no opcodes."""

import re
from dataclasses import dataclass, replace

from .errors import Unsupported

VCC, M0, EXEC = 106, 124, 126
FIRST_AGPR = 256  # accumulation registers are kept behind the vector registers, in one file
_SPECIAL = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "m0": (M0, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
}
_TOKEN = re.compile(r"(?:[^\s,\[(]|\[.*?\]|\(.*?\))+")
_REGISTER = re.compile(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])")
_MODIFIER = re.compile(r"(\w+):(.+)|(\w+cnt)\((\d+)\)")
_WRAPPERS = {r"-(.+)": "negate", r"neg\((.+)\)": "negate", r"\|(.+)\|": "absolute", r"sext\((.+)\)": "sign_extend"}
_SATURATE = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1"  # of the mode register's fields, only this is known
_ENCODING = re.compile(r"_(e32|e64|sdwa|dpp)$")


@dataclass(frozen=True)
class Operand:
    kind: str  # "v", "s", "constant", "label" or "off"
    value: int | float | str = 0  # the first register, the constant or the label
    size: int = 1  # in registers
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False

    @property
    def registers(self):
        return [(self.kind, self.value + i) for i in range(self.size)] if self.kind in ("v", "s") else []

    def part(self, index):
        """One register of a range. A constant stands for itself in every position."""
        return self if self.kind == "constant" else Operand(self.kind, self.value + index)


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: tuple[Operand, ...]
    modifiers: dict
    text: str


@dataclass(frozen=True)
class Program:
    instructions: list[Instruction]
    labels: dict[str, int]
    descriptor: dict[str, int]  # the .amdhsa_* directives
    metadata: dict[str, int]  # vgpr_count, vgpr_spill_count and so on
    arguments: list[tuple[int, int]]  # offset and size of each explicit kernel argument


def parse(text):
    if re.search(r"#ASMSTART(?!\s*;;#ASMEND)", text):
        raise Unsupported("inline assembly: the compiler pads no hazards inside it, and wait states are not modelled")
    instructions, labels = [], {}
    for line in text[: text.index(".Lfunc_end0:")].splitlines():
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line and not line.startswith("."):
            instructions.append(parse_instruction(line))
    descriptor = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)$", text, re.M)}
    metadata = {name: int(value) for name, value in re.findall(r"\.(\w+_count): +(\d+)$", text, re.M)}
    arguments = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(?:global_buffer|by_value)", text)
    return Program(instructions, labels, descriptor, metadata, [(int(at), int(size)) for at, size in arguments])


def parse_instruction(line):
    if line == _SATURATE:
        return Instruction("set_saturation", (), {}, line)
    opcode, *tokens = _TOKEN.findall(line)
    operands, modifiers = [], {}
    for token in tokens:
        if match := _MODIFIER.fullmatch(token):
            modifiers[match[1] or match[3]] = _modifier_value(match[2] or match[4])
        elif operand := _operand(token):
            operands.append(operand)
        else:
            modifiers[token] = True
    return Instruction(_ENCODING.sub("", opcode), tuple(operands), modifiers, line)


def _modifier_value(text):
    if text.startswith("["):
        return tuple(int(item) for item in text[1:-1].split(","))
    return text if text[0].isalpha() else int(text, 0)


def _operand(token):
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", token):
        return Operand("constant", int(token, 0))
    if re.fullmatch(r"-?\d+\.\d+", token):
        return Operand("constant", float(token))
    for pattern, flag in _WRAPPERS.items():
        if (match := re.fullmatch(pattern, token)) and (inner := _operand(match[1])):
            return replace(inner, **{flag: True})
    if token in _SPECIAL:
        return Operand("s", *_SPECIAL[token])
    if match := _REGISTER.fullmatch(token):
        first, last = int(match[2] or match[3]), int(match[2] or match[4])
        base = FIRST_AGPR if match[1] == "a" else 0
        return Operand("s" if match[1] == "s" else "v", base + first, last - first + 1)
    if token.startswith(".LBB"):
        return Operand("label", token)
    return Operand("off") if token == "off" else None
