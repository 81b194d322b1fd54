"""Reads a Hopper kernel's machine code, to check that it waits for its asynchronous matrix instructions.

ptxas, not Triton, decides which registers are reused while a `wgmma` is in flight, and it can get that wrong.
"""

import re
import subprocess
import tempfile

import triton


def disassemble(compiled):
    """The kernel's instructions, as text."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name], text=True)
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(.*?) *;", text)


def _span(register, count):
    return set(range(int(register), int(register) + count))


def _written(instruction):
    opcode, _, operands = instruction.partition(" ")
    target = re.match(r"(?:P\w, )?R(\d+)", operands)
    if not target:
        return set()
    wide = 4 if re.search(r"\.128|M88\.4", opcode) else 2 if re.search(r"\.64|WIDE|CS2R|M88\.2", opcode) else 1
    return _span(target[1], wide)


def hazards(instructions):
    """The instructions that loop, touch a sum or overwrite a weight while a matrix instruction may be using it."""
    found, groups = [], [(set(), set())]  # the sums and weights of each committed group, then of the open one
    last_multiply = 0
    for place, instruction in enumerate(instructions):
        if match := re.match(r"[HQ]GMMA\.64x(\d+)x\S+ R(\d+), R(\d+),", instruction):
            last_multiply = place
            groups[-1][0].update(_span(match[2], int(match[1]) // 2))
            groups[-1][1].update(_span(match[3], 4))
            if "gsb0" in instruction:
                groups.append((set(), set()))
        elif match := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", instruction):
            groups = groups[-1 - int(match[1], 16) :]
        else:
            sums, weights = (set().union(*side) for side in zip(*groups, strict=True))
            named = {int(number) for number in re.findall(r"\bR(\d+)", instruction)}
            branch = re.match(r"BRA.* (0x\w+)$", instruction)
            loops = sums and branch and int(branch[1], 16) // 16 <= last_multiply
            if named & sums or _written(instruction) & (sums | weights) or loops:
                found.append(instruction)
    return found


def overlaps(instructions):
    """Whether matrix instructions are left running. ptxas makes each one wait when it can't prove that this is safe."""
    return any(instruction.startswith("WARPGROUP.DEPBAR") and "0x0" not in instruction for instruction in instructions)
