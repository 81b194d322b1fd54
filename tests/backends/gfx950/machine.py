"""Runs one launch: sets up the waves as the dispatcher would, then follows branches and barriers."""

import functools
import struct
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch

from . import convert, lanes, matrix, scalar, transfer, vector
from .assembly import VCC, Operand, parse
from .errors import Fault, MissingWait, Unsupported
from .memory import GlobalMemory, Lds
from .waves import FIRST_SPILL, LANE, TYPES, Opcode, Waves

_BRANCHES = {
    "s_branch": lambda waves: np.ones(len(waves), bool),
    "s_cbranch_scc0": lambda waves: ~waves.scc,
    "s_cbranch_scc1": lambda waves: waves.scc,
    "s_cbranch_vccz": lambda waves: waves.scalar(Operand("s", VCC, 2), TYPES["u64"]) == 0,
    "s_cbranch_vccnz": lambda waves: waves.scalar(Operand("s", VCC, 2), TYPES["u64"]) != 0,
    "s_cbranch_execz": lambda waves: ~waves.active.any(axis=1),
    "s_cbranch_execnz": lambda waves: waves.active.any(axis=1),
}
OPCODES = {name: Opcode(None) for name in (*_BRANCHES, "s_barrier", "s_endpgm", "s_trap")}
for unit in (scalar, lanes, vector, convert, matrix, transfer):
    OPCODES |= unit.OPCODES

# The scalar registers that the dispatcher fills, in order, with their sizes.
_USER_REGISTERS = {"dispatch_ptr": 2, "queue_ptr": 2, "kernarg_segment_ptr": 2, "dispatch_id": 2}
_ARGUMENT_FORMATS = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}
_REQUIRED_MODES = {"float_round_mode_32": 0, "float_denorm_mode_32": 3, "float_denorm_mode_16_64": 3}
_LDS_BYTES = {"gfx950": 160 * 1024, "gfx942": 64 * 1024}
_WAVES_AT_ONCE = 128
_MOST_INSTRUCTIONS = 2_000_000  # per wave: past this, the program is taken to be looping for ever


class Counts(NamedTuple):
    instructions: int  # executed by the longest wave
    round_trips: int  # to global memory, one after another
    bytes_loaded: int  # by vector loads from global memory, over the workgroups that ran
    bytes_stored: int
    paths: Counter  # of the waves that executed each sequence of instructions


@functools.lru_cache(maxsize=32)
def load(text):
    """Parses a kernel and checks all of it, run or not. Returns it, and per instruction the registers it needs."""
    program = parse(text)
    for name, mode in _REQUIRED_MODES.items():
        if program.descriptor[name] != mode:
            raise Unsupported(f"{name} {program.descriptor[name]}")
    needs = []
    for instruction in program.instructions:
        opcode = OPCODES.get(instruction.opcode)
        if opcode is None:
            raise Unsupported(f"unknown opcode in `{instruction.text}`")
        if unknown := set(instruction.modifiers) - opcode.modifiers:
            raise Unsupported(f"unknown modifier {min(unknown)} in `{instruction.text}`")
        overwrites = opcode.loads and "lds" not in instruction.modifiers
        registers = [operand.registers for operand in instruction.operands]
        needs.append(frozenset().union(*registers[1 if overwrites else 0 :]))
    return program, needs


def run(text, grid, workgroups, arguments, waves_per_workgroup, lds_bytes, arch):
    """Executes a kernel on CPU tensors.

    `workgroups` are flat indices into the grid. `arguments` holds (name, Triton type, value) for each parameter that
    is passed at run time.
    """
    program, needs = load(text)
    if lds_bytes > _LDS_BYTES[arch]:
        raise Fault(f"the kernel asks for {lds_bytes} bytes of LDS, and a compute unit has {_LDS_BYTES[arch]}")
    memory = GlobalMemory()
    kernarg = _map_arguments(program, memory, arguments)
    step = _WAVES_AT_ONCE // waves_per_workgroup
    round_trips, paths = 0, Counter()
    with np.errstate(all="ignore"):
        for start in range(0, len(workgroups), step):
            ids = np.unravel_index(workgroups[start : start + step], grid, order="F")
            waves = _dispatch(program, memory, kernarg, ids, waves_per_workgroup, lds_bytes)
            for part in _run_to_end(waves, needs):
                round_trips = max(round_trips, part.round_trips)
                paths[tuple(part.path)] += len(part)
    return Counts(max(map(len, paths)), round_trips, memory.bytes_loaded, memory.bytes_stored, paths)


def _map_arguments(program, memory, arguments):
    segment = bytearray(-(-program.descriptor["kernarg_size"] // 64) * 64)
    # Triton appends pointers to scratch space of its own. They stay null.
    for (name, kind, value), (offset, size) in zip(arguments, program.arguments, strict=False):
        if kind.startswith("*"):
            packed = struct.pack("Q", memory.map(name, value))
        else:
            packed = struct.pack(_ARGUMENT_FORMATS[kind], value)
        if len(packed) != size:
            raise Unsupported(f"argument `{name}` is {kind}, but the kernel reserves {size} bytes for it")
        segment[offset : offset + size] = packed
    return memory.map("kernel arguments", torch.frombuffer(segment, dtype=torch.uint8))


def _dispatch(program, memory, kernarg, ids, waves_per_workgroup, lds_bytes):
    descriptor = program.descriptor
    workgroup, number = np.divmod(np.arange(len(ids[0]) * waves_per_workgroup), waves_per_workgroup)
    operands = (operand for instruction in program.instructions for operand in instruction.operands)
    registers = max((operand.value + operand.size for operand in operands if operand.kind == "v"), default=1)
    if spilled := descriptor["private_segment_fixed_size"]:
        registers = FIRST_SPILL + spilled // 4
    waves = Waves(program, memory, Lds(len(ids[0]), lds_bytes), workgroup, number, registers)
    waves.v[0] = 64 * number[:, None] + LANE
    register = 0
    for name, size in _USER_REGISTERS.items():
        if name == "kernarg_segment_ptr":
            waves.set_scalar(Operand("s", register, 2), np.full(len(waves), kernarg))
        register += size * descriptor[f"user_sgpr_{name}"]
    # Firmware that preloads arguments into registers skips the kernel's first few instructions, which load the same
    # values. They run here, as they do under older firmware.
    register = descriptor["user_sgpr_count"]
    for axis, values in zip("xyz", ids, strict=True):
        if descriptor[f"system_sgpr_workgroup_id_{axis}"]:
            waves.s[register] = values[workgroup]
            register += 1
    return waves


def _run_to_end(waves, needs):
    """Every set of waves runs to its next barrier before any passes it. Yields each set as it ends."""
    running, lds = [waves], waves.lds
    while running:
        waiting = []
        while running:
            waves = running.pop()
            stop = _advance(waves, needs, running)
            if stop == "s_barrier":
                waiting.append(waves)
            elif stop == "s_endpgm":
                yield waves
        running = waiting
        lds.barriers += 1
        for waves in running:
            waves.pass_barrier()


def _advance(waves, needs, others):
    """Runs to a barrier, the end or a branch that parts the waves, and returns its opcode. Parts join `others`."""
    program = waves.program
    try:
        while True:
            instruction = program.instructions[waves.pc]
            if not needs[waves.pc].isdisjoint(waves.in_flight):
                raise MissingWait("a register is used while a load into it is in flight")
            waves.pc += 1
            waves.path.append(instruction.text)
            if step := OPCODES[instruction.opcode].run:
                step(waves, instruction)
            elif instruction.opcode in _BRANCHES:
                if len(waves.path) > _MOST_INSTRUCTIONS:
                    raise Fault("the program does not end")
                taken = _BRANCHES[instruction.opcode](waves)
                target = program.labels[instruction.operands[0].value]
                if taken.all():
                    waves.pc = target
                elif taken.any():
                    others += [waves.subset(~taken), waves.subset(taken)]
                    others[-1].pc = target
                    return instruction.opcode
            elif instruction.opcode == "s_trap":
                raise Fault("a wave reached code that LLVM took for unreachable")
            else:
                return instruction.opcode
    except (Fault, Unsupported) as error:
        raise type(error)(f"{error}, at `{instruction.text}`") from None
